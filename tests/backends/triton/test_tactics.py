"""The Triton tactics that the tuner may try."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.tiled.matmul import coding_of, operands_of, rows_for
from moe_jax._backends.triton.tactics import TritonChoices, TritonTactic
from moe_jax._experts.activations import ACTIVATIONS
from moe_jax._tuning import trial
from moe_jax._tuning.table import Table, entry_for, merge
from pallas_kernels.contract import DENSE, Coding, table_from_sizes
from tests.support.compiler import spec
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.formats import FORMATS
from tests.support.targets import CARDS, TRITON, TRITON_CARD, assume_card, needs_triton, on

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
@pytest.mark.ci_sample("bfloat16-None-*", "*-int4-short-*")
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


@on(TRITON_CARD)
@pytest.mark.parametrize(
    ("dtype", "weight_format", "precision"),
    [
        (jnp.bfloat16, None, "default"),
        (jnp.bfloat16, "fp8_block", "default"),
        (jnp.bfloat16, "int4", "default"),
        (jnp.float32, None, "default"),
        (jnp.float32, None, "highest"),
    ],
)
def test_batch_invariant_tactics_give_the_same_bits(backend, dtype, weight_format, precision):
    with jax.default_matmul_precision(precision):
        kernels = BACKENDS[backend].kernels(dtype)
    w = normal(0, (1, 512, 256), dtype)
    w = moe_jax.quantize(w, weight_format) if weight_format else w
    rows = rows_for(kernels, w, normal(1, (128, 512), dtype))
    options = {"item_bytes": jnp.dtype(dtype).itemsize, "batch_invariant": True}
    choices = kernels.choices(w.shape, 1, kernels.gpu, coding_of(w), **options)

    def product(form, width):
        table = table_from_sizes(jnp.array([128]), 128, form.tile_rows)
        operands, tactic = operands_of(table, rows, [(w, None)]), choices.tactic(form, width)
        return kernels.tiled_matmul(operands, tactic=tactic, dtype=jnp.float32).values[:128]

    first, *others = map(product, choices.forms, itertools.cycle([64, choices.widths[0]]))
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("card", CARDS)
def test_batch_invariant_tactics_add_up_in_one_order(card):
    gpu, fp8 = CARDS[card], Coding("fp8", 8, group=128)
    for coding, item_bytes in (DENSE, 2), (fp8, 2), (DENSE, 4):
        choices = (
            TritonChoices(
                (8, 512, 512), 1, gpu, coding, is_training, item_bytes, batch_invariant=True
            )
            for is_training in (False, True)
        )
        tactics = [tactic for each in choices for tactic in each.tactics]
        if gpu.multiplies_from_smem:
            assert all((t.tile_columns if t.swap else t.tile_rows) >= 64 for t in tactics)
        if coding == fp8 or item_bytes == 4:
            assert len({tactic.depth for tactic in tactics}) == 1
        if item_bytes == 4:
            assert len({tactic.swap for tactic in tactics}) == 1


def test_a_tactic_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match="powers of two"):
        TritonTactic(tile_rows=48, tile_columns=64, depth=64, warps=4, stages=3)
