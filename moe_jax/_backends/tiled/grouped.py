"""`grouped_matmul`, whose rows are sorted already and have no padding, and its gradients."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._backends.tiled.matmul import choices_for, matmul, rows_for
from moe_jax._base.indexing import take
from moe_jax._quant.array import Matrix
from pallas_kernels.contract import (
    Kernels,
    Operands,
    Tactic,
    TileTable,
    Transposed,
    members_of_tiles,
    owners,
    table_from_sizes,
)

_FLOAT32_COLUMNS = 128  # Storing a wider tile in float32 spills registers on a B200.


def forward(
    kernels: Kernels,
    lhs: jax.Array,
    rhs: Matrix,
    starts: jax.Array,
    dtype: DTypeLike,
    tactic: Tactic | None = None,
) -> jax.Array:
    sizes = jnp.diff(starts)
    tactic = tactic or _forward_tactic(kernels, lhs, rhs, dtype)
    table = table_from_sizes(sizes, len(lhs), tactic.tile_rows)
    group_of_row = owners(starts[1:], len(lhs))
    rows, name = rows_for(kernels, rhs, lhs, group_of_row), "moe_grouped_matmul"
    return matmul(
        kernels, table, tactic, rows, [(rhs, None)], group_starts=starts, dtype=dtype, name=name
    ).values


def _forward_tactic(kernels: Kernels, lhs: jax.Array, rhs: Matrix, dtype: DTypeLike) -> Tactic:
    choices = choices_for(kernels, lhs, rhs)
    tactic = choices.choose(len(lhs))
    if dtype == jnp.float32 and tactic.tile_columns > _FLOAT32_COLUMNS:
        return choices.tactic(tactic.form, _FLOAT32_COLUMNS)
    return tactic


def backward(
    kernels: Kernels, lhs: jax.Array, rhs: jax.Array, starts: jax.Array, d_out: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradients of `lhs` and `rhs`."""
    (groups, inputs, _), transposed = rhs.shape, jax.eval_shape(jnp.matrix_transpose, rhs)
    tactic = choices_for(kernels, d_out, transposed, is_training=True).choose(len(lhs))
    table = table_from_sizes(jnp.diff(starts), len(lhs), tactic.tile_rows)
    d_lhs = transposed_matmul(kernels, d_out, rhs, starts, table, tactic)

    # The kernel gathers only one side, so the other must be padded.
    members = members_of_tiles(table, starts, tactic.tile_rows).ravel()
    tactic = choices_for(kernels, lhs, rhs, is_training=True).choose(groups * inputs)
    options = {"tactic": tactic, "experts": groups}
    return d_lhs, kernels.weight_gradient(lhs, members, take(d_out, members), table, **options)


def transposed_matmul(
    kernels: Kernels,
    lhs: jax.Array,
    rhs: jax.Array,
    starts: jax.Array,
    table: TileTable,
    tactic: Tactic,
) -> jax.Array:
    """`forward` for an `rhs` of [G, N, K]."""
    operands = Operands(lhs, (Transposed(rhs),), table, group_starts=starts)
    return kernels.tiled_matmul(operands, name="moe_input_gradient", tactic=tactic).values
