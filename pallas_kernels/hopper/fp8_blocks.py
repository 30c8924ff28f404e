"""Makes the operands of fp8 training's matmuls, a block of 128 × 128 values at a time.

The fp8 tensor cores sum only along the axis that is contiguous in memory. So a block is brought
into shared memory once, and rounded from there for each matmul: as it lies, or turned on its side.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import (
    E4M3,
    FP8_BLOCK,
    FP8_BLOCKS,
    ActivationGradient,
    Columns,
    Elementwise,
    Fp8Gradient,
    Quantized,
    Ref,
    Rounding,
    Rows,
    TileTable,
    shaped,
)
from pallas_kernels.hopper import ptx, rounding
from pallas_kernels.hopper.common import (
    NOWHERE,
    PER_ROW,
    Layout,
    along,
    full,
    load_turned,
    row_pieces,
    row_tiling,
)
from pallas_kernels.hopper.launch import launch
from pallas_kernels.hopper.matmul.activation_gradient import value_and_vjp

_HALF = FP8_BLOCK // 2  # The rows that a warpgroup holds at once.
_PIECE = (
    16  # Columns that an activation takes at a time, so that two blocks fit in an SM's registers.
)
_LAYOUT, _ROW_PIECES = plgpu.Layout.WGMMA, row_pieces(threads=8, vector=8)


@functools.partial(jax.jit, static_argnames=("rule", "both"))
def round_weights(w: jax.Array, rule: Rounding, both: bool) -> tuple[Quantized, Quantized | None]:
    """`w` [E, K, N] in "fp8_block", to the same bits as XLA gives; and if `both`, also `w`ᵀ."""
    experts, inputs, columns = w.shape
    grid = experts, inputs // FP8_BLOCK, columns // FP8_BLOCK

    def body(w_gmem: Ref, out: Any, *, block_smem: Ref, staging_smem: Ref, loaded: Ref) -> None:
        codes_gmem, turned_gmem, scales_gmem = out
        rest, across = _divmod(lax.axis_index("block"), grid[2])
        expert, down = _divmod(rest, grid[1])
        plgpu.copy_gmem_to_smem(w_gmem.at[expert, _whole(down), _whole(across)], block_smem, loaded)
        plgpu.barrier_wait(loaded)
        largest = jnp.maximum(
            *(_largest(_pieces(_rows(block_smem, half))) for half in range(2))
        ).max()
        scales_gmem[expert, down, across] = scale = rounding.fp8_scales(largest, rule)
        targets = [(_columns, codes_gmem, down, across), (_rows, turned_gmem, across, down)]
        for (read, gmem, depth, place), half in itertools.product(targets[: 1 + both], range(2)):
            codes = ptx.divide_as_xla(read(block_smem, half).astype(jnp.float32), scale)
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            staging_smem[half] = codes.astype(E4M3)
            plgpu.commit_smem()
            target = gmem.at[expert, depth, _half_of(place, half)]
            plgpu.copy_smem_to_gmem(staging_smem.at[half], target)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    staging = plgpu.SMEM((2, _HALF, FP8_BLOCK), E4M3, transforms=row_tiling(E4M3))
    codes, turned, scales = launch(
        body,
        w,
        name="moe_round_weights",
        outputs=(
            shaped((experts, grid[1], columns, FP8_BLOCK), E4M3),
            shaped((experts, grid[2], inputs, FP8_BLOCK), E4M3) if both else None,
            shaped(grid, jnp.float32),
        ),
        blocks=math.prod(grid),
        scratch=_scratch(w.dtype, (FP8_BLOCK, FP8_BLOCK)) | {"staging_smem": staging},
        auto_barriers=False,
        reduces_across_warps=True,
        dependent=False,
    )
    transposed = Quantized(turned, scales.mT, None, None, FP8_BLOCKS, columns) if both else None
    return Quantized(codes, scales, None, None, FP8_BLOCKS, inputs), transposed


@functools.partial(jax.jit, static_argnames="rule")
def round_columns(x: jax.Array, gather: jax.Array, table: TileTable, rule: Rounding) -> Columns:
    """`x[gather]`, for 16-bit rows, with a scale for each column of each tile."""

    def work(inputs: Any, out: Columns, at: _Place, *, block_smem: Ref, loaded: Ref) -> None:
        (x_gmem, gather_gmem), (offsets, layout) = inputs, ptx.row_offsets(FP8_BLOCK)
        rows = ptx.take(gather_gmem, at.row + offsets, layout=layout)
        ptx.copy_rows(
            x_gmem, jnp.where(offsets < at.live_rows, rows, NOWHERE), at.column, block_smem
        )
        ptx.arrive_after_copied_rows(loaded)
        plgpu.barrier_wait(loaded)
        for half in range(2):
            _store_columns(load_turned(block_smem.at[half]), half, at, out, rule, keeps_ties=True)

    outputs = _columns_like(len(table.expert), x.shape[1])
    options = {"name": "moe_round_columns", "scratch": _scratch(x.dtype, (2, FP8_BLOCK, _HALF))}
    return _each_live_block(work, (x, gather), outputs, table, x.shape[1], **options)


@functools.partial(
    jax.jit, static_argnames=("activation", "rule", "weight_input", "keeps_unrounded")
)
def fp8_activation_gradient(
    products: jax.Array,
    saved: tuple[jax.Array, ...],
    row_scales: jax.Array | None,
    table: TileTable,
    *,
    activation: Elementwise,
    rule: Rounding,
    weight_input: bool,
    keeps_unrounded: bool,
) -> Fp8Gradient:
    """What `activation_gradient` makes of its `products`, which like `saved` are bfloat16.

    With `weight_input`, the scales go only into the columns of the arguments' gradients.
    """
    (rows, width), count = products.shape, len(saved)

    def work(
        inputs: Any, out: Any, at: _Place, *, block_smem: Ref, loaded: Ref, changed: Ref
    ) -> None:
        (*arrays_gmem, scales_gmem), half = inputs, lax.axis_index("warpgroup")
        blocks = [block_smem.at[i] for i in range(count + 1)]

        @pl.when(half == 0)
        def _load() -> None:
            for block, gmem in zip(blocks, arrays_gmem, strict=True):
                plgpu.copy_gmem_to_smem(gmem.at[_whole(at.tile), _whole(at.across)], block, loaded)

        offsets, scales = half * _HALF + _indices(PER_ROW), jnp.float32(1)
        if scales_gmem is not None:
            scales = ptx.take(scales_gmem, at.row + offsets, layout=PER_ROW)
            scales = along(scales, (_HALF, _PIECE), 0)
        is_live = along(offsets, (_HALF, _PIECE), 0) < at.live_rows

        def pull_back(dots: jax.Array, *arrays: jax.Array) -> tuple[Any, list[jax.Array]]:
            (*arguments, gradient), factors = arrays, 1.0 if weight_input else scales
            result, *slopes = value_and_vjp(activation, gradient * factors, *arguments)
            results = [jnp.where(is_live, each, 0) for each in (*slopes, result * factors)]
            return dots + (gradient * result).sum(1), results

        plgpu.barrier_wait(loaded)
        dots = _rewrite(blocks, half, pull_back, full((_HALF,), jnp.float32(0), PER_ROW))
        ptx.put(out.unrounded.of_scales, at.row + offsets, at.across, values=dots, layout=PER_ROW)
        plain = *out.unrounded.of_arguments, out.unrounded.scaled_activation
        for block, gmem in zip(blocks, plain * keeps_unrounded, strict=False):
            target = gmem.at[_half_of(at.tile, half), _whole(at.across)]
            plgpu.copy_smem_to_gmem(block.at[_half_of(0, half)], target)
        for block, each in zip(blocks, out.of_arguments, strict=False):
            _store_rows(block, half, at, each, rule)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if weight_input:
            _rewrite(
                blocks[:-1], half, lambda _, *slopes: (None, [s * scales for s in slopes]), None
            )

        plgpu.barrier_arrive(changed)  # A column spans both warpgroups' rows.
        plgpu.barrier_wait(changed)
        for block, each in zip(
            blocks, (*out.columns_of_arguments, out.scaled_activation), strict=True
        ):
            _store_columns(_columns(block, half), half, at, each, rule)

    by_block = shaped((rows, width // FP8_BLOCK), jnp.float32)
    plain, columns = shaped((rows, width), products.dtype), _columns_like(len(table.expert), width)
    kept: Any = plain if keeps_unrounded else None
    unrounded = ActivationGradient((plain,) * count * keeps_unrounded, kept, by_block)
    by_rows = Rows(shaped((rows, width), E4M3), by_block)
    outputs = Fp8Gradient((by_rows,) * count, (columns,) * count, columns, unrounded)
    scratch = _scratch(products.dtype, (count + 1, FP8_BLOCK, FP8_BLOCK), copies=count + 1)
    scratch["changed"] = plgpu.Barrier(num_arrivals=2)
    options = {"name": "moe_activation_slopes", "scratch": scratch, "warpgroups": 2}
    return _each_live_block(work, (*saved, products, row_scales), outputs, table, width, **options)


class _Place(NamedTuple):
    """Of a block in a sorted buffer."""

    tile: jax.Array
    across: jax.Array
    live_rows: jax.Array

    @property
    def row(self) -> jax.Array:
        return self.tile * FP8_BLOCK

    @property
    def column(self) -> jax.Array:
        return self.across * FP8_BLOCK


def _each_live_block(
    work: Callable[..., None],
    inputs: Any,
    outputs: Any,
    table: TileTable,
    width: int,
    **options: Any,
) -> Any:
    def body(refs: Any, out: Any, **scratch: Any) -> None:
        (inputs, table), (tile, across) = refs, _divmod(lax.axis_index("block"), width // FP8_BLOCK)

        @pl.when(tile < table.live_tiles[0])
        def _() -> None:
            live_rows = table.expert_rows[tile] - (tile - table.first_tile[tile]) * FP8_BLOCK
            work(inputs, out, _Place(tile, across, live_rows), **scratch)

    blocks = len(table.expert) * (width // FP8_BLOCK)
    options |= {"approx_math": True, "auto_barriers": False, "dependent": False}
    return launch(body, (inputs, table), outputs=outputs, blocks=blocks, **options)


def _rewrite(blocks: list[Ref], half: jax.Array, change: Callable[..., Any], state: Any) -> Any:
    """Replaces this warpgroup's rows of the blocks with `change(state, *values)[1]`."""

    def rewrite_part(part: jax.Array, state: Any) -> Any:
        buffers = [block.at[_half_of(0, half), _half_of(0, part)] for block in blocks]
        old, pieces = [plgpu.load(smem, layout=_LAYOUT) for smem in buffers], []
        for i in range(0, _HALF, _PIECE):
            arrays = ptx.not_before_here([each[:, i : i + _PIECE] for each in old])
            state, new = change(state, *(each.astype(jnp.float32) for each in arrays))
            pieces.append(lax.optimization_barrier([each.astype(old[0].dtype) for each in new]))
        for smem, new in zip(buffers, zip(*pieces, strict=True), strict=True):
            smem[...] = jnp.concatenate(new, 1)
        return state

    state = lax.fori_loop(0, 2, rewrite_part, state)
    plgpu.commit_smem()
    return state


def _rows(block_smem: Ref, half: Any) -> jax.Array:
    """[64 rows, 128 columns]"""
    return plgpu.load(block_smem.at[_half_of(0, half)], layout=_LAYOUT)


def _columns(block_smem: Ref, half: Any) -> jax.Array:
    """[64 columns, 128 rows]"""
    return load_turned(block_smem.at[:, _half_of(0, half)])


def _store_rows(block_smem: Ref, half: jax.Array, at: _Place, out: Rows, rule: Rounding) -> None:
    layout, per_row = _ROW_PIECES, _ROW_PIECES.reduce(1)
    rows_smem = block_smem.at[_half_of(0, ptx.not_before_here(half))]
    parts = [plgpu.load(rows_smem.at[:, _half_of(0, i)], layout=layout) for i in range(2)]
    scales = rounding.fp8_scales(_largest(parts), rule)
    rows = at.row + half * _HALF + _indices(per_row)
    ptx.put(out.scales, rows, at.across, values=scales, layout=per_row)
    for i, part in enumerate(parts):
        columns = plgpu.broadcasted_iota(jnp.int32, part.shape, 1, layout=layout) + i * _HALF
        codes = rounding.fp8_codes(part.astype(jnp.float32), scales, layout, keeps_ties=False)
        places = along(rows, part.shape, 0, layout), at.column + columns
        ptx.put(out.values, *places, values=codes, layout=layout)


def _store_columns(
    values: jax.Array, half: Any, at: _Place, out: Columns, rule: Rounding, keeps_ties: bool = False
) -> None:
    values, first = ptx.not_before_here(values), at.column + half * _HALF
    scales = rounding.fp8_scales(_largest(_pieces(values)), rule)
    ptx.put(out.scales, at.tile, first + _indices(PER_ROW), values=scales, layout=PER_ROW)
    codes = rounding.fp8_codes(values.astype(jnp.float32), scales, _LAYOUT, keeps_ties)
    ptx.put_shuffled(out.codes.at[at.tile, pl.ds(first, _HALF)], codes)


def _largest(pieces: list[jax.Array]) -> jax.Array:
    """In each row. Pieces are compared before they are widened, which halves the work."""
    return functools.reduce(jnp.maximum, map(jnp.abs, pieces)).astype(jnp.float32).max(1)


def _pieces(values: jax.Array) -> list[jax.Array]:
    return [values[:, i : i + 8] for i in range(0, FP8_BLOCK, 8)]


def _scratch(dtype: Any, shape: tuple[int, ...], copies: int = 1) -> dict[str, Any]:
    block = plgpu.SMEM(shape, dtype, transforms=row_tiling(dtype))
    return {"block_smem": block, "loaded": plgpu.Barrier(num_arrivals=copies)}


def _columns_like(tiles: int, width: int) -> Columns:
    return Columns(shaped((tiles, width, FP8_BLOCK), E4M3), shaped((tiles, width), jnp.float32))


def _indices(layout: Layout) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (_HALF,), 0, layout=layout)


def _whole(block: jax.Array) -> Any:
    return pl.ds(pl.multiple_of(block * FP8_BLOCK, FP8_BLOCK), FP8_BLOCK)


def _half_of(block: jax.Array | int, half: jax.Array | int) -> Any:
    first = block * FP8_BLOCK + half * _HALF
    return pl.ds(first if isinstance(first, int) else pl.multiple_of(first, _HALF), _HALF)


def _divmod(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))
