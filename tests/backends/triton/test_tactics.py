"""The Triton tactics that the tuner may try."""

import itertools

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.triton.tactics import TritonTactic
from moe_jax._experts.activations import ACTIVATIONS
from moe_jax._tuning import trial
from moe_jax._tuning.table import Table, entry_for, merge
from tests.support.compiler import spec
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.formats import FORMATS
from tests.support.targets import CARDS, TRITON, assume_card, needs_triton, on

pytestmark = needs_triton


def abstract_experts(count, hidden, inner, weight_format=None):
    plain = moe_jax.Experts(*[spec(count, hidden, inner)] * 2, spec(count, inner, hidden))
    if weight_format is None:
        return plain
    return jax.eval_shape(lambda experts: moe_jax.quantize(experts, weight_format), plain)


@pytest.mark.parametrize("shape", [(2, 40, 72), (128, 2880, 768)], ids=["small", "large"])
@pytest.mark.slow
def test_the_heuristics_plan_is_always_listed(shape):
    layers = [abstract_experts(*shape, weight_format) for weight_format in (None, *FORMATS)]
    settings = layers, (jnp.bfloat16, jnp.float32), (False, True)
    for card, experts, dtype, is_training in itertools.product(CARDS, *settings):
        with assume_card(card):
            job = BACKENDS["triton"].job(experts, 2, dtype, is_training)
        assert all(job.allows(job.heuristic(3**power)) for power in range(12))
        assert all(len(set(each.tactics)) == len(each.tactics) for each in job.matmuls.values())


def test_an_entry_serves_only_its_own_back_end_and_dtype(tmp_path):
    experts, path = abstract_experts(8, 256, 256, "int8"), tmp_path / "table.json"
    with assume_card("H100"):
        job = BACKENDS["triton"].job(experts, 2, jnp.bfloat16, False)
        others = [
            BACKENDS["hopper"].job(experts, 2, jnp.bfloat16, False),
            BACKENDS["triton"].job(experts, 2, jnp.float32, False),
        ]
    plan = job.heuristic(10_000)
    merge(path, entry_for(job, 1, plan))
    table = Table.read(path)
    assert table.find(job, 1) == plan
    for other in others:
        with pytest.raises(KeyError):
            table.find(other, 1)


@on(*TRITON)
@pytest.mark.parametrize("form_index", [0, -1], ids=["short", "tall"])
@pytest.mark.parametrize(
    ("dtype", "weight_format"), [(jnp.bfloat16, None), (jnp.float32, None), (jnp.bfloat16, "int4")]
)
def test_each_variant_of_the_widest_tile(backend, dtype, weight_format, form_index):
    experts = random_experts(2, 192, 144, dtype=dtype, bias=True)
    experts = moe_jax.quantize(experts, weight_format) if weight_format else experts
    job = BACKENDS["triton"].job(experts, 2, dtype, False)
    form = job.matmuls["up"].forms[form_index]
    x = normal(0, (form.tile_rows + 3, 192), dtype)
    rest = *random_routes(len(x), 2, 2), experts
    expected = moe_jax.apply_experts(x.astype(jnp.float32), *rest, backend="reference")
    variants = (each.variants(form, each.widths[0]) for each in job.matmuls.values())
    for up, down in zip(*variants, strict=False):
        plan = job.heuristic(1, form).replace({"up": up, "down": down})
        assert_close(trial.layer_on("triton", ACTIVATIONS["swiglu"], plan)(x, *rest), expected)


def test_a_tactic_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match="powers of two"):
        TritonTactic(tile_rows=48, tile_columns=64, depth=64, warps=4, stages=3)
