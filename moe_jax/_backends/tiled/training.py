"""The forward and backward passes of a training step, with weights that are not quantised.

docs/kernels.md has the formulas.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from moe_jax._backends.base import Recipe, Routed
from moe_jax._backends.plans import Plan
from moe_jax._backends.tiled.matmul import per_row
from moe_jax._base.indexing import from_each_row, place, take
from moe_jax._experts.weights import Experts, up_projections
from pallas_kernels.contract import (
    ActivationGradient,
    Kernels,
    Operands,
    Sorted,
    TileTable,
    Transposed,
    tiles_of_experts,
)


class Saved(NamedTuple):
    """What the backward pass needs beside the arguments."""

    routing: Sorted
    preactivations: tuple[jax.Array, ...]


def forward(
    kernels: Kernels, recipe: Recipe, routed: Routed, experts: Experts
) -> tuple[jax.Array, Saved]:
    (x, ids, weights), plan = routed, recipe.training_plan
    assert plan is not None
    x, dtype = recipe.narrowed(x), x.dtype
    matrices, biases = zip(*up_projections(experts), strict=True)
    routing = kernels.sort_by_expert(
        ids, experts=experts.num_experts, tile_rows=plan.form.tile_rows, most=recipe.most_pairs
    )
    # Saved rows mean nothing without their order, and a repeated router could flip a near tie.
    for name in "moe_routing", "moe_preactivations":
        routing = jax.tree.map(functools.partial(checkpoint_name, name=name), routing)
    scales = per_row(weights, routing) if recipe.weight_input else None
    operands = Operands(x, matrices, routing.table, biases, scales, routing.token_of_row)
    hidden, arguments = kernels.matmul_and_save(
        operands,
        activation=recipe.activation.function,
        to_save=recipe.activation.to_save,
        tactic=plan.up,
    )
    operands = Operands(hidden, (experts.w_down,), routing.table, (experts.b_down,))
    rows = kernels.tiled_matmul(operands, name="moe_down", tactic=plan.down, dtype=dtype)
    y = kernels.combine(
        rows.values, routing.row_of_pair, None if recipe.weight_input else weights, dtype
    )
    return y, Saved(routing, tuple(checkpoint_name(a, "moe_preactivations") for a in arguments))


def backward(
    kernels: Kernels, recipe: Recipe, routed: Routed, experts: Experts, saved: Saved, dy: jax.Array
) -> tuple[jax.Array, jax.Array | None, Experts]:
    """The gradients of `x`, `weights` and `experts`."""
    (x, ids, weights), plan = routed, recipe.training_plan
    assert plan is not None
    x, dtype = recipe.narrowed(x), x.dtype
    table, token_of_row, row_of_pair = saved.routing
    scales = per_row(weights, saved.routing)

    operands = Operands(
        dy,
        (Transposed(experts.w_down),),
        table,
        row_scales=None if recipe.weight_input else scales,
        gather=token_of_row,
        saved=saved.preactivations,
    )
    activation = recipe.activation.with_slopes or recipe.activation.function
    inner = kernels.activation_gradient(
        operands, activation=activation, tactic=plan.activation_gradient
    )

    matrices = [Transposed(w) for w, _ in up_projections(experts)]
    (first, matrix), *plus = zip(inner.of_arguments, matrices, strict=True)
    operands = Operands(first, (matrix,), table, plus=tuple(plus))
    dx_rows, _ = kernels.tiled_matmul(
        operands, name="moe_input_gradient", tactic=plan.input_gradient, dtype=dtype
    )
    dx = kernels.combine(dx_rows, row_of_pair, weights if recipe.weight_input else None, dtype)

    gradients = _matrix_gradients(
        kernels, plan, x, dy, experts, saved.routing, inner, scales if recipe.weight_input else None
    )
    d_weights = take(inner.of_scales.sum(1), row_of_pair)
    if recipe.weight_input:
        d_weights = (take(dx_rows, row_of_pair).astype(jnp.float32) * x[:, None]).sum(2)
    if experts.b_down is not None:
        d_bias = _down_bias_gradient(
            dy, saved.routing, None if recipe.weight_input else weights, experts
        )
        gradients["b_down"] = d_bias.astype(experts.b_down.dtype)
        if not recipe.weight_input:
            with_each = jnp.dot(
                experts.b_down, dy.T, precision="highest", preferred_element_type=jnp.float32
            )
            d_weights += from_each_row(with_each.T, ids)
    d_weights = jnp.where(row_of_pair >= 0, d_weights, 0)
    for name, array in vars(experts).items():
        if array is not None and name not in gradients:
            raise NotImplementedError(f"The fused backward pass has no gradient for {name}.")
    return dx, None if weights is None else d_weights, dataclasses.replace(experts, **gradients)


def _matrix_gradients(
    kernels: Kernels,
    plan: Plan,
    x: jax.Array,
    dy: jax.Array,
    experts: Experts,
    routing: Sorted,
    inner: ActivationGradient,
    input_scales: jax.Array | None,
) -> dict[str, jax.Array]:
    """By name: those of all the matrices, and of the up projection's biases."""
    (table, token_of_row, _), count = routing, experts.num_experts
    options = {"tactic": plan.weight_gradient, "experts": count}
    gradients = {
        "w_down": kernels.weight_gradient(
            dy, token_of_row, inner.scaled_activation, table, transpose=True, **options
        )
    }
    names = ("up",) if experts.w_gate is None else ("gate", "up")
    for name, rows in zip(names, inner.of_arguments, strict=True):
        if (bias := getattr(experts, f"b_{name}")) is not None:
            gradients[f"b_{name}"] = _sum_by_expert(rows, table, count).astype(bias.dtype)
        if input_scales is not None:
            rows = (rows * input_scales[:, None]).astype(rows.dtype)
        gradients[f"w_{name}"] = kernels.weight_gradient(x, token_of_row, rows, table, **options)
    return gradients


def _sum_by_expert(rows: jax.Array, table: TileTable, experts: int) -> jax.Array:
    """Padding rows of live tiles must be zero."""
    per_tile = rows.reshape(len(table.expert), -1, rows.shape[1]).sum(1, dtype=jnp.float32)
    return jnp.where(tiles_of_experts(table, experts)[..., None], per_tile, 0).sum(1)


def _down_bias_gradient(
    dy: jax.Array, routing: Sorted, weights: jax.Array | None, experts: Experts
) -> jax.Array:
    """From each expert's own rows. A matmul with zeros would spread one token's NaN to them all."""
    table, token_of_row, row_of_pair = routing
    is_live = place(jnp.ones_like(row_of_pair, bool), row_of_pair, len(token_of_row))
    rows = take(dy, jnp.where(is_live, token_of_row, -1)).astype(jnp.float32)
    if (scales := per_row(weights, routing)) is not None:
        rows *= scales[:, None]
    return _sum_by_expert(rows, table, experts.num_experts)
