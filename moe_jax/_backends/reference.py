"""The oracle: every expert on every token, in float32. It shares no sort, tiling or kernel."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Backend, Recipe, Routed
from moe_jax._experts.weights import Experts, up_projections
from moe_jax._quant.array import Matrix, operands
from moe_jax._routing.rule import RoutingRule, log_scores, weights_of


@functools.partial(jax.jit, static_argnums=(2, 3))
def route(
    logits: jax.Array, bias: jax.Array | None, top_k: int, rule: RoutingRule
) -> tuple[jax.Array, jax.Array]:
    logs = log_scores(logits, rule)
    if bias is None and rule.top_groups == rule.num_groups:
        merit = logits
    elif bias is not None and rule.bias_logits:
        merit = logits + bias
    else:
        merit = jnp.exp(logs) + (0 if bias is None else bias)
    merit = jnp.nan_to_num(merit, nan=-jnp.inf)

    groups = merit.reshape(len(merit), rule.num_groups, -1)
    group_merit = jnp.sort(groups)[..., -rule.scores_per_group :].sum(-1)
    group_rank = jnp.argsort(jnp.argsort(-group_merit))
    allowed = jnp.where((group_rank < rule.top_groups)[..., None], groups, -jnp.inf)
    ids = jnp.argsort(-allowed.reshape(merit.shape))[:, :top_k].astype(jnp.int32)

    if rule.margin is not None:
        return ids, weights_of(logits, ids, rule)
    chosen = logs[jnp.arange(len(ids))[:, None], ids]
    return ids, rule.scale * (jax.nn.softmax(chosen) if rule.normalize else jnp.exp(chosen))


def _linear(
    x: jax.Array, w: Matrix, b: jax.Array | None = None, scale: jax.Array | float = 1.0
) -> jax.Array:
    x, w = (array.astype(jnp.float32) for array in operands(x, w))
    y = jnp.einsum("...i,io->...o", x * scale, w, precision="highest")
    return y if b is None else y + b.astype(jnp.float32)


def mlp(x: jax.Array, expert: Experts, recipe: Recipe, scale: jax.Array | float = 1.0) -> jax.Array:
    """One expert, whose arrays have no leading axis, on all of `x * scale`."""
    products = (_linear(x, w, b, scale) for w, b in up_projections(expert))
    return _linear(recipe.activation.function(*products), expert.w_down, expert.b_down)


@functools.partial(jax.jit, static_argnums=2)
def apply_experts(routed: Routed, experts: Experts, recipe: Recipe) -> jax.Array:
    x, ids, weights = routed
    slot_weights = jnp.ones(ids.shape, jnp.float32) if weights is None else weights

    @jax.checkpoint  # Or the gradient would hold every token's activations for every expert.
    def add_expert(y: jax.Array, item: tuple[jax.Array, Experts]) -> tuple[jax.Array, None]:
        index, expert = item
        chosen = ids == index
        weight = jnp.where(chosen, slot_weights, 0)

        # `where`, not a product with zero, keeps a NaN from reaching tokens that chose otherwise.
        def on_tokens(uses: jax.Array, scale: jax.Array | float = 1.0) -> jax.Array:
            return jnp.where(uses, mlp(jnp.where(uses, x, 0), expert, recipe, scale), 0)

        if recipe.weight_input:
            for j in range(ids.shape[1]):
                y += on_tokens(chosen[:, j, None], weight[:, j, None])
        else:
            y += on_tokens(chosen.any(1, keepdims=True)) * weight.sum(1, keepdims=True)
        return y, None

    zeros = jnp.zeros_like(x, jnp.float32)
    y, _ = lax.scan(add_expert, zeros, (jnp.arange(experts.num_experts), experts))
    return y.astype(x.dtype)


@functools.partial(jax.jit, static_argnums=3)
def grouped_matmul(
    lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: jax.typing.DTypeLike
) -> jax.Array:
    row = jnp.arange(len(lhs))[:, None]

    def fill_group(
        y: jax.Array, group: tuple[jax.Array, jax.Array, Matrix]
    ) -> tuple[jax.Array, None]:
        start, end, matrix = group
        is_member = (start <= row) & (row < end)
        # Other rows are zeroed first too, or their NaN would reach this matrix's gradient.
        return jnp.where(is_member, _linear(jnp.where(is_member, lhs, 0), matrix), y), None

    zeros = jnp.zeros_like(lhs, jnp.float32, shape=(len(lhs), rhs.shape[2]))
    return lax.scan(fill_group, zeros, (starts[:-1], starts[1:], rhs))[0].astype(dtype)


class Reference(Backend):
    name = "reference"
    route = staticmethod(route)
    apply_experts = staticmethod(apply_experts)
    grouped_matmul = staticmethod(grouped_matmul)
