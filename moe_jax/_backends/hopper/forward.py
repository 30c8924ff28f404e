"""The forward pass when no gradient is wanted, with weights in any format."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import pallas_kernels as kernels
from moe_jax._activations import Activation
from moe_jax._backends.hopper.matmul import (
    Matmuls,
    current_gpu,
    has_static_scale,
    per_row,
    rounding_of,
    rows_for,
    tactic_for,
)
from moe_jax._experts import Experts, up_projections
from moe_jax._quant.array import Matrix


def apply_experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    experts: Experts,
    activation: Activation,
    weight_input: bool,
    live_share: float,
) -> jax.Array:
    ups, w_down = up_projections(experts), experts.w_down
    likely_rows = math.ceil(ids.size * live_share)
    tile_rows = tactic_for(likely_rows, [w_down]).tile_rows
    routing = kernels.sort_by_expert(
        ids, experts=experts.num_experts, tile_rows=tile_rows, gpu=current_gpu()
    )
    table, token_of_row, row_of_pair = routing
    matmul, expert_of_row = Matmuls(likely_rows, table), table.expert.repeat(tile_rows)

    # A scale for a whole row must wait for all of the row's tiles; the epilogue finds the others.
    rule = rounding_of(w_down)
    up = functools.partial(
        matmul,
        row_scales=per_row(weights, routing) if weight_input else None,
        dtype=jnp.float32 if rule == "row" else None,
        rounding=None if rule == "row" else rule,
        name="moe_up",
    )
    if any(has_static_scale(w) for w, _ in ups):  # Each expert's matrix rounds x in its own way.
        products = (up(rows_for(w, x[token_of_row], expert_of_row), [(w, b)]) for w, b in ups)
        hidden = kernels.Rows(activation.function(*(product.values for product in products)))
    else:
        rows = rows_for(experts.w_up, x)
        hidden = up(rows, ups, gather=token_of_row, activation=activation.function)
    if rule == "row":
        hidden = rows_for(w_down, hidden.values, expert_of_row, only=row_of_pair)

    outputs = matmul(hidden, [(w_down, experts.b_down)], dtype=x.dtype, name="moe_down")
    return kernels.combine(outputs.values, row_of_pair, None if weight_input else weights)


def grouped_matmul(lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: DTypeLike) -> jax.Array:
    sizes = jnp.diff(starts)
    table = kernels.table_from_sizes(sizes, len(lhs), tactic_for(len(lhs), [rhs]).tile_rows)
    group_of_row = jnp.arange(len(sizes)).repeat(sizes, total_repeat_length=len(lhs))
    rows, matmul = rows_for(rhs, lhs, group_of_row), Matmuls(len(lhs), table)
    return matmul(
        rows, [(rhs, None)], group_starts=starts, dtype=dtype, name="moe_grouped_matmul"
    ).values
