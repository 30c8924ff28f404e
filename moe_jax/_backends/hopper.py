"""The Pallas kernels for H100 and H200."""

import functools
from typing import Any

import jax
from jax.typing import DTypeLike

import pallas_kernels as kernels
from moe_jax._backends import xla
from moe_jax._backends.problem import Problem
from moe_jax._backends.tiled import Kernels, Stages, shared_obstacle
from moe_jax._device import current_device
from moe_jax._promotion import with_standard_promotion
from moe_jax._rule import RoutingRule


def obstacle(problem: Problem) -> str | None:
    device = current_device()
    if device.hopper is None:
        return f"the kernels need an H100 or H200 (compute capability 9.0), not {device.name}"
    if reason := shared_obstacle(problem, ("bfloat16", "float16")):
        return reason
    if problem.widens_result:
        return "the kernels give a bfloat16 result for bfloat16 operands, not a float32 one"
    for name, width in problem.widths.items():
        if width % kernels.CHUNK:
            return f"the kernels need {name} to be a multiple of {kernels.CHUNK}, not {width}"
    return None


def current_kernels(dtype: DTypeLike) -> Kernels:
    """bfloat16 and float16 share one set of kernels."""
    return _kernels_on(current_device().hopper)


@functools.cache
def _kernels_on(gpu: kernels.Gpu) -> Kernels:
    def bound(function: Any) -> Any:
        return functools.partial(function, gpu=gpu)

    return Kernels(
        backend="hopper",
        gpu=gpu,
        fused_roundings=("block", "mx"),
        takes_one_token=True,
        sort_by_expert=bound(kernels.sort_by_expert),
        quantize_rows=kernels.quantize_rows,
        tiled_matmul=bound(kernels.tiled_matmul),
        combine=kernels.combine,
        matmul_and_save=bound(kernels.matmul_and_save),
        activation_gradient=bound(kernels.activation_gradient),
        weight_gradient=bound(kernels.weight_gradient),
    )


_stages = Stages(current_kernels)
apply_experts, grouped_matmul = _stages.apply_experts, _stages.grouped_matmul
job_of, run = _stages.job_of, _stages.run


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def route(
    logits: jax.Array, bias: jax.Array | None, top_k: int, rule: RoutingRule
) -> tuple[jax.Array, jax.Array]:
    return kernels.top_k_gating(
        logits,
        bias,
        top_k=top_k,
        score=rule.score,
        normalize=bool(rule.normalize),
        num_groups=rule.num_groups,
        top_groups=rule.top_groups,
        scale=float(rule.scale),
    )


@route.defjvp
@with_standard_promotion
def _route_jvp(top_k: int, rule: RoutingRule, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Once the ids are chosen, the weights are a plain function of the logits."""
    ids, weights = route(*primals, top_k, rule)
    _, change = jax.jvp(lambda logits: xla.weights_of(logits, ids, rule), primals[:1], tangents[:1])
    return (ids, weights), (jax.custom_derivatives.zero_from_primal(ids), change)
