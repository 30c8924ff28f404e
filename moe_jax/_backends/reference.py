"""The oracle: every expert on every token, in float32. It shares no sort, tiling or kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.base import Backend, Recipe, Routed
from moe_jax._backends.plans import Lookup
from moe_jax._backends.products import Kind, Product
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.gradients import with_gradient_of
from moe_jax._base.invariance import in_fixed_chunks
from moe_jax._experts.weights import ADAPTER_AXES, Experts, adapter_of
from moe_jax._quant.array import Matrix, dequantize_matrix, is_quantized, operands
from moe_jax._quant.rounding import RowRounding
from moe_jax._quant.training import gradient_rounding
from moe_jax._routing.rule import RoutingRule, log_scores, weights_of
from pallas_kernels.contract import vary_like

type Scale = jax.Array | float

_INVARIANT_ROWS = 128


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


def _dot(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.dot(x.astype(jnp.float32), w.astype(jnp.float32), precision="highest")


def _product(x: jax.Array, w: Matrix, scale: Scale = 1.0) -> jax.Array:
    x, w = operands(x, w)
    return _dot(x.astype(jnp.float32) * scale, w)


def _low_rank(x: jax.Array, expert: Experts, name: str, scale: Scale) -> Scale:
    if (adapter := adapter_of(expert, f"w_{name}")) is None:
        return 0.0
    return _dot(_product(x, adapter[0], scale), adapter[1])


def _bias(expert: Experts, name: str) -> Scale:
    bias = getattr(expert, f"b_{name}")
    return 0.0 if bias is None else bias.astype(jnp.float32)


def _linear(x: jax.Array, expert: Experts, name: str, scale: Scale = 1.0) -> jax.Array:
    y = _product(x, getattr(expert, f"w_{name}"), scale)
    return y + _low_rank(x, expert, name, scale) + _bias(expert, name)


def mlp(x: jax.Array, expert: Experts, recipe: Recipe, scale: Scale = 1.0) -> jax.Array:
    """One expert, whose arrays have no leading axis, on all of `x * scale`."""
    products = (_linear(x, expert, name, scale) for name in recipe.up_names)
    return _linear(recipe.activation.function(*products), expert, "down")


def _summed_over_experts(
    term: Callable[..., jax.Array], x: jax.Array, *stacks: Experts
) -> jax.Array:
    """The sum of `term(index, *one expert of each stack)`, which is shaped like `x`."""

    @jax.checkpoint  # Or the gradient would hold every token's activations for every expert.
    def add_expert(y: jax.Array, item: Any) -> tuple[jax.Array, None]:
        return y + term(*item), None

    items = jnp.arange(stacks[0].num_experts), *stacks
    return lax.scan(add_expert, jnp.zeros_like(x, jnp.float32), items)[0].astype(x.dtype)


def _apply_prepared(routed: Routed, experts: Experts, recipe: Recipe) -> jax.Array:
    x, ids, weights = routed

    def term(index: jax.Array, expert: Experts) -> jax.Array:
        chosen = ids == index
        weight = jnp.where(chosen, 1.0 if weights is None else weights, jnp.float32(0))

        # `where`, not a product with zero, keeps a NaN from reaching tokens that chose otherwise.
        def on_tokens(uses: jax.Array, scale: Scale = 1.0) -> jax.Array:
            return jnp.where(uses, mlp(jnp.where(uses, x, 0), expert, recipe, scale), 0)

        if not recipe.weight_input:
            return on_tokens(chosen.any(1, keepdims=True)) * weight.sum(1, keepdims=True)
        slots = (on_tokens(chosen[:, j, None], weight[:, j, None]) for j in range(ids.shape[1]))
        return functools.reduce(jnp.add, slots)

    return _summed_over_experts(term, x, experts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_rounded_gradient(rounding: RowRounding, y: jax.Array, order: jax.Array | None) -> Any:
    return y


_with_rounded_gradient.defvjp(
    lambda _, y, order: (y, order),
    with_standard_promotion(lambda rounding, order, dy: (_round(rounding, dy, order), None)),
)


def _round(rounding: RowRounding, values: jax.Array, order: jax.Array | None) -> jax.Array:
    """Along the rows; or, with the rows in some `order`, along the columns."""
    return rounding(values) if order is None else rounding(values[order].T).T[jnp.argsort(order)]


def _stand_in(routed: Routed, masters: Experts, rounded: Experts, recipe: Recipe) -> jax.Array:
    """A function of all the pairs, whose autodiff gives the gradients in docs/training.md."""
    (x, ids, weights), frozen = routed, lax.stop_gradient
    rounding = gradient_rounding(recipe.compute_format) if recipe.compute_format else None

    def term(index: jax.Array, master: Experts, expert: Experts) -> jax.Array:
        chosen = (ids == index).reshape(-1, 1)
        order = jnp.argsort(~chosen[:, 0], stable=True)  # This expert's pairs come first.

        def linear(x: jax.Array, name: str, scale: jax.Array) -> jax.Array:
            w = getattr(expert, f"w_{name}")
            values = dequantize_matrix(frozen(w)) if is_quantized(w) else w
            inner, outer = (frozen(scale), 1.0) if name == "down" else (1.0, frozen(scale))
            left = frozen(inner * x)
            left = left if rounding is None else _round(rounding, left, order)
            for_x = _dot(scale * x, values)
            for_master = _dot(
                left, getattr(master, f"w_{name}") if recipe.compute_format else frozen(values)
            )
            if rounding is not None:
                for_x = _with_rounded_gradient(rounding, for_x, None)
                for_master = _with_rounded_gradient(rounding, for_master, order)
            y = with_gradient_of(_product(x, w, scale), for_x + outer * for_master)
            return y + _low_rank(x, expert, name, scale)

        rows = jnp.where(chosen, x.astype(jnp.float32).repeat(ids.shape[1], 0), 0)
        ones = chosen.astype(jnp.float32)
        weight = ones if weights is None else jnp.where(chosen, weights.reshape(-1, 1), 0)
        before, after = (weight, ones) if recipe.weight_input else (ones, weight)
        products = (linear(rows, name, before) + _bias(expert, name) for name in recipe.up_names)
        hidden = recipe.activation.function(*products)
        y = linear(hidden, "down", after) + after * _bias(expert, "down")
        return jnp.where(chosen, y, 0).reshape(*ids.shape, -1).sum(1)

    return _summed_over_experts(term, x, masters, rounded)


@functools.partial(jax.jit, static_argnums=2)
def apply_experts(routed: Routed, experts: Experts, recipe: Recipe) -> jax.Array:
    # The loops' sums start from x's type, so it must vary over the mesh as all the rest does.
    routed, prepared = vary_like(routed, (routed, experts)), recipe.prepared(experts)
    run = functools.partial(_apply_prepared, recipe=recipe)
    y = run(routed, prepared)
    if recipe.batch_invariant:
        y = with_gradient_of(in_fixed_chunks(run, routed, prepared, _INVARIANT_ROWS), y)
    if not recipe.rounds(experts):
        return y
    return with_gradient_of(lax.stop_gradient(y), _stand_in(routed, experts, prepared, recipe))


@functools.partial(jax.jit, static_argnums=0)
def grouped_matmul(product: Product, lhs: jax.Array, rhs: Any, starts: jax.Array) -> jax.Array:
    row, kind, sums = jnp.arange(len(lhs))[:, None], product.kind, product.sum_dtype(lhs, rhs)

    def members(span: Any, rows: jax.Array, others: Any = 0) -> jax.Array:
        return jnp.where((span[0] <= row) & (row < span[1]), rows.astype(sums), others)

    def dot(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.dot(left.astype(sums), right.astype(sums), precision="highest")

    def fill_group(y: jax.Array, group: tuple[Any, ...]) -> tuple[jax.Array, None]:
        *span, matrix = group
        rows, matrix = operands(lhs, matrix, rounds=not product.is_derivative)
        return members(span, dot(rows, matrix.T if kind is Kind.TRANSPOSED else matrix), y), None

    spans = starts[:-1], starts[1:]
    if kind is Kind.OUTER:
        result = lax.map(lambda span: dot(members(span, lhs).T, members(span, rhs)), spans)
    else:
        zeros = jnp.zeros_like(lhs, sums, shape=product.shape(lhs, rhs, starts))
        result = lax.scan(fill_group, zeros, (*spans, rhs))[0]
    return result.astype(product.dtype)


class Reference(Backend):
    name = "reference"
    arrays = *Backend.arrays, *ADAPTER_AXES
    route = staticmethod(route)
    apply_experts = staticmethod(apply_experts)

    def grouped_matmul(
        self, product: Product, lhs: jax.Array, rhs: Matrix, starts: jax.Array, tuned: Lookup
    ) -> jax.Array:
        return grouped_matmul(product, lhs, rhs, starts)
