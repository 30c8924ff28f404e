"""The forward pass when no gradient is wanted, with weights in any format."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from moe_jax._backends.base import Recipe, Routed
from moe_jax._backends.tiled.matmul import (
    has_static_scale,
    matmul,
    per_row,
    rounding_of,
    rows_for,
)
from moe_jax._base.indexing import take
from moe_jax._experts.weights import Experts, up_projections
from moe_jax._quant.rounding import exponent, power_of_two
from pallas_kernels.contract import Kernels, OneToken, Rows


def apply_experts(kernels: Kernels, recipe: Recipe, routed: Routed, experts: Experts) -> jax.Array:
    (x, ids, weights), plan = routed, recipe.plan
    assert plan is not None
    x = recipe.narrowed(x)
    ups, w_down = up_projections(experts), experts.w_down
    tile_rows = plan.form.tile_rows
    # XLA looks up routing weights and static scales for each sorted row, so those need a sort.
    needs_sort = recipe.weight_input or any(map(has_static_scale, [w_down, *(w for w, _ in ups)]))
    is_sorted = len(x) > 1 or needs_sort or not kernels.takes_one_token
    routing: Any = (OneToken(ids[0], experts.num_experts, tile_rows),) * 3
    if is_sorted:
        routing = kernels.sort_by_expert(
            ids, experts=experts.num_experts, tile_rows=tile_rows, most=recipe.most_pairs
        )
    table, token_of_row, row_of_pair = routing
    expert_of_row = table.expert.repeat(tile_rows)

    # A rounding that the epilogue cannot do, such as with a scale for a whole row, comes after it.
    rule = rounding_of(w_down)
    rounds_later = rule is not None and rule not in kernels.fused_roundings
    # float16 can hold a token's result where it cannot hold the values on the way there.
    is_narrow = x.dtype == jnp.float16
    rescales = is_narrow and rule is None
    up = functools.partial(
        matmul,
        kernels,
        table,
        plan.up,
        row_scales=per_row(weights, routing) if recipe.weight_input else None,
        dtype=jnp.float32 if rounds_later or rescales else None,
        name="moe_up",
    )
    if rule in kernels.fused_roundings:
        up = functools.partial(up, rounding=rule)
    if any(has_static_scale(w) for w, _ in ups):  # Each expert's matrix rounds x in its own way.
        products = (
            up(rows_for(kernels, w, take(x, token_of_row), expert_of_row), [(w, b)]) for w, b in ups
        )
        hidden = Rows(recipe.activation.function(*(product.values for product in products)))
    else:
        rows = rows_for(kernels, experts.w_up, x)
        hidden = up(rows, ups, gather=token_of_row, activation=recipe.activation.function)
    if rounds_later:
        live_rows = row_of_pair if is_sorted else None
        hidden = rows_for(kernels, w_down, hidden.values, expert_of_row, only=live_rows)
    hidden, row_scales = _into_float16(hidden.values) if rescales else (hidden, None)

    down, dtype = [(w_down, experts.b_down)], jnp.float32 if is_narrow else routed.x.dtype
    rows = matmul(kernels, table, plan.down, hidden, down, row_scales, dtype=dtype, name="moe_down")
    return kernels.combine(
        rows.values, row_of_pair, None if recipe.weight_input else weights, routed.x.dtype
    )


def _into_float16(rows: jax.Array) -> tuple[Rows, jax.Array]:
    """Rows whose largest values lie just below 2¹⁵, and the powers of two that restore them."""
    powers = jnp.maximum(exponent(jnp.abs(rows).max(1)) - 14, -100)
    return Rows((rows * power_of_two(-powers)[:, None]).astype(jnp.float16)), power_of_two(powers)
