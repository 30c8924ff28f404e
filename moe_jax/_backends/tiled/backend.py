"""The back end that runs the pipeline with a subclass's kernels."""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._backends.base import Backend, Recipe, Routed
from moe_jax._backends.plans import Job
from moe_jax._backends.problem import Problem
from moe_jax._backends.tiled import gradients
from moe_jax._backends.tiled.matmul import coding_of, has_static_scale
from moe_jax._base.device import current_device
from moe_jax._experts.activations import for_kernels
from moe_jax._experts.weights import Experts, up_projections
from moe_jax._quant.array import Matrix, format_of
from moe_jax._quant.format import WeightFormat, scheme_of
from pallas_kernels.contract import DENSE, MAX_EXPERTS, Kernels


class TiledBackend(Backend):
    has_tactics = True
    dtypes: ClassVar[tuple[str, ...]]  # That its kernels compute in.

    @abc.abstractmethod
    def kernels(self, dtype: DTypeLike) -> Kernels:
        """For tokens of this dtype, on the current card."""

    def obstacle(self, problem: Problem) -> str | None:
        if problem.experts > MAX_EXPERTS:
            return f"the kernels take up to {MAX_EXPERTS} experts, not {problem.experts}"
        if not any(set(problem.dtypes.values()) <= {dtype} for dtype in self.dtypes):
            found = ", ".join(f"{name} is {dtype}" for name, dtype in problem.dtypes.items())
            return f"the kernels need all {' or all '.join(self.dtypes)}, but {found}"
        formats = set(problem.formats.values())
        if len(formats) > 1:
            found = ", ".join(f"{name} has {f or 'none'}" for name, f in problem.formats.items())
            return f"the kernels need one weight format for all matrices, but {found}"
        for coding in (scheme_of(each).coding for each in formats if each):
            if coding.is_packed and coding.kind not in self.kernels(self.dtypes[0]).decoders:
                return f"the kernels have no decoder for {coding.kind}"
        return super().obstacle(problem)

    def job(self, experts: Experts, top_k: int, dtype: DTypeLike, is_training: bool) -> Job:
        """Training always multiplies by plain matrices: it expands quantised ones."""
        ups = [w for w, _ in up_projections(experts)]
        is_one_by_one = not is_training and any(map(has_static_scale, ups))
        kernels = self.kernels(dtype)
        return Job(
            backend=self.name,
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
            choices=kernels.choices,
            item_bytes=jnp.dtype(dtype).itemsize,
        )

    def apply_experts(self, routed: Routed, experts: Experts, recipe: Recipe) -> jax.Array:
        recipe = dataclasses.replace(recipe, activation=for_kernels(recipe.activation))
        return gradients.apply_experts(self.kernels(routed.x.dtype), recipe, routed, experts)

    def grouped_matmul(
        self, lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        return gradients.grouped_matmul(self.kernels(lhs.dtype), lhs, rhs, starts, dtype)


def _label(weight_format: WeightFormat | None, tokens: jnp.dtype) -> str:
    """The weights, as a tuning table's keys name them."""
    if weight_format is None:
        return tokens.name
    label = weight_format.name
    # Tables from before int8 had groups call it just that.
    if scheme_of(weight_format).group_sizes and weight_format != WeightFormat("int8"):
        label += f"/{weight_format.group_size or 'all'}" + "+zero" * weight_format.zero_point
    return label + "@float32" * (tokens == jnp.float32)
