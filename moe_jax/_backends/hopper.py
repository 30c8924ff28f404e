"""The Pallas kernels for H100 and H200, strung together."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

import pallas_kernels as kernels
from moe_jax._activations import Activation
from moe_jax._backends import xla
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
    gpu = _gpu()
    matrices, biases = zip(*up_projections(experts), strict=True)
    up = kernels.choose_tactic(ids.size, experts.w_up.shape, len(matrices), gpu)
    down = kernels.choose_tactic(ids.size, experts.w_down.shape, 1, gpu)
    table, token_of_row, row_of_pair = kernels.sort_by_expert(
        ids, experts=experts.num_experts, tile_rows=up.tile_rows, gpu=gpu
    )
    row_scales = None
    if weight_input and weights is not None:
        places = jnp.zeros(token_of_row.shape, jnp.float32).at[row_of_pair]
        row_scales, weights = places.set(weights, mode="drop", wrap_negative_indices=False), None

    operands = kernels.Operands(x, matrices, table, biases, row_scales, gather=token_of_row)
    hidden = kernels.tiled_matmul(
        operands, tactic=up, gpu=gpu, activation=activation.function, name="moe_up"
    )
    operands = kernels.Operands(hidden, (experts.w_down,), table, (experts.b_down,))
    rows = kernels.tiled_matmul(operands, tactic=down, gpu=gpu, name="moe_down")
    return kernels.combine(rows, row_of_pair, weights)


@_forward_only(3)
def grouped_matmul(
    lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: jax.typing.DTypeLike
) -> jax.Array:
    del dtype  # `obstacle` has made sure that it is the operands'.
    gpu = _gpu()
    tactic = kernels.choose_tactic(len(lhs), rhs.shape, 1, gpu)
    table = kernels.table_from_sizes(jnp.diff(starts), len(lhs), tactic.tile_rows)
    operands = kernels.Operands(lhs, (rhs,), table, group_starts=starts)
    return kernels.tiled_matmul(operands, tactic=tactic, gpu=gpu, name="moe_grouped_matmul")
