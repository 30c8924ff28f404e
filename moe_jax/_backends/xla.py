"""Plain JAX over sorted tiles, for any device. Its cost grows with tokens × top_k."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Backend, Recipe, Routed
from moe_jax._backends.xla_loop import map_tiles
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.indexing import place, take
from moe_jax._experts.weights import Experts, up_projections
from moe_jax._quant.array import Matrix, common_dtype, is_quantized, operands, rounds_activations
from moe_jax._routing.rule import RoutingRule, log_scores, ranks_by_logit, weights_of
from pallas_kernels.contract import busy_expert_rows, members_of_tiles, table_from_sizes

_MAX_TILE_ROWS = 512


def _rankable(merit: jax.Array) -> jax.Array:
    """NaN ranks last but above -inf, which is kept for what is ruled out. Zeros lose their sign."""
    worst = jnp.finfo(jnp.float32).min
    return jnp.where(merit > worst, jnp.where(merit == 0, 0, merit), worst)


@functools.partial(jax.jit, static_argnums=(2, 3))
def route(
    logits: jax.Array, bias: jax.Array | None, top_k: int, rule: RoutingRule
) -> tuple[jax.Array, jax.Array]:
    is_grouped = rule.top_groups < rule.num_groups
    merit = logits if ranks_by_logit(rule, bias is not None) else jnp.exp(log_scores(logits, rule))
    merit = lax.stop_gradient(_rankable(merit if bias is None else merit + bias))
    if is_grouped:
        groups = merit.reshape(len(merit), rule.num_groups, -1)
        group_merit = lax.top_k(groups, min(rule.scores_per_group, groups.shape[2]))[0].sum(2)
        _, best_groups = lax.top_k(_rankable(group_merit), rule.top_groups)
        is_kept = (best_groups[:, None] == jnp.arange(rule.num_groups)[:, None]).any(2)
        merit = jnp.where(is_kept[..., None], groups, -jnp.inf).reshape(merit.shape)
    _, ids = lax.top_k(merit, top_k)
    return ids, weights_of(logits, ids, rule)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _dot_as(dtype: jnp.dtype, x: jax.Array, w: jax.Array) -> jax.Array:
    """For a float32 `x` that holds values of `dtype`. Its gradient is not rounded to that."""
    return _dot(x.astype(dtype), w)


def _dot(x: jax.Array, w: Any) -> jax.Array:
    return jnp.dot(x, w, preferred_element_type=jnp.float32)


@_dot_as.defjvp
@with_standard_promotion
def _dot_as_jvp(dtype: jnp.dtype, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, w), (dx, dw) = primals, tangents
    return _dot_as(dtype, x, w), _dot(dx, w) + _dot(x.astype(dtype), dw)


def _linear(
    x: jax.Array,
    w: Matrix,
    b: jax.Array | None = None,
    scale: jax.Array | None = None,
    narrow: jnp.dtype | None = None,
) -> jax.Array:
    y = _dot(*operands(x, w)) if narrow is None or is_quantized(w) else _dot_as(narrow, x, w)
    # Scaling the product rather than x spares x a rounding.
    y = y if scale is None else y * scale
    return y if b is None else y + b.astype(jnp.float32)


def _narrowed(values: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """For values on their way to a result, which float16 may hold where it cannot hold them."""
    return values if dtype == jnp.float16 else values.astype(dtype)


def mlp(x: jax.Array, expert: Experts, recipe: Recipe, scale: jax.Array | None = None) -> jax.Array:
    """One expert, whose arrays have no leading axis, on all of `x * scale`; in float32."""
    products = (_linear(x, w, b, scale, recipe.narrow) for w, b in up_projections(expert))
    hidden = recipe.activation.function(*products)
    if not rounds_activations(expert.w_down):
        hidden = _narrowed(hidden, common_dtype(recipe.narrowed(x), expert.w_down))
    return _linear(hidden, expert.w_down, expert.b_down)


def _cut_into_tiles(
    starts: jax.Array, rows: int, live_share: float = 1.0, most: int | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Cuts sorted rows into tiles; expert e has rows `starts[e]` to `starts[e + 1]`.

    Returns each tile's expert, each tile's rows, and each row's place among all the tiles' rows.
    In all three, -1 stands for none.
    """
    busy_rows = min(rows, busy_expert_rows(math.ceil(rows * live_share), len(starts) - 1))
    tile_rows = math.ceil(busy_rows / math.ceil(busy_rows / _MAX_TILE_ROWS))
    table = table_from_sizes(jnp.diff(starts), most or rows, tile_rows)
    every_place = jnp.arange(len(table.expert) * tile_rows, dtype=jnp.int32).reshape(-1, tile_rows)
    members = members_of_tiles(table, starts, tile_rows)
    return (
        jnp.where(members[:, 0] >= 0, table.expert, -1),
        members,
        place(every_place, members, rows, fill=-1),
    )


@functools.partial(jax.jit, static_argnums=2)
def apply_experts(routed: Routed, experts: Experts, recipe: Recipe) -> jax.Array:
    x, ids, weights = routed
    count, top_k = experts.num_experts, ids.shape[1]
    keys = jnp.where((ids >= 0) & (ids < count), ids, count).ravel()
    _, pair_of_row = lax.sort_key_val(keys, jnp.arange(ids.size, dtype=jnp.int32))
    starts = jnp.bincount(keys + 1, length=count + 2)[:-1].cumsum(dtype=jnp.int32)
    tile_experts, members, place_of_row = _cut_into_tiles(
        starts, ids.size, recipe.live_share, recipe.most_pairs
    )
    pairs = take(pair_of_row, members, fill=-1)
    places = jnp.zeros_like(place_of_row).at[pair_of_row].set(place_of_row).reshape(ids.shape)

    scales = None
    if recipe.weight_input and weights is not None:
        scales, weights = take(weights.ravel(), pairs)[..., None], None

    def compute(tile: tuple[jax.Array, jax.Array | None], expert: Experts) -> jax.Array:
        rows, scale = tile
        return _narrowed(mlp(rows, expert, recipe, scale), common_dtype(rows, expert.w_down))

    # Each pair reads a copy of its own, so that the gradient is a plain sum, with nothing atomic.
    rows = take(x.repeat(top_k, axis=0), pairs)
    results = map_tiles(compute, tile_experts, (rows, scales), experts)
    picks = take(results.reshape(members.size, -1), places).astype(jnp.float32)
    if weights is not None:
        picks *= jnp.where(places >= 0, weights, 0)[..., None]
    return picks.sum(1).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=3)
def grouped_matmul(
    lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: jax.typing.DTypeLike
) -> jax.Array:
    groups, members, places = _cut_into_tiles(starts, len(lhs))
    results = map_tiles(lambda x, w: _linear(x, w).astype(dtype), groups, take(lhs, members), rhs)
    return take(results.reshape(members.size, -1), places)


class Xla(Backend):
    name = "xla"
    route = staticmethod(route)
    apply_experts = staticmethod(apply_experts)
    grouped_matmul = staticmethod(grouped_matmul)
