"""Rounds rows to fp8, ahead of a matmul that quantises its activations."""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.bits import (
    E4M3_LARGEST,
    MAGNITUDE,
    as_bytes,
    binade,
    bits_of,
    encode_e4m3,
    float_of,
)
from moe_jax._backends.triton.kernels.launch import kernel, launch
from pallas_kernels.contract import E4M3, FP8_BLOCK, MX_BLOCK, Gpu, Rounding, Rows, round_up, shaped

_MAX_PIECE = 2048  # Values of a row that a block holds at once.
_TINY = tl.constexpr(float(jnp.finfo(jnp.float32).tiny))


@functools.partial(jax.jit, static_argnames=("rule", "gpu"))
def quantize_rows(x: jax.Array, rule: Rounding, only: jax.Array | None = None, *, gpu: Gpu) -> Rows:
    """Rounds `x` [rows, K].

    If `only` lists rows, the result's other rows are undefined. Negative entries are skipped.
    """
    rows, depth = x.shape
    padded = round_up(depth, FP8_BLOCK)
    piece = min(_MAX_PIECE, triton.next_power_of_2(padded))
    scales = shaped((rows, 1 if rule == "row" else padded // FP8_BLOCK), jnp.float32)
    inputs, outputs = {"x": x, "only": only}, [shaped((rows, padded), E4M3), scales]
    if rule == "mx":
        inputs, outputs = inputs | {"out_scales": None}, [shaped(x.shape, jnp.bfloat16)]
    results = launch(
        _quantize,
        inputs,
        outputs,
        name="moe_quantize",
        blocks=rows if only is None else only.size,
        gpu=gpu,
        rule=rule,
        depth=depth,
        padded=padded,
        piece=piece,
        span=MX_BLOCK if rule == "mx" else FP8_BLOCK,
    )
    return Rows(*results)


@kernel
def _quantize(
    x: tl.tensor,
    only: "tl.tensor | None",
    out: tl.tensor,
    out_scales: "tl.tensor | None",
    label: tl.constexpr,
    rule: tl.constexpr,
    depth: tl.constexpr,
    padded: tl.constexpr,
    piece: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """A block takes one row, a piece at a time, as [spans, values that may share a scale]."""
    row = tl.program_id(0).to(tl.int64)
    if only is not None:
        row = tl.load(only + row).to(tl.int64)
    if row < 0:
        return
    starts = tl.arange(0, piece // span)[:, None] * span
    offsets = starts + tl.arange(0, span)[None, :]
    x += row * depth

    if rule == "row":
        largest = tl.zeros((piece // span, 1), tl.float32)
        for first in range(0, depth, piece):
            values = tl.load(x + first + offsets, first + offsets < depth, 0.0).to(tl.float32)
            largest = tl.maximum(largest, largest_along(values, 1), tl.PropagateNan.ALL)
        scales = scales_for(largest_along(largest, 0), rule)
        tl.store(out_scales + row + tl.zeros((1, 1), tl.int32), scales)

    for first in range(0, padded, piece):
        columns = first + offsets
        values = tl.load(x + columns, columns < depth, 0.0).to(tl.float32)
        if rule == "mx":
            tl.store(out + row * depth + columns, _round_mx(values), columns < depth)
        else:
            if rule != "row":
                scales = scales_for(largest_along(values, 1), rule)
                places = (row * padded + first + starts) // span
                tl.store(out_scales + places, scales, first + starts < padded)
            codes = encode_e4m3(values / scales, True)
            tl.store(as_bytes(out) + row * padded + columns, codes, columns < padded)


@triton.jit
def largest_along(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The largest magnitudes. Compared as integers, a NaN wins rather than being passed over."""
    return float_of(tl.max(bits_of(values) & MAGNITUDE, axis, keep_dims=True))


@triton.jit
def scales_for(largest: tl.tensor, rule: tl.constexpr) -> tl.tensor:
    if rule == "block_up":
        # 448 is 1.75 · 2⁸, so only a mantissa above 1.75 carries into the next power.
        powers = binade(float_of(bits_of(largest) + 0x1FFFFF)) * 2.0**-8
        scales = tl.where(largest < 2.0**127, powers, largest)  # NaN stays NaN.
    else:
        tl.static_assert(rule == "row" or rule == "block")
        scales = largest * (1 / E4M3_LARGEST)
    return tl.maximum(scales, _TINY, tl.PropagateNan.ALL)


@triton.jit
def _round_mx(values: tl.tensor) -> tl.tensor:
    """What the values' e4m3 codes stand for, with a power of two for each span."""
    # The largest lands in e4m3's top binade, which ends at 1.75. The lowest is 14 further down.
    top = binade(largest_along(values, 1))
    clipped = tl.minimum(values, 1.75 * top, tl.PropagateNan.ALL)
    clipped = tl.maximum(clipped, -1.75 * top, tl.PropagateNan.ALL)
    # Adding this leaves a value just three of float32's 23 mantissa bits.
    large = tl.maximum(binade(values), top * 2.0**-14) * (1.5 * 2.0**20)
    return (clipped + large) - large
