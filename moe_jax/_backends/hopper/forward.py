"""The forward pass when no gradient is wanted, with weights in any format."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import pallas_kernels as kernels
from moe_jax._activations import Activation
from moe_jax._backends.hopper.matmul import (
    choices_for,
    current_gpu,
    has_static_scale,
    matmul,
    per_row,
    rounding_of,
    rows_for,
)
from moe_jax._experts import Experts, up_projections
from moe_jax._quant.array import Matrix
from moe_jax._tuning.plan import Plan


def apply_experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    experts: Experts,
    activation: Activation,
    weight_input: bool,
    plan: Plan,
) -> jax.Array:
    ups, w_down = up_projections(experts), experts.w_down
    tile_rows = plan.form.tile_rows
    routing = kernels.sort_by_expert(
        ids, experts=experts.num_experts, tile_rows=tile_rows, gpu=current_gpu()
    )
    table, token_of_row, row_of_pair = routing
    expert_of_row = table.expert.repeat(tile_rows)

    # A scale for a whole row must wait for all of the row's tiles; the epilogue finds the others.
    rule = rounding_of(w_down)
    up = functools.partial(
        matmul,
        table,
        plan.up,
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

    down = [(w_down, experts.b_down)]
    outputs = matmul(table, plan.down, hidden, down, dtype=x.dtype, name="moe_down")
    return kernels.combine(outputs.values, row_of_pair, None if weight_input else weights)


def grouped_matmul(
    lhs: jax.Array,
    rhs: Matrix,
    starts: jax.Array,
    dtype: DTypeLike,
    tactic: kernels.Tactic | None = None,
) -> jax.Array:
    sizes, tactic = jnp.diff(starts), tactic or kernels.choose_tactic(choices_for(rhs), len(lhs))
    table = kernels.table_from_sizes(sizes, len(lhs), tactic.tile_rows)
    group_of_row = jnp.arange(len(sizes)).repeat(sizes, total_repeat_length=len(lhs))
    rows, name = rows_for(rhs, lhs, group_of_row), "moe_grouped_matmul"
    return matmul(
        table, tactic, rows, [(rhs, None)], group_starts=starts, dtype=dtype, name=name
    ).values
