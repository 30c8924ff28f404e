"""Thousands of calls on a card, to catch what only some routings or timings bring out."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._tuning import trial
from tests.support.data import normal, random_experts
from tests.support.formats import FORMATS, TO_FP8, name_of
from tests.support.targets import CARD, on

_KINDS = {"bf16": None, "fp16": None, "train": None} | {
    name_of(each): each for each in FORMATS + TO_FP8
}
_TOKENS = (1, 2), (2, 40), (40, 600), (600, 3000)  # Each kind gets a shape from each range.
_ROUTINGS = 60


def random_ids(rng, tokens, experts, top_k):
    """From even loads to all on a few experts, and at times with choices of no expert."""
    popularity = rng.choice([0, 1, 4, 50]) * rng.standard_normal(experts)
    ids = np.argsort(popularity + rng.gumbel(size=(tokens, experts)))[:, :top_k]
    return np.where(rng.random(ids.shape) < rng.choice([0, 0, 0.3]), -1, ids).astype(np.int32)


@jax.jit
def are_equal(left, right):
    return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, left, right))).all()


@on(CARD)
@pytest.mark.parametrize("token_range", _TOKENS, ids=str)
@pytest.mark.parametrize("kind", _KINDS)
def test_random_routings_match_and_repeat(backend, kind, token_range):
    rng = np.random.default_rng([list(_KINDS).index(kind), *token_range])
    tokens, count = int(rng.integers(*token_range)), int(rng.integers(8, 40))
    top_k, (hidden, inner) = int(rng.integers(2, 9)), map(int, 64 * rng.integers(2, 17, 2))
    soak(backend, rng, kind, tokens, count, top_k, hidden, inner)


@on(CARD)
@pytest.mark.parametrize(
    ("kind", "tokens", "inner"),
    [
        pytest.param("mxfp4", 1536, 832, id="112 rows"),
        pytest.param("int4", 880, 832, id="144 rows"),
        pytest.param("int4", 1400, 832, id="192 traded rows"),
        pytest.param("mxfp4+fp8", 1700, 832, id="256 traded rows"),
        pytest.param("fp8_block", 4200, 4096, id="a sorted copy"),
    ],
)
def test_so_do_the_paths_that_few_shapes_take(backend, kind, tokens, inner):
    soak(backend, np.random.default_rng(0), kind, tokens, 16, 2, 1088, inner)


def soak(backend, rng, kind, tokens, count, top_k, hidden, inner):
    x = normal(0, (tokens, hidden), jnp.float16 if kind == "fp16" else jnp.bfloat16)
    experts = random_experts(count, hidden, inner, dtype=x.dtype, bias=rng.random() < 0.5)
    if _KINDS[kind] is not None:
        experts = moe_jax.quantize(experts, _KINDS[kind])

    def step_on(name):
        layer = functools.partial(moe_jax.apply_experts, backend=name)
        return jax.jit(trial.with_gradients(layer) if kind == "train" else layer)

    step, reference = step_on(backend), step_on("reference")
    exact_x = x.astype(jnp.float32)
    # With few tokens, errors do not average out: those get `assert_close`'s bound for one row.
    tolerance = trial.tolerance(x.dtype, experts.w_up, kind == "train") * (4 if tokens < 16 else 1)
    for _ in range(_ROUTINGS):
        route = random_ids(rng, tokens, count, top_k), trial.routing_weights(rng, tokens, top_k)
        result, expected = step(x, *route, experts), reference(exact_x, *route, experts)
        assert trial.relative_error(result, expected) < tolerance
        assert are_equal(step(x, *route, experts), result)
