"""Every tile shape that the heuristic picks for quantised weights."""

import functools

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax import WeightFormat
from tests.backends.tiled.test_quantized_kernels import check
from tests.support.compiler import assert_clean, compile_for_h100, spec
from tests.support.data import random_experts
from tests.support.formats import FORMATS, TO_FP8, name_of
from tests.support.targets import CARD, on

# With 32 experts and top-4, these token counts get every tile height.
_TOKENS = 1, 32, 128, 256, 350, 512, 768, 1000, 8192
_QUICK = {("fp8", 1), ("int4+zero", 1000)}


def _cases():
    for weight_format in FORMATS:
        name = name_of(weight_format)
        heaviest = name in ("int4+zero", "mxfp4_fp8")
        for tokens in _TOKENS if heaviest else (1, 32, 8192):
            marks = () if (name, tokens) in _QUICK else pytest.mark.slow
            yield pytest.param(weight_format, tokens, marks=marks, id=f"{name}-{tokens}")
    for weight_format, tokens in [(TO_FP8[0], 1), *((each, 8192) for each in TO_FP8)]:
        name = f"{name_of(weight_format)}-{tokens}"
        yield pytest.param(weight_format, tokens, marks=pytest.mark.slow, id=name)


@pytest.mark.compile
@pytest.mark.parametrize(("weight_format", "tokens"), list(_cases()))
@pytest.mark.ci_sample("*-8192", "*+fp8-1", "fp8_block-32")
def test_compiles_cleanly_and_never_expands_the_weights(weight_format, tokens):
    matrix, bias = spec(32, 2880, 2880), spec(32, 2880)
    plain = moe_jax.Experts(matrix, matrix, matrix, bias, bias, bias)
    experts = jax.eval_shape(lambda experts: moe_jax.quantize(experts, weight_format), plain)
    routes = spec(tokens, 4, dtype=jnp.int32), spec(tokens, 4, dtype=jnp.float32)
    layer = functools.partial(moe_jax.apply_experts, activation=moe_jax.ClampedSwiGLU())
    report = compile_for_h100(layer, spec(tokens, 2880), *routes, experts)

    roundings = {"fp8": 2, "fp8_block": 1, "mxfp4_fp8": 1}.get(weight_format.name, 0)
    roundings += 2 * bool(weight_format.activations)
    sorts = ["sort"] * (tokens > 1)
    assert_clean(report, *sorts, "up", "down", "combine", *["quantize"] * roundings)
    assert " fusion(" not in report.hlo
    assert " copy(" not in report.hlo
    padded_rows = 4 * tokens + min(32, 4 * tokens) * (64 if tokens <= 350 else 160)
    assert report.scratch_bytes < padded_rows * 2880 * 6


@on(CARD)
@pytest.mark.parametrize("tokens", [20, 64, 120, 175, 256, 384, 500])
def test_every_tile_height(backend, tokens):
    experts = random_experts(8, 1088, 832, bias=True)
    check(backend, moe_jax.quantize(experts, WeightFormat("int4", 64)), tokens)
