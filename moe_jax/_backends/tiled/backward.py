"""The backward pass. docs/kernels.md has the formulas."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Recipe, Routed
from moe_jax._backends.tiled.adapters import Thin, adapters_of
from moe_jax._backends.tiled.backward_matmuls import Fp8Matmuls, Matmuls
from moe_jax._backends.tiled.forward import Saved
from moe_jax._backends.tiled.matmul import fp8_rule, per_row
from moe_jax._base.indexing import from_each_row, take
from moe_jax._experts.weights import Experts, adapter_names
from pallas_kernels.contract import Form, Kernels, LowRank, TileTable, live_rows, tiles_of_experts


def backward(
    kernels: Kernels,
    recipe: Recipe,
    routed: Routed,
    experts: Experts,
    saved: Saved,
    dy: jax.Array,
    dtypes: Mapping[str, jnp.dtype],
) -> tuple[jax.Array, jax.Array | None, dict[str, jax.Array]]:
    """The gradients of `x`, of `weights`, and of the experts' arrays that `dtypes` names.

    In fp8 training, `experts` holds the transposes of its matrices.
    """
    (x, ids, weights), plan, routing = routed, recipe.training_plan, saved.routing
    assert plan is not None
    x, dtype, is_on_input = recipe.narrowed(x), x.dtype, recipe.weight_input
    scales, (of_ups, of_down) = per_row(weights, routing), adapters_of(experts)
    thin = Thin(kernels, routing, Form(plan.form.tile_rows))
    kind = Fp8Matmuls if fp8_rule(recipe.compute_format) else Matmuls

    down_term = thin.backward([dy], of_down, gathers=True)
    matmuls = kind(kernels, recipe, experts, routing, scales, saved.preactivations, dy, down_term)
    inner = matmuls.inner
    up_term = thin.backward(inner.of_arguments, of_ups, gathers=False)
    dx_rows = matmuls.input_gradient(up_term, dtype)
    dx = kernels.combine(dx_rows, routing.row_of_pair, weights if is_on_input else None, dtype)
    gradients = matmuls.matrix_gradients(x, dtypes)
    gradients |= _adapter_gradients(thin, matmuls, x, saved, up_term)
    for name, rows in zip(matmuls.ups, inner.column_sums or inner.of_arguments, strict=False):
        if (bias := name.replace("w_", "b_")) in dtypes:
            gradients[bias] = _sum_by_expert(rows, routing.table, experts.num_experts)
    d_weights = take(inner.of_scales.sum(1), routing.row_of_pair)
    if is_on_input:
        d_weights = (take(dx_rows, routing.row_of_pair).astype(jnp.float32) * x[:, None]).sum(2)
    if experts.b_down is not None:
        is_chosen = ids == jnp.arange(experts.num_experts)[:, None, None]
        factors = jnp.float32(1) if is_on_input or weights is None else weights
        gradients["b_down"] = _weighted_sums(jnp.where(is_chosen, factors, 0).sum(2), dy)
        if not is_on_input:
            with_each = jnp.dot(
                experts.b_down, dy.T, precision="highest", preferred_element_type=jnp.float32
            )
            d_weights += from_each_row(with_each.T, ids)
    d_weights = jnp.where(routing.row_of_pair >= 0, d_weights, 0)
    for name in dtypes.keys() - gradients.keys():
        raise NotImplementedError(f"The fused backward pass has no gradient for {name}.")
    gradients = {name: gradients[name].astype(dtypes[name]) for name in dtypes}
    return dx, None if weights is None else d_weights, gradients


def _adapter_gradients(
    thin: Thin, matmuls: Matmuls, x: jax.Array, saved: Saved, up_term: LowRank | None
) -> dict[str, jax.Array]:
    """A routing weight goes into the narrow rows, unless the wide ones have it already."""
    (of_ups, of_down), inner = adapters_of(matmuls.experts), matmuls.inner
    is_live = live_rows(saved.routing.table, thin.form.tile_rows)[:, None]

    def scaled(rows: Any, is_weighted: bool = True) -> jax.Array:
        if is_weighted and matmuls.scales is not None:
            rows = rows * matmuls.scales[:, None]
        return jnp.where(is_live, rows, 0).astype(x.dtype)

    (narrow_x, narrow_hidden), is_on_input = saved.narrow_rows, matmuls.recipe.weight_input
    pairs: list[Any] = [None] * len(of_ups)
    if up_term:
        narrow: Any = narrow_x, up_term.rows
        rows, gradient = map(scaled, narrow) if is_on_input else narrow
        pairs = thin.gradients(of_ups, x, inner.of_arguments, rows, gradient, is_down=False)
    if matmuls.down_term:
        rows, gradient = scaled(narrow_hidden, not is_on_input), matmuls.down_term.rows
        wide = inner.scaled_activation, [matmuls.dy]
        pairs += thin.gradients(of_down, *wide, rows, gradient, is_down=True)
    return {
        name: gradient
        for matrix, pair in zip((*matmuls.ups, "w_down"), pairs, strict=False)
        for name, gradient in zip(adapter_names(matrix), pair or (), strict=False)
    }


def _sum_by_expert(rows: jax.Array, table: TileTable, experts: int) -> jax.Array:
    """Padding rows of live tiles must be zero."""
    per_tile = rows.reshape(len(table.expert), -1, rows.shape[1]).sum(1, dtype=jnp.float32)
    return _weighted_sums(tiles_of_experts(table, experts).astype(jnp.float32), per_tile)


def _weighted_sums(weights: jax.Array, rows: jax.Array) -> jax.Array:
    """`weights @ rows` in float32, in which a weight of zero keeps out even a NaN."""
    is_finite = jnp.isfinite(rows)
    rows, parts = jnp.where(is_finite, rows, 0), [weights]
    if rows.dtype == jnp.bfloat16:  # Two 16-bit matmuls take less time than one in float32.
        high = lax.reduce_precision(weights, 8, 7)
        parts = [part.astype(rows.dtype) for part in (high, weights - high)]
    sums = jnp.dot(jnp.stack(parts), rows, precision="highest", preferred_element_type=jnp.float32)
    is_spoilt = ((weights != 0) & ~is_finite.all(1)).any(1, keepdims=True)
    return jnp.where(is_spoilt, jnp.nan, sums.sum(0))
