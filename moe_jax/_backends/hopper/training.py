"""The forward and backward passes of a training step, with 16-bit weights.

docs/kernels.md has the formulas.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

import pallas_kernels as kernels
from moe_jax._activations import Activation
from moe_jax._backends.hopper.matmul import current_gpu, per_row
from moe_jax._experts import Experts, up_projections
from moe_jax._tuning.plan import Plan


class Saved(NamedTuple):
    """What the backward pass needs beside the arguments."""

    routing: kernels.Sorted
    preactivations: tuple[jax.Array, ...]


def choices_for(shape: tuple[int, ...]) -> kernels.Choices:
    return kernels.Choices(shape, 1, current_gpu(), is_training=True)


def _options(tactic: kernels.Tactic | None) -> dict[str, Any]:
    return {"tactic": tactic, "gpu": current_gpu()}


def forward(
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
        ids, experts=experts.num_experts, tile_rows=plan.form.tile_rows, gpu=current_gpu()
    )
    # Saved rows mean nothing without their order, and a repeated router could flip a near tie.
    for name in "moe_routing", "moe_preactivations":
        routing = jax.tree.map(functools.partial(checkpoint_name, name=name), routing)
    scales = per_row(weights, routing) if weight_input else None
    operands = kernels.Operands(x, matrices, routing.table, biases, scales, routing.token_of_row)
    hidden, arguments = kernels.matmul_and_save(
        operands, activation=activation.function, to_save=activation.to_save, **_options(plan.up)
    )
    operands = kernels.Operands(hidden, (experts.w_down,), routing.table, (experts.b_down,))
    rows = kernels.tiled_matmul(operands, name="moe_down", **_options(plan.down))
    y = kernels.combine(rows.values, routing.row_of_pair, None if weight_input else weights)
    return y, Saved(routing, tuple(checkpoint_name(a, "moe_preactivations") for a in arguments))


def backward(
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

    operands = kernels.Operands(
        dy,
        (kernels.Transposed(experts.w_down),),
        table,
        row_scales=None if weight_input else scales,
        gather=token_of_row,
        saved=saved.preactivations,
    )
    inner = kernels.activation_gradient(
        operands, activation=activation.function, **_options(plan.activation_gradient)
    )

    matrices = [kernels.Transposed(w) for w, _ in up_projections(experts)]
    (first, matrix), *plus = zip(inner.of_arguments, matrices, strict=True)
    operands = kernels.Operands(first, (matrix,), table, plus=tuple(plus))
    options = _options(plan.input_gradient)
    dx_rows = kernels.tiled_matmul(operands, name="moe_input_gradient", **options).values
    dx = kernels.combine(dx_rows, row_of_pair, input_weights)

    options = _options(plan.weight_gradient) | {"experts": count}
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
    lhs: jax.Array, rhs: jax.Array, starts: jax.Array, d_out: jax.Array
) -> tuple[jax.Array, jax.Array]:
    groups, depth, columns = rhs.shape
    tactic = kernels.choose_tactic(choices_for((groups, columns, depth)), len(lhs))
    table = kernels.table_from_sizes(jnp.diff(starts), len(lhs), tactic.tile_rows)
    d_lhs = transposed_matmul(d_out, rhs, starts, table, tactic)

    # TMA reads whole tiles, so one side must be padded.
    members = kernels.members_of_tiles(table, starts, tactic.tile_rows).ravel()
    tactic = kernels.choose_tactic(choices_for(rhs.shape), groups * depth)
    options = _options(tactic) | {"experts": groups}
    return d_lhs, kernels.weight_gradient(lhs, members, _take(d_out, members), table, **options)


def transposed_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    starts: jax.Array,
    table: kernels.TileTable,
    tactic: kernels.Tactic,
) -> jax.Array:
    """`grouped_matmul` for an `rhs` of [G, N, K]."""
    operands = kernels.Operands(lhs, (kernels.Transposed(rhs),), table, group_starts=starts)
    return kernels.tiled_matmul(operands, name="moe_input_gradient", **_options(tactic)).values


def _take(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return rows.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _sum_by_expert(rows: jax.Array, table: kernels.TileTable, experts: int) -> jax.Array:
    """Padding rows of live tiles must be zero."""
    per_tile = rows.reshape(len(table.expert), -1, rows.shape[1]).sum(1, dtype=jnp.float32)
    return jnp.where(kernels.tiles_of_experts(table, experts)[..., None], per_tile, 0).sum(1)


def _down_biases(ids: jax.Array, weights: jax.Array | None, b_down: jax.Array) -> jax.Array:
    """Their share of the layer's output, as a dense matmul."""
    is_chosen = ids[..., None] == jnp.arange(len(b_down))
    shares = jnp.where(is_chosen, jnp.float32(1) if weights is None else weights[..., None], 0).sum(
        1
    )
    # An expert with no tokens may hold anything, even NaN.
    used = jnp.where(is_chosen.any((0, 1))[:, None], b_down.astype(jnp.float32), 0)
    return jnp.dot(shares, used, precision="highest")
