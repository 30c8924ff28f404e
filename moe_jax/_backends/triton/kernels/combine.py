"""The weighted sum of each token's rows. Tokens gather their own rows, so nothing is atomic."""

import functools

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike

from moe_jax._backends.triton.kernels.indices import both, in_matrix, is_below
from moe_jax._backends.triton.kernels.launch import kernel, launch
from pallas_kernels.contract import Gpu, shaped

_BLOCK_COLUMNS = 1024
_ROWS_IN_FLIGHT = 8


@functools.partial(jax.jit, static_argnames=("dtype", "gpu"))
def combine(
    rows: jax.Array,
    row_of_pair: jax.Array,
    weights: jax.Array | None,
    dtype: DTypeLike,
    *,
    gpu: Gpu,
) -> jax.Array:
    """Returns y[t] = Σⱼ weights[t, j] · rows[row_of_pair[t, j]], summed in float32.

    A negative entry of `row_of_pair` adds zero, whatever its weight. No `weights` means ones.
    """
    (tokens, top_k), width = row_of_pair.shape, rows.shape[1]
    (y,) = launch(
        _combine,
        {"rows": rows, "row_of_pair": row_of_pair, "weights": weights},
        (shaped((tokens, width), dtype),),
        name="moe_combine",
        blocks=tokens * triton.cdiv(width, _BLOCK_COLUMNS),
        gpu=gpu,
        top_k=top_k,
        width=width,
        block_slots=min(_ROWS_IN_FLIGHT, triton.next_power_of_2(top_k)),
        block_columns=_BLOCK_COLUMNS,
    )
    return y


@kernel
def _combine(
    rows: tl.tensor,
    row_of_pair: tl.tensor,
    weights: "tl.tensor | None",
    out: tl.tensor,
    label: tl.constexpr,
    top_k: tl.constexpr,
    width: tl.constexpr,
    block_slots: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    across: tl.constexpr = (width + block_columns - 1) // block_columns
    token = tl.program_id(0) // across
    columns = tl.program_id(0) % across * block_columns + tl.arange(0, block_columns)
    is_column = is_below(columns, width, block_columns)

    total = tl.zeros((block_columns,), tl.float32)
    for first in range(0, top_k, block_slots):
        slots = first + tl.arange(0, block_slots)
        is_slot = is_below(slots, top_k, block_slots)
        picks = tl.load(row_of_pair + token * top_k + slots, is_slot, -1)
        values = tl.load(rows + in_matrix(picks, columns, width), both(picks >= 0, is_column), 0.0)
        values = values.to(tl.float32)
        if weights is not None:
            scales = tl.load(weights + token * top_k + slots, is_slot, 0.0)
            values *= tl.where(picks >= 0, scales, 0.0)[:, None]
        total += tl.sum(values, 0)
    tl.store(out + token.to(tl.int64) * width + columns, total, is_column)
