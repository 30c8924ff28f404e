"""The weighted sum of each token's rows. Tokens gather their own rows, so nothing is atomic."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.contract import OneToken, Ref
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import WARPGROUP, full, iota, strided
from pallas_kernels.hopper.launch import launch

_THREAD_BYTES = 16
_ROWS_IN_FLIGHT = 8


@functools.partial(jax.jit, static_argnames=("dtype", "has_shared"))
def combine(
    rows: jax.Array,
    row_of_pair: jax.Array | OneToken,
    weights: jax.Array | None,
    dtype: DTypeLike,
    has_shared: bool = False,
    shared_weights: jax.Array | None = None,
) -> jax.Array:
    """Returns y[t] = Σⱼ weights[t, j] · rows[row_of_pair[t, j]], summed in float32 in order of j.

    Args:
      rows: [R, H], 16-bit or float32, with H a multiple of 8.
      row_of_pair: int32 [T, k]. A negative entry adds zero, whatever its weight.
      weights: float32 [T, k], or None for ones.
      dtype: Of the result; no wider than that of `rows`.
      has_shared: Whether `row_of_pair` has one more column, for a shared expert.
      shared_weights: float32 [T, 1], that expert's, or None for ones.
    """
    (tokens, top_k), width = row_of_pair.shape, rows.shape[1]
    vector = _THREAD_BYTES // rows.dtype.itemsize
    block_columns = WARPGROUP * vector
    blocks_per_token, layout = pl.cdiv(width, block_columns), strided(block_columns, vector)

    # A loop takes whole rounds of rows. A shared expert's is among the rest, and never alone.
    rounds = (top_k - 2 * has_shared) // _ROWS_IN_FLIGHT

    def body(inputs: tuple[Ref, ...], out_gmem: Ref) -> None:
        rows_gmem, row_of_pair_gmem, weights_gmem, shared_weights_gmem = inputs
        block = lax.axis_index("block")
        token = lax.div(block, jnp.int32(blocks_per_token))
        first_column = (block - token * blocks_per_token) * block_columns
        columns = first_column + iota(block_columns, vector)

        def weight_of(slot: jax.Array | int) -> jax.Array | float:
            is_shared = has_shared and isinstance(slot, int) and slot == top_k - 1
            gmem, column = (shared_weights_gmem, 0) if is_shared else (weights_gmem, slot)
            return 1.0 if gmem is None else gmem[token, column]

        def add(total: jax.Array, first: jax.Array | int, count: int) -> jax.Array:
            # All loads come before any use, so that they overlap.
            slots = [first + i for i in range(count)]
            picks = [row_of_pair_gmem[token, slot] for slot in slots]
            scales = [weight_of(slot) for slot in slots]
            values = [ptx.take(rows_gmem, pick, columns, layout=layout) for pick in picks]
            for pick, scale, value in zip(picks, scales, values, strict=True):
                total += jnp.where(pick >= 0, scale, jnp.float32(0)) * value.astype(jnp.float32)
            return total

        total = full((block_columns,), jnp.float32(0), layout)
        if rounds:
            total = lax.fori_loop(
                0, rounds, lambda i, total: add(total, i * _ROWS_IN_FLIGHT, _ROWS_IN_FLIGHT), total
            )
        total = add(total, rounds * _ROWS_IN_FLIGHT, top_k - rounds * _ROWS_IN_FLIGHT)
        ptx.put(out_gmem, token, columns, values=total.astype(dtype), layout=layout)

    return launch(
        body,
        (rows, row_of_pair, weights, shared_weights),
        name="moe_combine",
        outputs=jax.ShapeDtypeStruct((tokens, width), dtype),
        blocks=tokens * blocks_per_token,
    )
