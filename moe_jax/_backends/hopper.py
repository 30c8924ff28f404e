"""The Pallas kernels for H100 and H200. Mosaic GPU is imported only when they are needed."""

import jax
from jax.typing import DTypeLike

from moe_jax._backends.problem import Problem
from moe_jax._backends.tiled.backend import TiledBackend
from moe_jax._base.device import current_device
from moe_jax._routing.rule import SCORES, RoutingRule
from pallas_kernels.contract import WIDTH_STEP, Kernels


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
            # TMA needs rows of whole 16 bytes. Only the plain inner matmuls pad the rest.
            is_plain = name == "intermediate_size" and not any(problem.formats.values())
            if width % (step := 8 if is_plain and width > WIDTH_STEP else WIDTH_STEP):
                return f"the kernels need {name} to be a multiple of {step}, not {width}"
        return None

    def kernels(self, dtype: DTypeLike) -> Kernels:
        from pallas_kernels.hopper import kernels_for

        return kernels_for(current_device().gpu)

    def route(
        self, logits: jax.Array, bias: jax.Array | None, top_k: int, rule: RoutingRule
    ) -> tuple[jax.Array, jax.Array]:
        from pallas_kernels.hopper.gating import top_k_gating

        score = SCORES[rule.score]
        return top_k_gating(
            logits,
            bias,
            top_k=top_k,
            log=score.in_kernel or score.log,
            is_shared=score.is_shared,
            normalize=bool(rule.normalize),
            num_groups=rule.num_groups,
            top_groups=rule.top_groups,
            scale=float(rule.scale),
        )
