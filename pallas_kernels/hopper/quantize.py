"""Rounds rows to fp8, ahead of a matmul that quantises its activations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import E4M3, FP8_BLOCK, MX_BLOCK, Ref, Rounding, Rows, round_up, shaped
from pallas_kernels.hopper import ptx, rounding
from pallas_kernels.hopper.common import NOWHERE, WARPGROUP, along, row_pieces
from pallas_kernels.hopper.launch import launch

_PIECE_BYTES = 16
_MAX_PIECES = 8  # That a thread holds at once.
_MIN_PIECES = 2


@functools.partial(jax.jit, static_argnames="rule")
def quantize_rows(x: jax.Array, rule: Rounding, only: jax.Array | None = None) -> Rows:
    """Rounds `x` [rows, K], with K a multiple of 64.

    If `only` lists rows, the result's other rows are undefined. Negative entries are skipped.
    """
    rows, depth = x.shape
    padded_depth = depth if rule == "mx" else round_up(depth, FP8_BLOCK)
    # A span of values shares a scale. A few threads of one warp take it, `width` values at a time.
    span = {"row": padded_depth, "block": FP8_BLOCK, "block_up": FP8_BLOCK, "mx": MX_BLOCK}[rule]
    spans_per_row, vector = padded_depth // span, _PIECE_BYTES // x.dtype.itemsize
    threads = 32 if rule == "row" else span // vector
    pieces = min(_MAX_PIECES, pl.cdiv(span, threads * vector))
    width, height = pieces * threads * vector, WARPGROUP // threads * pl.cdiv(_MIN_PIECES, pieces)
    shape, layout = (height, width), row_pieces(threads, vector)
    per_span, rounds = layout.reduce(1), pl.cdiv(span, width)
    count = rows if only is None else only.size

    def body(inputs: tuple[Ref, Ref], out: Any) -> None:
        x_gmem, only_gmem = inputs
        offsets = plgpu.broadcasted_iota(jnp.int32, (height,), 0, layout=per_span)
        index = lax.axis_index("block") * height + offsets
        row, place = (op(index, jnp.int32(spans_per_row)) for op in (lax.div, lax.rem))
        if only_gmem is not None:
            row = jnp.where(row < count, ptx.take(only_gmem, row, layout=per_span), NOWHERE)

        def at(i: jax.Array | int) -> tuple[jax.Array, jax.Array]:
            columns = i * width + plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout)
            return along(row, shape, 0, layout), along(place * span, shape, 0, layout) + columns

        def load(i: jax.Array | int) -> jax.Array:
            return ptx.take(x_gmem, *at(i), layout=layout).astype(jnp.float32)

        first = load(0)
        if rule == "mx":
            rounded = rounding.round_mx(first, layout).astype(jnp.bfloat16)
            ptx.put(out.values, *at(0), values=rounded, layout=layout)
            return

        def widen(i: jax.Array, largest: jax.Array) -> jax.Array:
            return jnp.maximum(largest, rounding.largest_in_rows([load(i)]))

        def store(i: jax.Array | int, values: jax.Array) -> None:
            codes = rounding.fp8_codes(values, scales, layout)
            ptx.put(out.values, *at(i), values=codes, layout=layout)

        largest = lax.fori_loop(1, rounds, widen, rounding.largest_in_rows([first]))
        scales = rounding.fp8_scales(largest, rule)
        ptx.put(out.scales, row, place, values=scales, layout=per_span)
        store(0, first)
        pl.loop(1, rounds)(lambda i: store(i, load(i)))

    outputs = Rows(shaped((rows, padded_depth), E4M3), shaped((rows, spans_per_row), jnp.float32))
    result: Rows = launch(
        body,
        (x, None if only is None else only.ravel()),
        name="moe_quantize",
        outputs=Rows(shaped(x.shape, jnp.bfloat16)) if rule == "mx" else outputs,
        blocks=pl.cdiv(count * spans_per_row, height),
        approx_math=True,
    )
    return result
