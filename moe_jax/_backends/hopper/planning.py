"""Finds a call's tactics before it is traced, so that they are part of the trace's key."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import pallas_kernels as kernels
from moe_jax._activations import Activation
from moe_jax._backends.hopper import gradients
from moe_jax._backends.hopper.matmul import coding_of, current_gpu, has_static_scale
from moe_jax._device import current_device
from moe_jax._experts import Experts, up_projections
from moe_jax._quant.array import format_of
from moe_jax._tuning.lookup import plan_for
from moe_jax._tuning.plan import Job


def apply_experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array | None,
    experts: Experts,
    activation: Activation,
    weight_input: bool,
    live_share: float,
) -> jax.Array:
    jobs = (job_of(experts, ids.shape[1], x.dtype, is_training) for is_training in (False, True))
    plans = (plan_for(job, math.ceil(ids.size * live_share)) for job in jobs)
    return gradients.apply_experts(x, ids, weights, experts, activation, weight_input, *plans)


def job_of(experts: Experts, top_k: int, dtype: DTypeLike, is_training: bool) -> Job:
    """Training always multiplies by 16-bit matrices: it expands quantised ones."""
    ups, weights = [w for w, _ in up_projections(experts)], jnp.dtype(dtype).name
    weight_format = None if is_training else format_of(experts.w_up)
    if weight_format is not None:
        weights = weight_format.name
        if weights == "int4":
            weights += f"/{weight_format.group_size or 'all'}" + "+zero" * weight_format.zero_point
    is_one_by_one = not is_training and any(map(has_static_scale, ups))
    return Job(
        backend="hopper",
        device=current_device().name,
        weights=weights,
        experts=experts.num_experts,
        top_k=top_k,
        hidden=experts.hidden_size,
        intermediate=experts.intermediate_size,
        up_matrices=1 if is_one_by_one else len(ups),
        is_training=is_training,
        gpu=current_gpu(),
        coding=kernels.DENSE if is_training else coding_of(experts.w_up),
    )
