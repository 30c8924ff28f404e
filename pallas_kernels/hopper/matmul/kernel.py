"""A persistent, warp-specialised grouped matmul: one warpgroup loads, the others multiply."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.contract import (
    BLOCK_ROUNDINGS,
    DENSE,
    E4M3,
    FP8_BLOCK,
    WIDTH_STEP,
    Elementwise,
    Gpu,
    Operands,
    Ref,
    Rounding,
    Rows,
    round_up,
    shaped,
)
from pallas_kernels.hopper.launch import launch
from pallas_kernels.hopper.matmul.consumers import Consume, storing_at_once, storing_late
from pallas_kernels.hopper.matmul.epilogue import Epilogue
from pallas_kernels.hopper.matmul.loops import loop_for
from pallas_kernels.hopper.matmul.ring import Ring, specialize
from pallas_kernels.hopper.matmul.schedule import Tile, schedule_for
from pallas_kernels.hopper.matmul.split import Split
from pallas_kernels.hopper.matmul.store import Staging, Store, zero_rows
from pallas_kernels.hopper.matmul.tactic import HopperTactic


@functools.partial(
    jax.jit, static_argnames=("tactic", "gpu", "activation", "dtype", "rounding", "name")
)
def tiled_matmul(
    operands: Operands,
    *,
    tactic: HopperTactic,
    gpu: Gpu,
    activation: Elementwise | None = None,
    dtype: DTypeLike | None = None,
    rounding: Rounding | None = None,
    name: str = "moe_matmul",
) -> Rows:
    """Returns `activation(*(rows @ w[expert] + bias[expert] for each matrix w))` for every tile.

    K and N are multiples of 64; but those of dense weights may be multiples of 8, and then act as
    if zeros filled them up to the next. Dense weights have `x`'s dtype, bfloat16 or float16. The
    table's tiles have `tactic.tile_rows` rows. Padding rows of the result are undefined. With
    `group_starts`, `x` and dense weights may also both have 8 bits, and K a multiple of 128.

    The result has `dtype`, by default that of `x`. Or it is rounded: to "mx" if the tactic swaps,
    and to blocks if it does not and its tiles hold whole blocks.
    """
    operands, outputs = _with_outputs(operands, tactic, dtype, rounding)
    # Large dense tiles have registers to spare. With an activation, storing late gains nothing.
    if _can_store_late(operands, tactic, outputs) and activation is None:
        consume = storing_late(lambda product: [product])
    else:
        consume = _storing_all(activation or (lambda product: product), lambda *_: (), rounding)
    return launch_matmul(operands, tactic, gpu, consume, ((), outputs), name)[1]


@functools.partial(
    jax.jit,
    static_argnames=("tactic", "gpu", "activation", "to_save", "dtype", "saved_dtype", "rounding"),
)
def matmul_and_save(
    operands: Operands,
    *,
    tactic: HopperTactic,
    gpu: Gpu,
    activation: Elementwise,
    to_save: Callable[..., Any] | None = None,
    dtype: DTypeLike | None = None,
    saved_dtype: DTypeLike,
    rounding: Rounding | None = None,
) -> tuple[Rows, tuple[jax.Array, ...]]:
    """What `tiled_matmul` returns, and the activation's arguments in a 16-bit `saved_dtype`.

    `to_save` adjusts those before they are rounded. Tiles must have at least 128 rows.
    """
    operands, outputs = _with_outputs(operands, tactic, dtype, rounding)
    to_save = to_save or (lambda *arguments: arguments)
    if _can_store_late(operands, tactic, outputs) and outputs.values.dtype == saved_dtype:
        consume = storing_late(lambda *arguments: [*to_save(*arguments), activation(*arguments)])
    else:
        consume = _storing_all(activation, to_save, rounding)
    shape = len(outputs.values), round_up(operands.columns, WIDTH_STEP)
    saved = (shaped(shape, saved_dtype),) * len(operands.weights)
    saved, result = launch_matmul(operands, tactic, gpu, consume, (saved, outputs), "moe_up")
    return result, saved


def _with_outputs(
    operands: Operands, tactic: HopperTactic, dtype: DTypeLike | None, rounding: Rounding | None
) -> tuple[Operands, Rows]:
    """The operands, with what the epilogue reads filled up to whole chunks, and their result."""
    rows, columns = operands.output_shape(tactic.tile_rows)
    if spare := -columns % WIDTH_STEP:
        pad = functools.partial(jax.tree.map, lambda bias: jnp.pad(bias, ((0, 0), (0, spare))))
        shared = operands.shared and (operands.shared[0], pad(operands.shared[1]))
        adapters = tuple(
            each
            and dataclasses.replace(
                each, matrices=jnp.pad(each.matrices, ((0, 0), (0, spare), (0, 0)))
            )
            for each in operands.adapters
        )
        operands = operands._replace(biases=pad(operands.biases), adapters=adapters, shared=shared)
        columns += spare
    if rounding in BLOCK_ROUNDINGS:
        blocks = pl.cdiv(columns, FP8_BLOCK)
        codes, scales = (
            shaped((rows, blocks * FP8_BLOCK), E4M3),
            shaped((rows, blocks), jnp.float32),
        )
        return operands, Rows(codes, scales)
    dtype = jnp.bfloat16 if rounding == "mx" else dtype or operands.x.dtype
    return operands, Rows(shaped((rows, columns), dtype))


def _can_store_late(operands: Operands, tactic: HopperTactic, outputs: Rows) -> bool:
    is_large = operands.coding == DENSE and not (tactic.swap or tactic.is_short)
    is_narrow = operands.x.dtype.itemsize == outputs.values.dtype.itemsize == 2
    return is_large and is_narrow and tactic.split_k == 1 and operands.shared is None


def _storing_all(
    activation: Elementwise, to_save: Callable[..., Any], rounding: Rounding | None
) -> Consume:
    """For outputs that are a tuple of saved arguments, and the `Rows` of the result."""

    def finish(
        epilogue: Epilogue, tile: Tile, products: list[jax.Array], staging: Staging, outs: Any
    ) -> None:
        (saved_gmem, out), tactic = outs, epilogue.tactic

        def results() -> Iterator[tuple[Tile, jax.Array]]:
            for chunk, arguments in epilogue.chunks(tile, products):
                for values, gmem in zip(to_save(*arguments), saved_gmem, strict=True):
                    staging.send(values, gmem, chunk.row_in(gmem), chunk.column, tactic.swap)
                yield chunk, activation(*arguments)

        Store(epilogue.operands, tactic, rounding, staging, out)(results())

    return storing_at_once(finish)


def launch_matmul(
    operands: Operands, tactic: HopperTactic, gpu: Gpu, consume: Consume, outputs: Any, name: str
) -> Any:
    """`outputs` is a pytree of shapes."""
    loop_type, columns = loop_for(operands), operands.columns
    operands = loop_type.prepare(operands)
    tiles = operands.table.tiles * pl.cdiv(columns, tactic.tile_columns)
    clusters = min(gpu.resident_clusters(tactic.split_k), tiles)

    def body(operands: Operands, outs: Any, *, barriers: Any, written: Ref, **smem: Any) -> None:
        (out, partials_gmem), consumer = outs, lax.axis_index("warpgroup")
        ring = Ring(tactic.stages, loop_type.copies_rows(operands, tactic), **barriers)
        loop = loop_type(operands, tactic, ring, **smem)
        schedule = schedule_for(operands, tactic, columns)

        def load(tile: Tile, first_step: jax.Array) -> jax.Array:
            loop.with_weights_of(tile, lambda loop, tile: loop.load(first_step, tile))
            return first_step + loop.ring_steps

        def produce() -> None:
            ring.close(schedule.each_tile(load, jnp.int32(0)))
            if (starts_gmem := operands.group_starts) is not None:
                out_gmem = out[1].values
                zero_rows(0, starts_gmem[0], out_gmem)
                zero_rows(starts_gmem[starts_gmem.shape[0] - 1], out_gmem.shape[0], out_gmem)

        split = Split(tactic, consumer, partials_gmem, written, operands.shared is not None)
        specialize(produce, lambda: consume(schedule.each_tile, loop, split, out), tactic)

    results, _ = launch(
        body,
        operands,
        name=name,
        outputs=(outputs, Split.partials(tactic, len(operands.weights), clusters)),
        blocks=clusters,
        cluster=tactic.split_k,
        warpgroups=tactic.consumers + 1,
        scratch={
            "written": Split.barrier(tactic),
            **loop_type.scratch(
                operands, tactic, [each.dtype for each in jax.tree.leaves(outputs)]
            ),
        },
        approx_math=True,
        auto_barriers=False,
        dependent=tactic.is_dependent,
    )
    return results
