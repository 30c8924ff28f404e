"""The Pallas kernels for H100 and H200. Mosaic GPU is imported only when they are needed."""

import functools
from typing import Any

import jax
from jax.typing import DTypeLike

from moe_jax._backends.problem import Problem
from moe_jax._backends.tiled.backend import TiledBackend
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.device import current_device
from moe_jax._routing.rule import RoutingRule, log_in_kernel, ranks_by_logit, resolve_score, weights_of
from pallas_kernels.contract import Kernels

_WIDTH_STEP = 64  # wgmma's height, and the depth of a pipeline step.


class Hopper(TiledBackend):
    name = "hopper"
    dtypes = "bfloat16", "float16"

    def obstacle(self, problem: Problem) -> str | None:
        if not (device := current_device()).is_hopper:
            return f"the kernels need an H100 or H200 (compute capability 9.0), not {device.name}"
        if reason := super().obstacle(problem):
            return reason
        if problem.widens_result:
            return "the kernels give a bfloat16 result for bfloat16 operands, not a float32 one"
        for name, width in problem.widths.items():
            if width % _WIDTH_STEP:
                return f"the kernels need {name} to be a multiple of {_WIDTH_STEP}, not {width}"
        return None

    def kernels(self, dtype: DTypeLike) -> Kernels:
        from pallas_kernels.hopper import kernels_for

        return kernels_for(current_device().gpu)

    def route(
        self, logits: jax.Array, bias: jax.Array | None, top_k: int, rule: RoutingRule
    ) -> tuple[jax.Array, jax.Array]:
        ids, weights = _route(logits, bias, top_k, rule)
        # The kernel weighs by each expert's own score. Rivals are left to XLA.
        return ids, weights if rule.margin is None else weights_of(logits, ids, rule)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _route(
    logits: jax.Array, bias: jax.Array | None, top_k: int, rule: RoutingRule
) -> tuple[jax.Array, jax.Array]:
    from pallas_kernels.hopper.gating import top_k_gating

    score = resolve_score(rule.score)
    return top_k_gating(
        logits,
        bias,
        top_k=top_k,
        log=log_in_kernel(score),
        is_shared=score.is_shared,
        by_logit=ranks_by_logit(rule, bias is not None),
        normalize=bool(rule.normalize),
        num_groups=rule.num_groups,
        top_groups=rule.top_groups,
        scores_per_group=rule.scores_per_group,
        scale=float(rule.scale),
    )


@_route.defjvp
@with_standard_promotion
def _route_jvp(top_k: int, rule: RoutingRule, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Once the ids are chosen, the weights are a plain function of the logits."""
    ids, weights = _route(*primals, top_k, rule)
    _, change = jax.jvp(lambda logits: weights_of(logits, ids, rule), primals[:1], tangents[:1])
    return (ids, weights), (jax.custom_derivatives.zero_from_primal(ids), change)
