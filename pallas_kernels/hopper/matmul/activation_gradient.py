"""Brings the output's gradient back through the down projection, and on through the activation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core.primitives import add_jaxvals_p

from pallas_kernels.contract import (
    DENSE,
    ActivationGradient,
    Elementwise,
    Gpu,
    Operands,
    Ref,
    shaped,
)
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import PER_ROW, full, load_turned
from pallas_kernels.hopper.matmul.consumers import storing_at_once
from pallas_kernels.hopper.matmul.epilogue import Epilogue
from pallas_kernels.hopper.matmul.kernel import launch_matmul
from pallas_kernels.hopper.matmul.schedule import Tile
from pallas_kernels.hopper.matmul.tactic import CHUNK, HopperTactic

# Columns that the gradient's epilogue takes at a time: a whole chunk would spill registers.
_PIECE = 32


@functools.partial(jax.jit, static_argnames=("tactic", "gpu", "activation", "sums_columns"))
def activation_gradient(
    operands: Operands,
    *,
    tactic: HopperTactic,
    gpu: Gpu,
    activation: Elementwise,
    sums_columns: bool = False,
) -> ActivationGradient:
    """Uses `operands.saved` and `operands.row_scales`. The tactic must not swap.

    If the saved padding rows are finite, those of `of_arguments` are zero, and the others finite.
    But 64 rows that are all padding are neither read nor written.
    """
    (rows, columns), dtype = operands.output_shape(tactic.tile_rows), operands.x.dtype

    def offsets() -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=PER_ROW)

    def finish(
        epilogue: Epilogue, tile: Tile, products: list[jax.Array], rewrite_saved: Any, out: Any
    ) -> None:
        share, dots = epilogue.share_of(tile), jnp.float32(0)
        (scales,) = epilogue.scale_rows(
            share, [full((CHUNK, _PIECE), jnp.float32(1), plgpu.Layout.WGMMA)]
        )
        if any(operands.adapters):
            products = [each for (each,) in epilogue.add_adapters(share, [[p] for p in products])]
        # Past the edge, only plain weights are sure to give zeros.
        if columns % tactic.tile_columns and (any(operands.adapters) or operands.coding != DENSE):
            starts = range(0, tactic.tile_columns, CHUNK)
            is_inside = (tile.column + start < columns for start in starts)
            products = [jnp.where(*each, 0) for each in zip(is_inside, products, strict=True)]

        def pull_back(gradient: jax.Array, *saved: jax.Array) -> list[jax.Array]:
            nonlocal dots
            gradient, saved = ptx.not_before_here((gradient, saved))
            arguments = (array.astype(jnp.float32) for array in saved)
            result, *of_arguments = value_and_vjp(activation, gradient * scales, *arguments)
            dots += (gradient * result).sum(1)
            results = [array.astype(dtype) for array in (*of_arguments, result * scales)]
            dots, results = lax.optimization_barrier((dots, results))
            return results

        def change(i: int, saved: list[jax.Array]) -> list[jax.Array]:
            pieces = (
                pull_back(*(array[:, start : start + _PIECE] for array in (products[i], *saved)))
                for start in range(0, CHUNK, _PIECE)
            )
            return [jnp.concatenate(parts, axis=1) for parts in zip(*pieces, strict=True)]

        def add_up(i: int, results_smem: list[Ref]) -> None:
            at = lax.div(share.row, jnp.int32(CHUNK)), share.column + i * CHUNK + offsets()
            for smem, gmem in zip(results_smem, out.column_sums, strict=False):
                values = ptx.not_before_here(load_turned(smem)).astype(jnp.float32)
                sums = jnp.where(share.live_rows > 0, values.sum(1), 0)
                ptx.put(gmem, *at, values=sums, layout=PER_ROW)

        rewrite_saved(share, change, [*out.of_arguments, out.scaled_activation], add_up)
        own_rows = share.row + offsets()
        column_tile = lax.div(tile.column, jnp.int32(tactic.tile_columns))
        ptx.put(out.of_scales, own_rows, column_tile, values=dots, layout=PER_ROW)

    like_saved = shaped((rows, columns), dtype)
    of_scales = shaped((rows, pl.cdiv(columns, tactic.tile_columns)), jnp.float32)
    count, sums = len(operands.saved), shaped((rows // CHUNK, columns), jnp.float32)
    outputs = ActivationGradient(
        (like_saved,) * count, like_saved, of_scales, (sums,) * count * sums_columns
    )
    result: ActivationGradient = launch_matmul(
        operands, tactic, gpu, storing_at_once(finish), outputs, "moe_activation_gradient"
    )
    return result


def value_and_vjp(
    activation: Elementwise, gradient: jax.Array, *arguments: jax.Array
) -> list[jax.Array]:
    """The activation, and `gradient` pulled back to each argument, in a form that Mosaic lowers."""

    def differentiate(gradient: jax.Array, *arguments: jax.Array) -> list[jax.Array]:
        value, pull_back = jax.vjp(activation, *arguments)
        return [value, *pull_back(gradient)]

    with jax.disable_jit():  # For a flat list of equations.
        traced = jax.make_jaxpr(differentiate)(gradient, *arguments)
    # Autodiff adds with a primitive of its own, which Mosaic lacks.
    equations = [
        equation.replace(primitive=lax.add_p) if equation.primitive is add_jaxvals_p else equation
        for equation in traced.eqns
    ]
    return jax.core.eval_jaxpr(
        traced.jaxpr.replace(eqns=equations), traced.consts, gradient, *arguments
    )
