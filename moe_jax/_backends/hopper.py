"""The Pallas kernels for H100 and H200. Mosaic GPU is imported only when they are needed."""

from typing import Any

import jax
from jax.typing import DTypeLike

from moe_jax._backends.problem import Problem
from moe_jax._backends.products import Kind, Product
from moe_jax._backends.tiled.backend import TiledBackend
from moe_jax._base.device import current_device
from moe_jax._quant.array import is_quantized
from moe_jax._routing.rule import (
    RoutingRule,
    log_in_kernel,
    ranks_by_logit,
    resolve_score,
    weights_of,
)
from pallas_kernels.contract import FP8_BLOCK, WIDTH_STEP, Kernels


class Hopper(TiledBackend):
    name = "hopper"
    dtypes = "bfloat16", "float16"

    def obstacle(self, problem: Problem) -> str | None:
        if not (device := current_device()).is_hopper:
            return f"the kernels need an H100 or H200 (compute capability 9.0), not {device.name}"
        if reason := super().obstacle(problem):
            return reason
        for name, width in problem.widths.items():
            # TMA needs rows of whole 16 bytes. Only the plain inner matmuls pad the rest.
            is_plain = name.endswith("intermediate_size") and not any(problem.formats.values())
            if width % (step := 8 if is_plain and width > WIDTH_STEP else WIDTH_STEP):
                return f"the kernels need {name} to be a multiple of {step}, not {width}"
        return None

    def product_obstacle(self, product: Product, lhs: Any, rhs: Any) -> str | None:
        if reason := super().product_obstacle(product, lhs, rhs):
            return reason
        work, is_outer = self.work_dtype(product, lhs, rhs), product.kind is Kind.OUTER
        if work.itemsize == 1:  # wgmma reads such operands only along their rows.
            if is_outer or lhs.shape[1] % FP8_BLOCK:
                return f"the 8-bit kernels need a K that is a multiple of {FP8_BLOCK}, not ragged"
            return None
        if work.name not in self.dtypes:
            return f"the kernels do not multiply in {work}"
        if not (is_outer or is_quantized(rhs) or rhs.dtype == work):
            return f"the kernels do not widen {rhs.dtype} matrices to {work}"
        return None

    def kernels(self, dtype: DTypeLike) -> Kernels:
        from pallas_kernels.hopper import kernels_for

        return kernels_for(current_device().gpu)

    def route(
        self,
        logits: jax.Array,
        bias: jax.Array | None,
        top_k: int,
        rule: RoutingRule,
        given: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """`given` ids get the very weights that they would if it chose them.

        If the rule has no margin, `logits` may be terms [T, n, E] that are still to be added up.
        """
        from pallas_kernels.hopper.gating import top_k_gating

        score = resolve_score(rule.score)
        ids, weights = top_k_gating(
            logits,
            bias,
            given,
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
        # The kernel weighs by each expert's own score. Rivals are left to XLA.
        return ids, weights if rule.margin is None else weights_of(logits, ids, rule)
