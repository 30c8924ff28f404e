"""The Pallas kernels for H100 and H200, strung together."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

import pallas_kernels as kernels
from moe_jax._activations import Activation
from moe_jax._backends import xla
from moe_jax._backends.hopper_matmul import (
    Matmuls,
    has_static_scale,
    rounding_of,
    rows_for,
    tactic_for,
)
from moe_jax._backends.problem import Problem
from moe_jax._device import current_device
from moe_jax._experts import Experts, up_projections
from moe_jax._quant.array import Matrix
from moe_jax._rule import RoutingRule


def obstacle(problem: Problem) -> str | None:
    device = current_device()
    if device.hopper is None:
        return f"the kernels need an H100 or H200 (compute capability 9.0), not {device.name}"
    if problem.experts > kernels.MAX_EXPERTS:
        return f"the kernels take up to {kernels.MAX_EXPERTS} experts, not {problem.experts}"
    dtypes = problem.dtypes
    if dtypes and set(dtypes.values()) not in ({"bfloat16"}, {"float16"}):
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        return f"the kernels need all bfloat16 or all float16, but {found}"
    if len(set(problem.formats.values())) > 1:
        found = ", ".join(f"{name} has {kind or 'none'}" for name, kind in problem.formats.items())
        return f"the kernels need one weight format for all matrices, but {found}"
    for name, width in problem.widths.items():
        if width % kernels.CHUNK:
            return f"the kernels need {name} to be a multiple of {kernels.CHUNK}, not {width}"
    return None


def _gpu() -> kernels.Gpu:
    gpu = current_device().hopper
    assert gpu is not None, "`obstacle` has ruled this out."
    return gpu


def _forward_only(*static_argnums: int) -> Callable[[Callable[..., jax.Array]], Any]:
    """Jits a function, and gives differentiating it a clearer error than Pallas's."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            "The 'hopper' back end computes the forward pass only. "
            "To differentiate, pass backend='xla'."
        )

    def decorate(function: Callable[..., jax.Array]) -> Any:
        guarded = jax.custom_jvp(function, nondiff_argnums=static_argnums)
        guarded.defjvp(refuse)
        return jax.jit(guarded, static_argnums=static_argnums)

    return decorate


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def route(
    logits: jax.Array, bias: jax.Array | None, top_k: int, rule: RoutingRule
) -> tuple[jax.Array, jax.Array]:
    return kernels.top_k_gating(
        logits,
        bias,
        top_k=top_k,
        score=rule.score,
        normalize=rule.normalize,
        num_groups=rule.num_groups,
        top_groups=rule.top_groups,
        scale=float(rule.scale),
    )


@route.defjvp
def _route_jvp(top_k: int, rule: RoutingRule, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Once the ids are chosen, the weights are a plain function of the logits."""
    ids, weights = route(*primals, top_k, rule)
    _, change = jax.jvp(lambda logits: xla.weights_of(logits, ids, rule), primals[:1], tangents[:1])
    return (ids, weights), (jax.custom_derivatives.zero_from_primal(ids), change)


@_forward_only(4, 5)
def apply_experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    experts: Experts,
    activation: Activation,
    weight_input: bool,
) -> jax.Array:
    gpu, ups, w_down = _gpu(), up_projections(experts), experts.w_down
    tile_rows = tactic_for(ids.size, [w_down], gpu).tile_rows
    table, token_of_row, row_of_pair = kernels.sort_by_expert(
        ids, experts=experts.num_experts, tile_rows=tile_rows, gpu=gpu
    )
    row_scales = None
    if weight_input and weights is not None:
        places = jnp.zeros(token_of_row.shape, jnp.float32).at[row_of_pair]
        row_scales, weights = places.set(weights, mode="drop", wrap_negative_indices=False), None

    matmul, expert_of_row = Matmuls(ids.size, table, gpu), table.expert.repeat(tile_rows)
    up = functools.partial(matmul, row_scales=row_scales, name="moe_up")
    # A scale for a whole row must wait for all of the row's tiles; the epilogue finds the others.
    rule = rounding_of(w_down)
    result = {"dtype": jnp.float32} if rule == "row" else {"rounding": rule}
    if any(has_static_scale(w) for w, _ in ups):  # Each expert's matrix rounds x in its own way.
        gathered = x[token_of_row]
        products = (up(rows_for(w, gathered, expert_of_row), [(w, b)], **result) for w, b in ups)
        hidden = kernels.Rows(activation.function(*(product.values for product in products)))
    else:
        rows = rows_for(experts.w_up, x)
        hidden = up(rows, ups, gather=token_of_row, activation=activation.function, **result)
    if rule == "row":
        hidden = rows_for(w_down, hidden.values, expert_of_row, only=row_of_pair)
    outputs = matmul(hidden, [(w_down, experts.b_down)], dtype=x.dtype, name="moe_down")
    return kernels.combine(outputs.values, row_of_pair, weights)


@_forward_only(3)
def grouped_matmul(
    lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: jax.typing.DTypeLike
) -> jax.Array:
    gpu, sizes = _gpu(), jnp.diff(starts)
    table = kernels.table_from_sizes(sizes, len(lhs), tactic_for(len(lhs), [rhs], gpu).tile_rows)
    group_of_row = jnp.arange(len(sizes)).repeat(sizes, total_repeat_length=len(lhs))
    rows, matmul = rows_for(rhs, lhs, group_of_row), Matmuls(len(lhs), table, gpu)
    result = matmul(
        rows, [(rhs, None)], group_starts=starts, dtype=dtype, name="moe_grouped_matmul"
    )
    return result.values
