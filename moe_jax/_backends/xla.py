"""Plain JAX over sorted tiles, for any device. Its cost grows with tokens × top_k."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Backend, Recipe, Routed
from moe_jax._backends.plans import Lookup
from moe_jax._backends.products import Kind, Product
from moe_jax._backends.xla_format import Rounded
from moe_jax._backends.xla_loop import Compute, map_tiles
from moe_jax._backends.xla_mlp import activated, hidden_dtype, linear, narrowed
from moe_jax._base.gradients import with_gradient_of
from moe_jax._base.indexing import place, take
from moe_jax._base.invariance import pinned, sum_in_order
from moe_jax._experts.weights import ADAPTER_AXES, Experts, matrices_in
from moe_jax._quant.array import Matrix, common_dtype, is_quantized, operands
from moe_jax._routing.rule import RoutingRule, log_scores, ranks_by_logit, weights_of
from pallas_kernels.contract import FP8_BLOCK, busy_expert_rows, members_of_tiles, table_from_sizes

_MAX_TILE_ROWS = 512
_INVARIANT_TILE_ROWS = 128
# Operands that every device multiplies as they are, and the dtype of their sums.
_NARROW_DOTS = ("bfloat16", "float32"), ("float16", "float32"), ("int8", "int32")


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


def _tile_rows(rows: int, experts: int, live_share: float = 1.0) -> int:
    busy_rows = min(rows, busy_expert_rows(math.ceil(rows * live_share), experts))
    return math.ceil(busy_rows / math.ceil(busy_rows / _MAX_TILE_ROWS))


def _cut_into_tiles(
    starts: jax.Array, rows: int, tile_rows: int, most: int | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Cuts sorted rows into tiles; expert e has rows `starts[e]` to `starts[e + 1]`.

    Returns each tile's expert, each tile's rows, and each row's place among all the tiles' rows.
    In all three, -1 stands for none.
    """
    table = table_from_sizes(jnp.diff(starts), most or rows, tile_rows)
    every_place = jnp.arange(len(table.expert) * tile_rows, dtype=jnp.int32).reshape(-1, tile_rows)
    members = members_of_tiles(table, starts, tile_rows)
    return (
        jnp.where(members[:, 0] >= 0, table.expert, -1),
        members,
        place(every_place, members, rows, fill=-1),
    )


class Tile(NamedTuple):
    """Some of one expert's pairs. Padding rows are zero throughout."""

    x: jax.Array
    weights: jax.Array  # [rows, 1]
    is_live: jax.Array  # The same, with ones for weights.


def _for_each_pair(
    compute: Compute, routed: Routed, experts: Experts, tile_rows: int, most: int | None
) -> tuple[jax.Array, jax.Array]:
    """Runs `compute(tile, expert)` on tiles of sorted pairs.

    Returns the float32 results [tokens, k, H], and whether each pair has an expert.
    """
    (x, ids, weights), count = routed, len(jax.tree.leaves(experts)[0])
    keys = jnp.where((ids >= 0) & (ids < count), ids, count).ravel()
    _, pair_of_row = lax.sort_key_val(keys, jnp.arange(ids.size, dtype=jnp.int32))
    starts = jnp.bincount(keys + 1, length=count + 2)[:-1].cumsum(dtype=jnp.int32)
    tile_experts, members, place_of_row = _cut_into_tiles(starts, ids.size, tile_rows, most)
    pairs = take(pair_of_row, members, fill=-1)
    places = jnp.zeros_like(place_of_row).at[pair_of_row].set(place_of_row).reshape(ids.shape)

    # Each pair reads a copy of its own, so that the gradient is a plain sum, with nothing atomic.
    rows = take(x.repeat(ids.shape[1], axis=0), pairs)
    is_live = (pairs >= 0)[..., None].astype(jnp.float32)
    scales = is_live if weights is None else take(weights.ravel(), pairs)[..., None]
    results = map_tiles(compute, tile_experts, Tile(rows, scales, is_live), experts)
    return take(results.reshape(members.size, -1), places).astype(jnp.float32), places >= 0


def _apply_prepared(routed: Routed, experts: Experts, recipe: Recipe) -> jax.Array:
    pin = pinned if recipe.batch_invariant else lambda tree: tree

    def compute(tile: Tile, expert: Experts) -> jax.Array:
        x, scale = pin((tile.x, tile.weights if recipe.weight_input else None))
        hidden = narrowed(activated(x, expert, recipe, scale), hidden_dtype(x, expert, recipe))
        y = linear(hidden, expert, "down", recipe)
        return pin(narrowed(y, common_dtype(x, expert.w_down)))

    routed, experts = pin((routed, experts))
    tile_rows = _tile_rows(routed.ids.size, experts.num_experts, recipe.live_share)
    tile_rows = _INVARIANT_TILE_ROWS if recipe.batch_invariant else tile_rows
    picks, has_expert = _for_each_pair(compute, routed, experts, tile_rows, recipe.most_pairs)
    if routed.weights is not None and not recipe.weight_input:
        picks *= jnp.where(has_expert, routed.weights, 0)[..., None]
    y = sum_in_order(picks, 1) if recipe.batch_invariant else picks.sum(1)
    return pin(y.astype(routed.x.dtype))


def _stand_in(routed: Routed, masters: Experts, rounded: Experts, recipe: Recipe) -> jax.Array:
    """Has the gradients in docs/training.md, which need the routing weights inside the tiles."""

    def compute(tile: Tile, expert: Experts) -> jax.Array:
        before, after = tile.is_live, tile.weights
        if recipe.weight_input:
            before, after = after, before
        hidden = activated(tile.x, expert, recipe, before)
        y = linear(hidden, dataclasses.replace(expert, b_down=None), "down", recipe, after)
        return y if expert.b_down is None else y + after * expert.b_down

    both: Any = {
        name: Rounded(getattr(masters, name) if recipe.compute_format else None, w)
        for name, w in matrices_in(rounded).items()
        if is_quantized(w)
    }
    experts = dataclasses.replace(rounded, **both)
    # An expert's tiles begin at its first row, so these hold whole blocks of the weight gradient.
    tile_rows = _tile_rows(routed.ids.size, masters.num_experts, recipe.live_share)
    tile_rows += -tile_rows % FP8_BLOCK
    picks = _for_each_pair(compute, routed, experts, tile_rows, recipe.most_pairs)[0]
    return picks.sum(1).astype(routed.x.dtype)


@functools.partial(jax.jit, static_argnums=2)
def apply_experts(routed: Routed, experts: Experts, recipe: Recipe) -> jax.Array:
    prepared = recipe.prepared(experts)
    if not recipe.rounds(experts):
        return _apply_prepared(routed, prepared, recipe)
    y = _apply_prepared(*lax.stop_gradient((routed, prepared)), recipe)
    return with_gradient_of(y, _stand_in(routed, experts, prepared, recipe))


@functools.partial(jax.jit, static_argnums=0)
def grouped_matmul(product: Product, lhs: jax.Array, rhs: Any, starts: jax.Array) -> jax.Array:
    kind, sums = product.kind, product.sum_dtype(lhs, rhs)
    tile_rows = _tile_rows(len(lhs), len(starts) - 1, product.live_share)
    groups, members, places = _cut_into_tiles(starts, len(lhs), tile_rows)

    def dot(left: jax.Array, right: jax.Array) -> jax.Array:
        is_native = left.dtype == right.dtype and (left.dtype.name, sums.name) in _NARROW_DOTS
        left, right = (a if is_native else a.astype(sums) for a in (left, right))
        axes = (kind.lhs.index(kind.summed),), (kind.rhs[-2:].index(kind.summed),)
        return lax.dot_general(left, right, (axes, ((), ())), preferred_element_type=sums)

    def add_tile(totals: jax.Array, tile: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        group, rows = tile
        left, right = take(lhs, rows), take(rhs, rows)
        term = lax.cond(group >= 0, dot, lambda *_: jnp.zeros_like(totals[0]), left, right)
        return totals.at[group].add(term), None

    def by_matrix(rows: jax.Array, matrix: Matrix) -> jax.Array:
        return dot(*operands(rows, matrix, not product.is_derivative)).astype(product.dtype)

    if kind is Kind.OUTER:
        zeros = jnp.zeros_like(lhs, sums, shape=product.shape(lhs, rhs, starts))
        return lax.scan(add_tile, zeros, (groups, members))[0].astype(product.dtype)
    results = map_tiles(by_matrix, groups, take(lhs, members), rhs)
    return take(results.reshape(members.size, -1), places)


class Xla(Backend):
    name = "xla"
    arrays = *Backend.arrays, *ADAPTER_AXES
    route = staticmethod(route)
    apply_experts = staticmethod(apply_experts)

    def grouped_matmul(
        self, product: Product, lhs: jax.Array, rhs: Matrix, starts: jax.Array, tuned: Lookup
    ) -> jax.Array:
        return grouped_matmul(product, lhs, rhs, starts)
