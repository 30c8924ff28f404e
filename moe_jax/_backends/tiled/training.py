"""The forward and backward passes of a training step, with weights that are not quantised.

docs/kernels.md has the formulas.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from moe_jax._activations import Activation
from moe_jax._backends.tiled.kernels import Kernels
from moe_jax._backends.tiled.matmul import choices_for, per_row
from moe_jax._experts import Experts, up_projections
from moe_jax._tuning.plan import Plan
from moe_jax._tuning.tactics import Tactic, choose_tactic
from pallas_kernels import (
    Operands,
    Sorted,
    TileTable,
    Transposed,
    members_of_tiles,
    table_from_sizes,
    tiles_of_experts,
)


class Saved(NamedTuple):
    """What the backward pass needs beside the arguments."""

    routing: Sorted
    preactivations: tuple[jax.Array, ...]


def forward(
    kernels: Kernels,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    experts: Experts,
    activation: Activation,
    weight_input: bool,
    plan: Plan,
) -> tuple[jax.Array, Saved]:
    matrices, biases = zip(*up_projections(experts), strict=True)
    routing = kernels.sort_by_expert(
        ids, experts=experts.num_experts, tile_rows=plan.form.tile_rows
    )
    # Saved rows mean nothing without their order, and a repeated router could flip a near tie.
    for name in "moe_routing", "moe_preactivations":
        routing = jax.tree.map(functools.partial(checkpoint_name, name=name), routing)
    scales = per_row(weights, routing) if weight_input else None
    operands = Operands(x, matrices, routing.table, biases, scales, routing.token_of_row)
    hidden, arguments = kernels.matmul_and_save(
        operands, activation=activation.function, to_save=activation.to_save, tactic=plan.up
    )
    operands = Operands(hidden, (experts.w_down,), routing.table, (experts.b_down,))
    rows = kernels.tiled_matmul(operands, name="moe_down", tactic=plan.down)
    y = kernels.combine(rows.values, routing.row_of_pair, None if weight_input else weights)
    return y, Saved(routing, tuple(checkpoint_name(a, "moe_preactivations") for a in arguments))


def backward(
    kernels: Kernels,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    experts: Experts,
    activation: Activation,
    weight_input: bool,
    plan: Plan,
    saved: Saved,
    dy: jax.Array,
) -> tuple[jax.Array, jax.Array | None, Experts]:
    """The gradients of `x`, `weights` and `experts`."""
    (table, token_of_row, row_of_pair), count = saved.routing, experts.num_experts
    scales = per_row(weights, saved.routing)
    input_weights, output_weights = (weights, None) if weight_input else (None, weights)

    operands = Operands(
        dy,
        (Transposed(experts.w_down),),
        table,
        row_scales=None if weight_input else scales,
        gather=token_of_row,
        saved=saved.preactivations,
    )
    inner = kernels.activation_gradient(
        operands, activation=activation.function, tactic=plan.activation_gradient
    )

    matrices = [Transposed(w) for w, _ in up_projections(experts)]
    (first, matrix), *plus = zip(inner.of_arguments, matrices, strict=True)
    operands = Operands(first, (matrix,), table, plus=tuple(plus))
    dx_rows, _ = kernels.tiled_matmul(
        operands, name="moe_input_gradient", tactic=plan.input_gradient
    )
    dx = kernels.combine(dx_rows, row_of_pair, input_weights)

    options = {"tactic": plan.weight_gradient, "experts": count}
    gradients = {
        "w_down": kernels.weight_gradient(
            dy, token_of_row, inner.scaled_activation, table, transpose=True, **options
        )
    }
    names = ("gate", "up") if activation.is_gated else ("up",)
    for name, rows in zip(names, inner.of_arguments, strict=True):
        if (bias := getattr(experts, f"b_{name}")) is not None:
            gradients[f"b_{name}"] = _sum_by_expert(rows, table, count).astype(bias.dtype)
        if weight_input and scales is not None:
            rows = (rows * scales[:, None]).astype(rows.dtype)
        gradients[f"w_{name}"] = kernels.weight_gradient(x, token_of_row, rows, table, **options)

    d_weights = _take(inner.of_scales.sum(1), row_of_pair)
    if weight_input:
        picks = _take(dx_rows, row_of_pair).astype(jnp.float32)
        d_weights = (picks * x[:, None]).sum(2)
    if experts.b_down is not None:
        _, pull_back = jax.vjp(lambda *a: _down_biases(ids, *a), output_weights, experts.b_down)
        is_routed = (row_of_pair >= 0).any(1, keepdims=True)  # Padding's dy may hold NaN.
        through_bias, gradients["b_down"] = pull_back(jnp.where(is_routed, dy, jnp.float32(0)))
        d_weights += 0 if through_bias is None else through_bias
    d_weights = jnp.where(row_of_pair >= 0, d_weights, 0)
    return dx, None if weights is None else d_weights, dataclasses.replace(experts, **gradients)


def grouped_matmul_backward(
    kernels: Kernels, lhs: jax.Array, rhs: jax.Array, starts: jax.Array, d_out: jax.Array
) -> tuple[jax.Array, jax.Array]:
    (groups, depth, _), transposed = rhs.shape, jax.eval_shape(jnp.matrix_transpose, rhs)
    tactic = choose_tactic(choices_for(kernels, d_out, transposed, is_training=True), len(lhs))
    table = table_from_sizes(jnp.diff(starts), len(lhs), tactic.tile_rows)
    d_lhs = transposed_matmul(kernels, d_out, rhs, starts, table, tactic)

    # The kernel gathers only one side, so the other must be padded.
    members = members_of_tiles(table, starts, tactic.tile_rows).ravel()
    tactic = choose_tactic(choices_for(kernels, lhs, rhs, is_training=True), groups * depth)
    options = {"tactic": tactic, "experts": groups}
    return d_lhs, kernels.weight_gradient(lhs, members, _take(d_out, members), table, **options)


def transposed_matmul(
    kernels: Kernels,
    lhs: jax.Array,
    rhs: jax.Array,
    starts: jax.Array,
    table: TileTable,
    tactic: Tactic,
) -> jax.Array:
    """`grouped_matmul` for an `rhs` of [G, N, K]."""
    operands = Operands(lhs, (Transposed(rhs),), table, group_starts=starts)
    return kernels.tiled_matmul(operands, name="moe_input_gradient", tactic=tactic).values


def _take(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return rows.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _sum_by_expert(rows: jax.Array, table: TileTable, experts: int) -> jax.Array:
    """Padding rows of live tiles must be zero."""
    per_tile = rows.reshape(len(table.expert), -1, rows.shape[1]).sum(1, dtype=jnp.float32)
    return jnp.where(tiles_of_experts(table, experts)[..., None], per_tile, 0).sum(1)


def _down_biases(ids: jax.Array, weights: jax.Array | None, b_down: jax.Array) -> jax.Array:
    """Their share of the layer's output, as a dense matmul."""
    is_chosen = ids[..., None] == jnp.arange(len(b_down))
    shares = jnp.where(is_chosen, jnp.float32(1) if weights is None else weights[..., None], 0).sum(
        1
    )
    # An expert with no tokens may hold anything, even NaN.
    used = jnp.where(is_chosen.any((0, 1))[:, None], b_down.astype(jnp.float32), 0)
    return jnp.dot(shares, used, precision="highest")
