"""Every tile shape that the heuristic picks for quantised weights."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax import WeightFormat
from moe_jax._backends.choice import BACKENDS
from moe_jax._tuning.lookup import plan_for
from pallas_kernels.hopper.matmul.loops import fp8
from tests.backends.tiled.test_quantized_kernels import check
from tests.support.compiler import assert_clean, compile_for_h100, spec
from tests.support.data import normal, random_experts
from tests.support.formats import FORMATS, TO_FP8, name_of
from tests.support.races import interpreted_without_a_race
from tests.support.targets import CARD, assume_h100, on

# With 32 experts and top-4, these token counts get every tile height.
_TOKENS = 1, 32, 128, 256, 350, 400, 512, 640, 768, 900, 1000, 1400, 8192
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
    padded_rows = 4 * tokens + min(32, 4 * tokens) * (
        64 if tokens <= 350 else 256 if tokens > 1000 else 160
    )
    assert report.scratch_bytes < padded_rows * 2880 * 6


@on(CARD)
@pytest.mark.parametrize("tokens", [20, 64, 120, 175, 230, 280, 340, 400, 450, 500, 700])
def test_every_tile_height(backend, tokens):
    experts = random_experts(8, 1088, 832, bias=True)
    check(backend, moe_jax.quantize(experts, WeightFormat("int4", 64)), tokens)


@pytest.mark.parametrize(
    ("activations", "load", "height"),
    [
        *[(None, 128, 160), (None, 171, 192), (None, 192, 112), (None, 512, 144)],
        *[(None, 1024, 160), ("fp8", 171, 256), ("fp8", 1024, 256)],
    ],
)
def test_a_tiles_height_follows_the_experts_load(activations, load, height):
    plain = moe_jax.Experts(*[spec(48, 1024, 1024)] * 3)
    experts = jax.eval_shape(lambda e: moe_jax.quantize(e, "int4", activations=activations), plain)
    with assume_h100():
        job = BACKENDS["hopper"].job(experts, 8, jnp.bfloat16, is_training=False)
    assert job.heuristic(48 * load).form.tile_rows == height


@pytest.mark.slow
def test_consumers_trade_their_halves_without_a_race():
    with interpreted_without_a_race():
        check("hopper", moe_jax.quantize(random_experts(2, 64, 128, bias=True), "int8"), 165)


@on(CARD)
def test_adapters_are_added_to_traded_halves(backend):
    thin = {"lora_a_up": normal(1, (2, 128, 16)), "lora_b_up": normal(2, (2, 16, 128), scale=0.02)}
    check(
        backend,
        dataclasses.replace(moe_jax.quantize(random_experts(2, 128, 128), "int4"), **thin),
        165,
    )


@on("interpreted")
@pytest.mark.slow
def test_wide_fp8_matmuls_read_a_sorted_copy(backend, monkeypatch):
    copies = mock.Mock(wraps=fp8.gather_rows)
    monkeypatch.setattr(fp8, "gather_rows", copies)
    monkeypatch.setattr(fp8, "_COLUMNS_WORTH_A_COPY", 0)
    monkeypatch.setattr(fp8, "_ROWS_WORTH_A_COPY", 0)
    check(backend, moe_jax.quantize(random_experts(3, 256, 128), "fp8_block"), 23)
    assert copies.call_count == 1


@pytest.mark.parametrize(("weight_format", "tokens"), [(None, 1200), (TO_FP8[0], 16384)], ids=str)
def test_adapters_get_a_form_that_has_room_for_them(weight_format, tokens):
    experts = moe_jax.Experts(*[spec(16, 2048, 1024)] * 2, spec(16, 1024, 2048))
    if weight_format:
        experts = jax.eval_shape(lambda plain: moe_jax.quantize(plain, weight_format), experts)
    thin = {"lora_a_up": spec(16, 2048, 256), "lora_b_up": spec(16, 256, 1024)}
    with assume_h100():
        plain, adapted = (
            plan_for(BACKENDS["hopper"].job(each, 2, jnp.bfloat16, False), 2 * tokens).form
            for each in (experts, dataclasses.replace(experts, **thin))
        )
    assert adapted.tile_rows < plain.tile_rows
