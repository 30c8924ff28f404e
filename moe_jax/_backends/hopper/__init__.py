"""The Pallas kernels for H100 and H200, strung together."""

import functools
from typing import Any

import jax

import pallas_kernels as kernels
from moe_jax._backends import xla
from moe_jax._backends.hopper.gradients import apply_experts as run
from moe_jax._backends.hopper.gradients import grouped_matmul
from moe_jax._backends.hopper.planning import apply_experts, job_of
from moe_jax._backends.problem import Problem
from moe_jax._device import current_device
from moe_jax._rule import RoutingRule

__all__ = ["apply_experts", "grouped_matmul", "job_of", "obstacle", "route", "run"]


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
