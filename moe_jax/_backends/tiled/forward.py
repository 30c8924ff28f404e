"""The forward pass, with weights in any format. In training, it keeps some of its values."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from moe_jax._backends.base import Recipe, Routed, Shared
from moe_jax._backends.plans import Plan
from moe_jax._backends.tiled.adapters import Adapters, Thin, adapters_of
from moe_jax._backends.tiled.matmul import (
    fp8_rule,
    has_static_scale,
    operands_of,
    per_row,
    rounding_of,
    rows_for,
    weights_and_biases,
)
from moe_jax._base.indexing import take
from moe_jax._experts.weights import Experts, up_projections
from moe_jax._quant.array import Matrix
from moe_jax._quant.rounding import exponent, power_of_two
from pallas_kernels.contract import Form, Kernels, LowRank, OneToken, Rows, Sorted, live_rows


class Saved(NamedTuple):
    """What the backward pass needs beside the arguments."""

    routing: Sorted
    preactivations: tuple[jax.Array, ...]
    narrow_rows: tuple[jax.Array | None, ...]  # Of the adapters of the up and the down projection.


def apply_experts(
    kernels: Kernels,
    recipe: Recipe,
    routed: Routed,
    experts: Experts,
    saves: bool = False,
    shared: Shared | None = None,
) -> tuple[jax.Array, Saved]:
    """Without `saves`, the second result means nothing. Only then may there be a `shared`."""
    (x, ids, weights), plan = routed, recipe.training_plan if saves else recipe.plan
    assert plan is not None
    x = recipe.narrowed(x)
    routing = _sorted(kernels, recipe, plan, ids, experts, saves, has_shared=shared is not None)
    form = Form(plan.form.tile_rows) if saves else plan.form
    thin, (of_ups, of_down) = (
        Thin(kernels, routing, form, recipe.batch_invariant),
        adapters_of(experts),
    )
    handover = _Handover(thin, experts.w_down, of_down, x.dtype)

    up_terms = thin.forward(x, of_ups, gathers=True)
    scales = per_row(weights, routing) if recipe.weight_input else None
    shared_ups = shared and weights_and_biases(up_projections(shared.expert))
    fields = {"row_scales": scales, "adapters": up_terms, "shared": shared_ups}
    hidden, arguments = _up(
        kernels, recipe, plan, x, experts, routing, fields, saves, handover.options
    )
    hidden, scales, down_terms = handover(hidden)

    (table, _, row_of_pair), down = routing, [(experts.w_down, experts.b_down)]
    shared_down = shared and weights_and_biases([(shared.expert.w_down, shared.expert.b_down)])
    operands = operands_of(
        table, hidden, down, row_scales=scales, adapters=down_terms, shared=shared_down
    )
    dtype = jnp.float32 if handover.is_float16 else routed.x.dtype
    rows, _ = kernels.tiled_matmul(operands, tactic=plan.down, dtype=dtype, name="moe_down")
    combine = kernels.combine
    if shared is not None:
        combine = functools.partial(combine, has_shared=True, shared_weights=shared.weights)
    y = combine(rows, row_of_pair, None if recipe.weight_input else weights, routed.x.dtype)
    kept = arguments, (_narrow_rows(up_terms), _narrow_rows(down_terms, scales))
    return y, Saved(routing, *_named(kept, "moe_preactivations"))


@functools.partial(jax.jit, static_argnums=(0, 1))
def with_shared(
    kernels: Kernels, recipe: Recipe, routed: Routed, experts: Experts, shared: Shared
) -> jax.Array:
    shared = shared._replace(expert=recipe.prepared(shared.expert))
    return apply_experts(kernels, recipe, routed, recipe.prepared(experts), shared=shared)[0]


@dataclasses.dataclass(frozen=True)
class _Handover:
    """Brings the activation's result into the form that the down projection takes."""

    thin: Thin
    w_down: Matrix
    adapters: Adapters
    dtype: jnp.dtype  # Of the tokens.

    @property
    def is_float16(self) -> bool:
        """That can hold a token's result where it cannot hold the values on the way there."""
        return self.dtype == jnp.float16

    @property
    def options(self) -> dict[str, Any]:
        """For the up projection's kernel."""
        if self._rounds_later or self._rescales:
            return {"dtype": jnp.float32}
        return {"rounding": rule} if (rule := rounding_of(self.w_down)) else {}

    def __call__(self, hidden: Rows) -> tuple[Rows, jax.Array | None, tuple[LowRank | None, ...]]:
        """The rows, the scales that the down projection must give back to them, and its terms."""
        thin, is_adapted, plain, scales = self.thin, any(self.adapters), hidden.values, None
        if self._rescales:  # An adapter's narrow rows are sums of these, and need room above them.
            plain, scales = _into_float16(plain, top=7 if is_adapted else 14)
        terms = (
            thin.forward(plain.astype(self.dtype), self.adapters, gathers=False)
            if is_adapted
            else ()
        )
        if not self._rounds_later:
            return hidden._replace(values=plain), scales, terms
        table, _, row_of_pair = thin.routing
        only = row_of_pair if isinstance(thin.routing, Sorted) else None
        expert_of_row = table.expert.repeat(thin.form.tile_rows)
        hidden = rows_for(thin.kernels, self.w_down, hidden.values, expert_of_row, only)
        return hidden if scales is None else _divided(hidden, scales[:, None]), scales, terms

    @property
    def _rounds_later(self) -> bool:
        """An epilogue cannot find a whole row's scale, and an adapter needs unrounded values."""
        rule = rounding_of(self.w_down)
        return rule is not None and (
            rule not in self.thin.kernels.fused_roundings or any(self.adapters)
        )

    @property
    def _rescales(self) -> bool:
        return self.is_float16 and (rounding_of(self.w_down) is None or any(self.adapters))


def _sorted(
    kernels: Kernels,
    recipe: Recipe,
    plan: Plan,
    ids: jax.Array,
    experts: Experts,
    saves: bool,
    has_shared: bool,
) -> Any:
    """A `Sorted`, or its like for one token."""
    count, tile_rows = experts.num_experts, plan.form.tile_rows
    # XLA looks up routing weights and static scales for each sorted row, so those need a sort.
    matrices = experts.w_down, *(w for w, _ in up_projections(experts))
    needs_sort = saves or recipe.weight_input or any(map(has_static_scale, matrices))
    if len(ids) == 1 and kernels.takes_one_token and not needs_sort:
        return (OneToken(ids[0], count, tile_rows, has_shared),) * 3
    sort = functools.partial(kernels.sort_by_expert, ids, experts=count, tile_rows=tile_rows)
    routing = sort(has_shared=True) if has_shared else sort(most=recipe.most_pairs)
    # Saved rows mean nothing without their order, and a repeated router could flip a near tie.
    return _named(_named(routing, "moe_routing"), "moe_preactivations") if saves else routing


def _up(
    kernels: Kernels,
    recipe: Recipe,
    plan: Plan,
    x: jax.Array,
    experts: Experts,
    routing: Any,
    fields: dict[str, Any],
    saves: bool,
    options: dict[str, Any],
) -> tuple[Rows, tuple[jax.Array, ...]]:
    """The activation's result, and if `saves` its arguments.

    `fields` are of `Operands`, and `options` are for `tiled_matmul`.
    """
    (table, token_of_row, _), ups, activation = routing, up_projections(experts), recipe.activation
    multiply = functools.partial(kernels.tiled_matmul, tactic=plan.up, name="moe_up", **options)
    # float16 could not hold the gradients that are made in their place.
    saved_dtype = jnp.bfloat16 if fp8_rule(recipe.compute_format) and x.itemsize == 2 else x.dtype
    if not any(has_static_scale(w) for w, _ in ups):
        rows = rows_for(kernels, experts.w_up, x)
        operands = operands_of(table, rows, ups, gather=token_of_row, **fields)
        if not saves:
            return multiply(operands, activation=activation.function), ()
        return kernels.matmul_and_save(
            operands,
            tactic=plan.up,
            activation=activation.function,
            to_save=activation.to_save,
            saved_dtype=saved_dtype,
            **options,
        )

    products = []  # Each expert's matrix rounds x in its own way.
    for (w, bias), term in zip(ups, fields["adapters"], strict=True):
        rows = rows_for(kernels, w, take(x, token_of_row), table.expert.repeat(plan.form.tile_rows))
        operands = operands_of(table, rows, [(w, bias)], **fields | {"adapters": (term,)})
        products.append(multiply(operands).values)
    is_live = live_rows(table, plan.form.tile_rows)[:, None]
    arguments = activation.to_save(*products) if activation.to_save else products
    saved = tuple(jnp.where(is_live, each, 0).astype(saved_dtype) for each in arguments if saves)
    return Rows(activation.function(*products)), saved


def _into_float16(rows: jax.Array, top: int) -> tuple[jax.Array, jax.Array]:
    """Rows whose largest values have the exponent `top`, and the factors that restore them."""
    powers = jnp.maximum(exponent(jnp.abs(rows).max(1)) - top, -100)
    return (rows * power_of_two(-powers)[:, None]).astype(jnp.float16), power_of_two(powers)


def _divided(rows: Rows, powers: jax.Array) -> Rows:
    if rows.scales is None:
        return Rows((rows.values / powers).astype(rows.values.dtype))
    return Rows(rows.values, rows.scales / powers)


def _narrow_rows(terms: tuple[LowRank | None, ...], scales: jax.Array | None = None) -> Any:
    rows = next((term.rows for term in terms if term), None)
    return rows if rows is None or scales is None else (rows * scales[:, None]).astype(rows.dtype)


def _named(tree: Any, name: str) -> Any:
    return jax.tree.map(functools.partial(checkpoint_name, name=name), tree)
