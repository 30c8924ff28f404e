"""The tactics that the tuner may try."""

import itertools
import random

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax._backends.choice import BACKENDS
from moe_jax._experts.activations import ACTIVATIONS
from moe_jax._tuning import trial
from moe_jax._tuning.lookup import BUCKETS
from moe_jax._tuning.search import search
from moe_jax._tuning.timer import Timing
from tests.support.compiler import assert_clean, compile_for_h100, spec
from tests.support.data import normal, random_experts, random_routes
from tests.support.formats import FORMATS, TO_FP8, name_of
from tests.support.targets import CARD, TRITON_CARD, assume_h100, on

SWIGLU = ACTIVATIONS["swiglu"]
KINDS = {"bf16": None, "train": None} | {name_of(each): each for each in FORMATS + TO_FP8}
PARTS = 5  # A kind's tactics take minutes to compile, so workers share them out.


def in_format(experts, kind):
    return experts if KINDS[kind] is None else moe_jax.quantize(experts, KINDS[kind])


def job_for(experts, kind, backend="hopper"):
    return BACKENDS[backend].job(experts, 2, jnp.bfloat16, kind == "train")


def covering_plans(job):
    """Few plans that hold every listed tactic between them."""
    for form in job.matmuls["up"].forms:
        own = {n: [t for t in each.tactics if t.form == form] for n, each in job.matmuls.items()}
        for index in range(max(map(len, own.values()))):
            yield job.heuristic(1, form).replace({n: ts[index % len(ts)] for n, ts in own.items()})


def step_with(plan, kind, backend="hopper"):
    layer = trial.layer_on("reference" if plan is None else backend, SWIGLU, plan)
    return trial.with_gradients(layer) if kind == "train" else layer


def check(plans, experts, kind, tokens, backend="hopper"):
    x = normal(0, (tokens, experts.hidden_size))
    rest = *random_routes(tokens, experts.num_experts, 2), experts
    expected = jax.jit(step_with(None, kind))(x.astype(jnp.float32), *rest)
    errors = {
        str(p): trial.relative_error(step_with(p, kind, backend)(x, *rest), expected) for p in plans
    }
    tolerance = trial.tolerance(x.dtype, experts.w_up, kind == "train")
    assert errors
    assert not {plan: error for plan, error in errors.items() if not error < tolerance}


def abstract_experts(kind, count, hidden, inner):
    plain = moe_jax.Experts(*[spec(count, hidden, inner)] * 2, spec(count, inner, hidden))
    return jax.eval_shape(lambda experts: in_format(experts, kind), plain)


@pytest.mark.parametrize("kind", KINDS)
def test_the_heuristics_plan_is_always_listed(kind):
    for shape in itertools.product((2, 128), (64, 2880, 7168), (192, 768)):
        with assume_h100():
            job = job_for(abstract_experts(kind, *shape), kind)
        assert all(job.allows(job.heuristic(int(1.7**power))) for power in range(22))
        assert all(len(set(each.tactics)) == len(each.tactics) for each in job.matmuls.values())


@pytest.mark.parametrize("name", ["hopper", "triton"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_search_tries_only_listed_plans(kind, name):
    """A table's entry with any other would be ignored when it is read."""
    rng = random.Random(0)

    def measure(plans):
        return [Timing(1 + rng.random(), {}) for _ in plans]

    for shape, is_training in itertools.product([(48, 7168, 2048), (8, 256, 64)], [False, True]):
        with assume_h100():
            job = BACKENDS[name].job(abstract_experts(kind, *shape), 8, jnp.bfloat16, is_training)
        tried = (plan for tokens in BUCKETS[::2] * 2 for plan in search(job, tokens, measure))
        assert not {str(plan) for plan in tried if not job.allows(plan)}


@on(CARD)
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("kind", KINDS)
def test_every_listed_tactic(backend, kind, part):
    experts = in_format(random_experts(4, 1088, 832, bias=True), kind)
    check(list(covering_plans(job_for(experts, kind)))[part::PARTS], experts, kind, tokens=2400)


@on(TRITON_CARD)
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("kind", ["bf16", "train", "fp8_block", "mxfp4"])
def test_every_listed_tactic_of_each_triton_loop(backend, kind, part):
    experts = in_format(random_experts(4, 320, 192, bias=True), kind)
    plans = list(covering_plans(job_for(experts, kind, backend)))
    check(plans[part::PARTS], experts, kind, 600, backend)


def split_plans(job):
    splits = {n: [t for t in each.tactics if t.split_k > 1] for n, each in job.matmuls.items()}
    for index in range(max(map(len, splits.values()))):
        yield job.heuristic(1).replace({n: ts[index % len(ts)] for n, ts in splits.items() if ts})


@on(CARD)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "train"])
def test_every_listed_split(backend, kind):
    """Quantised weights' last step ends early. With 600 tokens, a cluster has several tiles."""
    experts = in_format(random_experts(2, 5056 if KINDS[kind] else 4096, 2048, bias=True), kind)
    check(split_plans(job_for(experts, kind)), experts, kind, tokens=600)


@pytest.mark.parametrize(
    ("backend", "kind"),
    [pytest.param("interpreted", kind, marks=pytest.mark.slow) for kind in ("fp8", "int4+zero")]
    + [pytest.param("hopper", kind, marks=pytest.mark.gpu) for kind in KINDS if kind != "train"],
    indirect=["backend"],
)
def test_one_token_with_a_split(backend, kind):
    experts = in_format(random_experts(2, 2048, 64, bias=True), kind)
    check(list(split_plans(job_for(experts, kind)))[-1:], experts, kind, tokens=1)


@on(CARD)
def test_one_token_in_the_largest_form(backend):
    experts = random_experts(2, 320, 192, bias=True)
    job = job_for(experts, "bf16")
    check([job.heuristic(1, job.matmuls["up"].forms[-1])], experts, "bf16", tokens=1)


@on("interpreted")
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bf16", "int4+zero"])
def test_a_wide_shallow_tile_with_few_stages(backend, kind):
    experts = in_format(random_experts(2, 320, 192), kind)
    job = job_for(experts, kind)
    form = job.matmuls["up"].forms[0]
    tactics = {
        name: min(choices.variants(form, choices.widths[0]), key=lambda t: (t.depth, t.stages))
        for name, choices in job.matmuls.items()
    }
    check([job.heuristic(1).replace(tactics)], experts, kind, tokens=20)


@pytest.mark.compile
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bf16", "mxfp4"])
def test_tactics_that_the_heuristic_never_picks_compile(kind):
    experts = abstract_experts(kind, 8, 2048, 1024)
    with assume_h100():
        plan = list(covering_plans(job_for(experts, kind)))[1 if kind == "bf16" else 2]
    routes = spec(64, 2, dtype=jnp.int32), spec(64, 2, dtype=jnp.float32)
    report = compile_for_h100(step_with(plan, kind), spec(64, 2048), *routes, experts)
    assert [kernel.spill_bytes for kernel in report.kernels] == [0] * 4


@pytest.mark.compile
@pytest.mark.parametrize(
    "kind", ["fp8_block", *(pytest.param(k, marks=pytest.mark.slow) for k in ("bf16", "mxfp4"))]
)
def test_one_token_has_no_sort_and_splits_its_few_tiles(kind):
    experts = abstract_experts(kind, 256, 7168, 256)
    routes = spec(1, 8, dtype=jnp.int32), spec(1, 8, dtype=jnp.float32)
    report = compile_for_h100(moe_jax.apply_experts, spec(1, 7168), *routes, experts)
    assert_clean(report, "up", "down", "combine", *["quantize"] * (kind == "fp8_block"))
    assert " fusion(" not in report.hlo
    assert {k.name for k in report.kernels if "fence.acq_rel.cluster" in k.ptx} == {"moe_up"}
    streaming = {kernel.name for kernel in report.kernels if "L2::cache_hint" in kernel.ptx}
    assert streaming == (set() if kind == "bf16" else {"moe_up", "moe_down"})
