"""Finds a call's kernels and tactics before it is traced, so that they are in the trace's key."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._activations import Activation
from moe_jax._backends.problem import Problem
from moe_jax._backends.tiled import gradients
from moe_jax._backends.tiled.kernels import Kernels
from moe_jax._backends.tiled.matmul import coding_of, has_static_scale
from moe_jax._device import current_device
from moe_jax._experts import Experts, up_projections
from moe_jax._quant.array import Matrix, format_of
from moe_jax._quant.format import WeightFormat
from moe_jax._tuning.lookup import plan_for
from moe_jax._tuning.plan import Job
from pallas_kernels import DENSE, MAX_EXPERTS


def shared_obstacle(problem: Problem, dtypes: Sequence[str]) -> str | None:
    """Why kernels that compute in any one of `dtypes` cannot run `problem`, if they cannot."""
    if problem.experts > MAX_EXPERTS:
        return f"the kernels take up to {MAX_EXPERTS} experts, not {problem.experts}"
    if not any(set(problem.dtypes.values()) <= {dtype} for dtype in dtypes):
        found = ", ".join(f"{name} is {dtype}" for name, dtype in problem.dtypes.items())
        return f"the kernels need all {' or all '.join(dtypes)}, but {found}"
    if len(set(problem.formats.values())) > 1:
        found = ", ".join(f"{name} has {kind or 'none'}" for name, kind in problem.formats.items())
        return f"the kernels need one weight format for all matrices, but {found}"
    return None


@dataclasses.dataclass(frozen=True)
class Stages:
    """A back end's functions, made from the kernels that it has for a dtype on the current card."""

    kernels_for: Callable[[DTypeLike], Kernels]

    def apply_experts(
        self,
        x: jax.Array,
        ids: jax.Array,
        weights: jax.Array | None,
        experts: Experts,
        activation: Activation,
        weight_input: bool,
        live_share: float,
    ) -> jax.Array:
        jobs = (self.job_of(experts, ids.shape[1], x.dtype, trains) for trains in (False, True))
        plans = (plan_for(job, math.ceil(ids.size * live_share)) for job in jobs)
        return self.run(x, ids, weights, experts, activation, weight_input, *plans)

    def run(self, x: jax.Array, *others: Any) -> jax.Array:
        """`apply_experts`, with a plan for inference and one for training in place of the share."""
        return gradients.apply_experts(self.kernels_for(x.dtype), x, *others)

    def grouped_matmul(
        self, lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        return gradients.grouped_matmul(self.kernels_for(lhs.dtype), lhs, rhs, starts, dtype)

    def job_of(self, experts: Experts, top_k: int, dtype: DTypeLike, is_training: bool) -> Job:
        """Training always multiplies by plain matrices: it expands quantised ones."""
        ups = [w for w, _ in up_projections(experts)]
        is_one_by_one = not is_training and any(map(has_static_scale, ups))
        kernels = self.kernels_for(dtype)
        return Job(
            device=current_device().name,
            weights=_label(None if is_training else format_of(experts.w_up), jnp.dtype(dtype)),
            experts=experts.num_experts,
            top_k=top_k,
            hidden=experts.hidden_size,
            intermediate=experts.intermediate_size,
            up_matrices=1 if is_one_by_one else len(ups),
            is_training=is_training,
            gpu=kernels.gpu,
            coding=DENSE if is_training else coding_of(experts.w_up),
            backend=kernels.backend,
            item_bytes=jnp.dtype(dtype).itemsize,
        )


def _label(weight_format: WeightFormat | None, tokens: jnp.dtype) -> str:
    """The weights, as a tuning table's keys name them."""
    if weight_format is None:
        return tokens.name
    label = weight_format.name
    if label == "int4":
        label += f"/{weight_format.group_size or 'all'}" + "+zero" * weight_format.zero_point
    return label + "@float32" * (tokens == jnp.float32)
