"""The kernels for adapters, frozen weights and fp8 training, each against plain NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.tiled.matmul import as_operand, coding_of
from moe_jax._quant.array import expand
from moe_jax._quant.rounding import RowRounding
from pallas_kernels.contract import (
    DENSE,
    Form,
    LowRank,
    Operands,
    Transposed,
    members_of_tiles,
    table_from_sizes,
)
from tests.support.data import assert_close, normal
from tests.support.formats import FORMATS, OPTIONS, name_of
from tests.support.marks import slow_except
from tests.support.targets import (
    TRITON,
    TRITON_CARD,
    TRITON_INTERPRETED,
    kernels_of,
    needs_triton,
    on,
    triton_interpreted,
)

pytestmark = needs_triton
always = on(TRITON_INTERPRETED, TRITON_CARD)
EXPERTS, TILE_ROWS = 3, 128


class Tiles:
    """Three experts: one with two tiles, one with none, one with a few rows. A tile is spare."""

    def __init__(self):
        sizes = jnp.array([130, 0, 5])
        self.table = table_from_sizes(sizes, 135, TILE_ROWS)
        members = members_of_tiles(self.table, jnp.array([0, 130, 130]), TILE_ROWS)
        self.is_live = np.asarray(members).ravel() >= 0
        self.expert = np.repeat(self.table.expert, TILE_ROWS)
        self.gather = np.where(self.is_live, np.arange(len(self.expert)) % 7, 2**30).astype("i4")

    def rows(self, seed, width, dtype=jnp.bfloat16):
        """With NaN for padding."""
        values = np.asarray(normal(seed, (len(self.expert), width), dtype))
        return np.where(self.is_live[:, None], values, np.nan).astype(dtype)

    def zeroed(self, rows):
        return np.where(self.is_live[:, None], wide(rows), 0)

    def gathered(self, x):
        return self.zeroed(wide(x)[self.gather % len(x)])

    def times(self, rows, matrices):
        return np.einsum("rk,rkn->rn", self.zeroed(rows), wide(matrices)[self.expert])

    def outer(self, left, right):
        left, right = self.zeroed(left), self.zeroed(right)
        return np.stack(
            [left[self.expert == e].T @ right[self.expert == e] for e in range(EXPERTS)]
        )

    def check(self, actual, expected, tolerance=None):
        assert_close(np.asarray(actual)[self.is_live], expected[self.is_live], tolerance)

    def check_with_padding(self, actual, expected, tolerance=None):
        end = int(self.table.live_tiles[0]) * TILE_ROWS
        assert_close(np.asarray(actual)[:end], np.asarray(expected)[:end], tolerance)


@pytest.fixture(scope="module")
def tiles():
    return Tiles()


def wide(array):
    return np.asarray(array).astype(np.float32)


def tactic_for(kernels, inputs, columns, coding=DENSE, matrices=1, item_bytes=2, **options):
    shape = EXPERTS, inputs, columns
    choices = kernels.choices(shape, matrices, kernels.gpu, coding, True, item_bytes, **options)
    return choices.choose(10**6, Form(TILE_ROWS))


def matrices(seed, inputs, columns, weight_format=None, dtype=jnp.bfloat16):
    """As a kernel takes them, and their values."""
    w = normal(seed, (EXPERTS, inputs, columns), dtype, inputs**-0.5)
    if weight_format is None:
        return w, wide(w)
    w = moe_jax.quantize(w, weight_format)
    return as_operand(w), wide(expand(w, jnp.float32))


def times_shifted(gate, up):
    return (gate + 1) * (up + 2)  # Not zero where a tile has no columns.


@always
def test_adapters_join_the_products_between_the_two_kinds_of_scale(backend, tiles):
    kernels, x, thin = kernels_of(backend), normal(0, (7, 64)), tiles.rows(1, 80)
    (gate, up), values = zip(*(matrices(seed, 64, 40, "int8") for seed in (2, 3)), strict=True)
    first, second = normal(4, (EXPERTS, 40, 48), scale=0.2), normal(5, (EXPERTS, 40, 32), scale=0.2)
    adapters = LowRank(thin, first), LowRank(thin, second, 48)
    bias, scales = normal(6, (EXPERTS, 40)), tiles.rows(7, 1, jnp.float32)
    operands = Operands(
        x, (gate, up), tiles.table, (bias, bias), scales[:, 0], tiles.gather, adapters=adapters
    )
    (result, _), saved = kernels.matmul_and_save(
        operands,
        tactic=tactic_for(kernels, 64, 40, gate.coding, 2),
        activation=times_shifted,
        to_save=None,
        dtype=jnp.float32,
        saved_dtype=jnp.bfloat16,
    )
    terms = tiles.times(thin[:, :48], first.mT), tiles.times(thin[:, 48:], second.mT)
    expected = [
        (tiles.times(tiles.gathered(x), w) + term) * scales + wide(bias)[tiles.expert]
        for w, term in zip(values, terms, strict=True)
    ]
    assert (result.dtype, saved[0].dtype) == (jnp.float32, jnp.bfloat16)
    tiles.check(result, times_shifted(*expected))
    for pair in zip(saved, expected, strict=True):
        tiles.check(*pair)


@always
def test_a_thin_matmul_and_its_gradient(backend, tiles):
    kernels, x, w = kernels_of(backend), tiles.rows(0, 72), normal(1, (EXPERTS, 16, 72))
    tactic = tactic_for(kernels, 72, 16, is_transposed=True)
    thin, _ = kernels.tiled_matmul(Operands(x, (Transposed(w),), tiles.table), tactic=tactic)
    tiles.check(thin, tiles.times(x, w.mT))

    onto = normal(2, w.shape, jnp.float32)
    options = {"experts": EXPERTS, "tactic": tactic_for(kernels, 72, 16, is_weight_gradient=True)}
    total = kernels.weight_gradient(
        x, None, thin, tiles.table, transpose=True, onto=onto, **options
    )
    assert_close(total, wide(onto) + tiles.outer(thin, x))


def check_transposed(kernels, tiles, weight_format):
    inputs, columns = 136, 168
    (first, a), (second, b) = (matrices(seed, columns, inputs, weight_format) for seed in (0, 1))
    x, other = tiles.rows(2, inputs), tiles.rows(3, inputs)
    operands = Operands(x, (Transposed(first),), tiles.table, plus=((other, Transposed(second)),))
    tactic = tactic_for(kernels, inputs, columns, first.coding, is_transposed=True)
    product, _ = kernels.tiled_matmul(operands, tactic=tactic)
    tiles.check(product, tiles.times(x, a.mT) + tiles.times(other, b.mT))


_FORMATS = {name_of(each): each for each in FORMATS if each.name != "mxfp4_fp8"} | OPTIONS


@always
@pytest.mark.parametrize("name", slow_except(_FORMATS, "int4+zero"))
def test_quantised_matrices_are_decoded_transposed(backend, tiles, name):
    check_transposed(kernels_of(backend), tiles, _FORMATS[name])


@on(*TRITON)
def test_the_activations_gradient_over_frozen_weights_with_an_adapter(backend, tiles):
    kernels, dy, (w, values) = kernels_of(backend), normal(0, (7, 64)), matrices(1, 40, 64, "int8")
    adapter = LowRank(tiles.rows(2, 16), normal(3, (EXPERTS, 40, 16), scale=0.2))
    gate, up, scales = tiles.rows(4, 40), tiles.rows(5, 40), tiles.rows(6, 1, jnp.float32)
    scales = tiles.zeroed(scales)
    operands = Operands(dy, (Transposed(w),), tiles.table, saved=(gate, up), adapters=(adapter,))
    tactic = tactic_for(kernels, 64, 40, w.coding, saved=2, is_transposed=True)
    result = kernels.activation_gradient(
        operands._replace(row_scales=scales[:, 0], gather=tiles.gather),
        tactic=tactic,
        activation=times_shifted,
    )
    g = tiles.times(tiles.gathered(dy), values.mT) + tiles.times(adapter.rows, adapter.matrices.mT)
    tiles.check_with_padding(result.of_arguments[0], scales * g * (tiles.zeroed(up) + 2))
    dots = g * times_shifted(wide(gate), wide(up))
    assert_close(result.of_scales.sum(1)[tiles.is_live], dots.sum(1)[tiles.is_live], 5e-3)


@always
@pytest.mark.parametrize("rule", slow_except(["block", "block_up"], "block"))
def test_weights_are_rounded_as_quantize_rounds_them(backend, rule):
    w = normal(0, (2, 256, 384), jnp.float32).at[1, :128, :128].set(0)
    weight_format = moe_jax.WeightFormat("fp8_block", power_of_two=rule == "block_up")
    for actual, each in zip(
        kernels_of(backend).round_weights(w, rule, True), (w, w.mT), strict=True
    ):
        expected = as_operand(moe_jax.quantize(each, weight_format))
        jax.tree.map(lambda *a: np.testing.assert_array_equal(*map(wide, a)), actual, expected)


def decoded(columns):
    """[rows, columns]"""
    values = wide(columns.codes) * wide(columns.scales)[..., None]
    return values.mT.reshape(-1, values.shape[1])


@functools.partial(jax.jit, static_argnums=1)
def rounded(rows, by_columns=False):
    return RowRounding("block")(rows.T).T if by_columns else RowRounding("block")(rows)


def check_fp8_weight_gradient(kernels, tiles):
    x, dy = normal(0, (7, 256)), normal(1, (7, 128), scale=1e-6)
    left, right = (kernels.round_columns(a, tiles.gather, tiles.table, "block") for a in (x, dy))
    tiles.check_with_padding(decoded(left), rounded(tiles.gathered(x), True))
    coding = coding_of(jax.eval_shape(lambda w: moe_jax.quantize(w, "fp8_block"), x[None]))
    tactic = tactic_for(kernels, 256, 128, coding, is_weight_gradient=True)
    options = {"experts": EXPERTS, "tactic": tactic, "dtype": jnp.float32}
    gradient = kernels.fp8_weight_gradient(left, right, tiles.table, **options)
    assert_close(gradient, tiles.outer(decoded(left), decoded(right)), 1e-3)


@always
def test_the_fp8_weight_gradient(backend, tiles):
    check_fp8_weight_gradient(kernels_of(backend), tiles)


@pytest.mark.slow
def test_fp8_gradients_on_a_card_with_no_fp8_tensor_cores(tiles):
    with triton_interpreted("A100"):
        check_fp8_weight_gradient(kernels_of("triton"), tiles)
        check_transposed(kernels_of("triton"), tiles, "fp8_block")


@always
@pytest.mark.parametrize("weight_input", slow_except([False, True], False))
def test_the_fp8_activation_gradient_and_the_matmul_after_it(backend, tiles, weight_input):
    kernels, (g, gate, up) = kernels_of(backend), (tiles.rows(seed, 256) for seed in range(3))
    scales = tiles.rows(3, 1, jnp.float32)
    options = {"rule": "block", "weight_input": weight_input, "keeps_unrounded": True}
    result = kernels.fp8_activation_gradient(
        g, (gate, up), scales[:, 0], tiles.table, activation=times_shifted, **options
    )
    g, gate, up, scales = map(tiles.zeroed, (g, gate, up, scales))
    a, early = tiles.zeroed(times_shifted(gate, up)), 1 if weight_input else scales
    tiles.check_with_padding(result.unrounded.of_scales.sum(1), (g * a).sum(1), 1e-4)
    tiles.check_with_padding(result.unrounded.scaled_activation, early * a)
    tiles.check_with_padding(decoded(result.scaled_activation), rounded(early * a, True), 1e-3)
    total, terms = 0, []
    for i, dz in enumerate([g * (up + 2), g * (gate + 1)]):
        tiles.check_with_padding(result.unrounded.of_arguments[i], early * dz)
        tiles.check_with_padding(
            decoded(result.columns_of_arguments[i]), rounded(scales * dz, True), 1e-3
        )
        w, values = matrices(i, 256, 128, "fp8_block")
        terms.append((result.of_arguments[i].values, w, result.of_arguments[i].scales))
        total += tiles.times(rounded(early * dz), values)
    (x, w, x_scales), *plus = terms
    operands = Operands(x, (w,), tiles.table, x_scales=x_scales, plus=tuple(plus))
    tactic = tactic_for(kernels, 256, 128, w.coding)
    tiles.check(kernels.tiled_matmul(operands, tactic=tactic, dtype=jnp.bfloat16).values, total)


@always
def test_operands_that_are_rounded_to_tf32_first_are_as_exact(backend, tiles):
    with jax.default_matmul_precision("default"):
        kernels = BACKENDS[backend].kernels(jnp.float32)
    x, dz = normal(0, (7, 72), jnp.float32), tiles.rows(1, 136, jnp.float32)
    w, values = matrices(2, 72, 136, dtype=jnp.float32)
    # With a real card's SMs to fill, so small a gradient would get narrow tiles and one pass.
    small = dataclasses.replace(kernels, gpu=dataclasses.replace(kernels.gpu, sms=3))
    choose = functools.partial(tactic_for, small, item_bytes=4)
    tactics = choose(72, 136), choose(72, 136, is_weight_gradient=True)
    assert all(tactic.rounds_first for tactic in tactics)
    operands = Operands(x, (w,), tiles.table, gather=tiles.gather)
    product, _ = kernels.tiled_matmul(operands, tactic=tactics[0])
    # Cutting one operand off, rather than rounding it, would give an error of 5e-4.
    tiles.check(product, tiles.times(tiles.gathered(x), values), 3.5e-4)
    arguments = x, tiles.gather, dz, tiles.table
    gradient = kernels.weight_gradient(*arguments, experts=EXPERTS, tactic=tactics[1])
    assert_close(gradient, tiles.outer(tiles.gathered(x), dz), 3.5e-4)
