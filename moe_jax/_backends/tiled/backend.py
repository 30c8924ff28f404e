"""The back end that runs the pipeline with a subclass's kernels."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._backends.base import Backend, Recipe, Routed, Shared
from moe_jax._backends.plans import Job, Lookup
from moe_jax._backends.problem import Problem
from moe_jax._backends.products import Kind, Product
from moe_jax._backends.tiled import forward, gradients, grouped
from moe_jax._backends.tiled.matmul import fp8_rule, has_static_scale
from moe_jax._base.device import current_device
from moe_jax._experts.activations import for_kernels
from moe_jax._experts.weights import ADAPTER_AXES, Experts, up_projections
from moe_jax._quant.array import Matrix, format_of, rounds_activations
from moe_jax._quant.format import WeightFormat, scheme_of
from pallas_kernels.contract import DENSE, MAX_EXPERTS, Kernels, shaped


class TiledBackend(Backend):
    has_tactics = True
    arrays = *Backend.arrays, *ADAPTER_AXES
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
        if problem.product and (reason := self.product_obstacle(*problem.product)):
            return reason + ", as a derivative needs" * problem.product[0].is_derivative
        formats = set(problem.formats.values())
        if len(formats) > 1:
            found = ", ".join(f"{name} has {f or 'none'}" for name, f in problem.formats.items())
            return f"the kernels need one weight format for all matrices, but {found}"
        for coding in (scheme_of(each).coding for each in formats if each):
            kernels = self.kernels(self.dtypes[0])
            if coding.is_packed and coding.kind not in kernels.decoders:
                return f"the kernels have no decoder for {coding.kind}"
        return super().obstacle(problem)

    def product_obstacle(self, product: Product, lhs: Any, rhs: Any) -> str | None:
        if product.is_derivative and product.kind is Kind.PLAIN and rounds_activations(rhs):
            return f"the kernels cannot leave the rows unrounded for {rhs.format.name}"
        if self.work_dtype(product, lhs, rhs) is None:
            right = rhs.format.name if format_of(rhs) else rhs.dtype
            return f"the kernels do not multiply {lhs.dtype} by {right} into {product.dtype}"
        return None

    def work_dtype(self, product: Product, lhs: Any, rhs: Any) -> Any:
        gpu = current_device().gpu
        return grouped.work_dtype(product, lhs, rhs, has_fp8=gpu is not None and gpu.has_fp8)

    def job(
        self,
        experts: Experts,
        top_k: int,
        dtype: DTypeLike,
        is_training: bool,
        compute_format: WeightFormat | None = None,
        batch_invariant: bool = False,
    ) -> Job:
        ups = [w for w, _ in up_projections(experts)]
        weight_format = compute_format or format_of(experts.w_up)
        rounds_gradients = is_training and fp8_rule(compute_format) is not None
        kernels = self.kernels(dtype)
        return Job(
            backend=self.name,
            device=current_device().name,
            weights=_label(weight_format, jnp.dtype(dtype)) + "+gradients" * rounds_gradients,
            experts=experts.num_experts,
            top_k=top_k,
            hidden=experts.hidden_size,
            intermediate=experts.intermediate_size,
            up_matrices=1 if any(map(has_static_scale, ups)) else len(ups),
            is_training=is_training,
            gpu=kernels.gpu,
            coding=scheme_of(weight_format).coding if weight_format else DENSE,
            choices=kernels.choices,
            item_bytes=jnp.dtype(dtype).itemsize,
            rounds_gradients=rounds_gradients,
            batch_invariant=batch_invariant,
            has_adapters=any(getattr(experts, name) is not None for name in ADAPTER_AXES),
            saved=len(ups),
        )

    def apply_experts(self, routed: Routed, experts: Experts, recipe: Recipe) -> jax.Array:
        recipe = dataclasses.replace(recipe, activation=for_kernels(recipe.activation))
        return gradients.apply_experts(self.kernels(routed.x.dtype), recipe, routed, experts)

    def apply_with_shared(
        self, routed: Routed, experts: Experts, shared: Shared, recipe: Recipe
    ) -> jax.Array:
        """All in the same launches, for kernels that take a shared expert. It has no gradient."""
        recipe = dataclasses.replace(recipe, activation=for_kernels(recipe.activation))
        return forward.with_shared(self.kernels(routed.x.dtype), recipe, routed, experts, shared)

    def grouped_matmul(
        self, product: Product, lhs: jax.Array, rhs: Matrix, starts: jax.Array, tuned: Lookup
    ) -> jax.Array:
        work, groups = self.work_dtype(product, lhs, rhs), len(starts) - 1
        kernels, tactic = self.kernels(work), None
        if work.itemsize > 1:  # No layer has 8-bit tokens.
            choices = grouped.choices_for(kernels, product, lhs, rhs, groups, work)
            w: Any = rhs if format_of(rhs) else shaped(choices.shape, work)
            job = self.job(Experts(None, w, w), 1, work, is_training=product.kind is not Kind.PLAIN)
            tactic = tuned(job, choices, grouped.likely_rows(product, lhs))
        return grouped.multiply(kernels, product, lhs, rhs, starts, work, tactic)


def _label(weight_format: WeightFormat | None, tokens: jnp.dtype) -> str:
    """The weights, as a tuning table's keys name them."""
    if weight_format is None:
        return tokens.name
    label = weight_format.name
    # Tables from before int8 had groups call it just that.
    if scheme_of(weight_format).group_sizes and weight_format != WeightFormat("int8"):
        label += f"/{weight_format.group_size or 'all'}" + "+zero" * weight_format.zero_point
    label += f"+{weight_format.activations}" if weight_format.activations else ""
    return label + "@float32" * (tokens == jnp.float32)
