"""The one protocol that every back end follows."""

import abc
import dataclasses
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._backends.plans import Job, Lookup, Plan
from moe_jax._backends.problem import Problem
from moe_jax._backends.products import Product
from moe_jax._experts.activations import Activation
from moe_jax._experts.weights import Experts, cast_experts, matrices_in
from moe_jax._quant.array import Matrix, rounds_activations
from moe_jax._quant.format import WeightFormat
from moe_jax._quant.training import rounded_stack
from moe_jax._routing.rule import RoutingRule


class Routed(NamedTuple):
    """Rows with their routing."""

    x: jax.Array  # [rows, H]
    ids: jax.Array  # [rows, k]
    weights: jax.Array | None


class Shared(NamedTuple):
    """An expert that every row visits. It is like the routed ones in all but its values."""

    expert: Experts  # With E = 1.
    weights: jax.Array | None  # float32 [rows, 1], or None for ones.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What is static in a call of `apply_experts`."""

    activation: Activation
    weight_input: bool = False
    live_share: float = 1.0  # Of the pairs, likely to have an expert here. It only sizes tiles.
    most_pairs: int | None = None  # That have one, if the caller vouches for it. It sizes buffers.
    # For a share of a sum, which must not be rounded: x is float32, as are the result and x's
    # gradient, but x holds values of this dtype, and the work is done as for those.
    narrow: jnp.dtype | None = None
    plan: Plan | None = None  # For a back end with tactics, which needs both.
    training_plan: Plan | None = None  # The same, for a call that is differentiated.
    # What the back end casts the experts to, so that their gradients need not be rounded to it.
    dtype: DTypeLike | None = None
    # What it rounds the matrices to instead, which are floats. docs/training.md has the gradients.
    compute_format: WeightFormat | None = None
    batch_invariant: bool = False  # Whether a row's bits must not depend on the other rows.

    @property
    def up_names(self) -> tuple[str, ...]:
        """Of the products that are the activation's arguments, in order."""
        return ("gate", "up") if self.activation.is_gated else ("up",)

    def narrowed(self, x: jax.Array) -> jax.Array:
        return x if self.narrow is None else x.astype(self.narrow)

    def rounds(self, experts: Experts) -> bool:
        """Whether the gradients are those of docs/training.md rather than plain derivatives."""
        matrices = matrices_in(experts).values()
        return self.compute_format is not None or any(map(rounds_activations, matrices))

    def prepared(self, experts: Experts) -> Experts:
        """The experts as the forward pass takes them: cast, or rounded to the compute format."""
        if self.compute_format is not None:
            rounded: Any = {
                name: rounded_stack(w, self.compute_format)
                for name, w in matrices_in(experts).items()
            }
            experts = dataclasses.replace(experts, **rounded)
        return cast_experts(experts, self.dtype)


class Backend(abc.ABC):
    """Implements the stages on one device. Its arguments are checked, and never empty."""

    name: ClassVar[str]
    has_tactics: ClassVar[bool] = False  # If not, what it traces suits any device.
    # The fields of `Experts` that it computes with. It must not pass over one that came later.
    arrays: ClassVar[Collection[str]] = "w_gate", "w_up", "w_down", "b_gate", "b_up", "b_down"

    def obstacle(self, problem: Problem) -> str | None:
        """Why this back end cannot run `problem` on the current device, if it cannot."""
        unknown = [name for name in problem.arrays if name not in self.arrays]
        return f"it does not implement experts.{unknown[0]}" if unknown else None

    def job(
        self,
        experts: Experts,
        top_k: int,
        dtype: DTypeLike,
        is_training: bool,
        compute_format: WeightFormat | None = None,
        batch_invariant: bool = False,
    ) -> Job:
        """The matmuls that it would run, and their tactics. Only the experts' shapes are read."""
        raise NotImplementedError(f"The {self.name} back end has no tactics.")

    @abc.abstractmethod
    def route(
        self, logits: jax.Array, bias: jax.Array | None, top_k: int, rule: RoutingRule
    ) -> tuple[jax.Array, jax.Array]: ...

    @abc.abstractmethod
    def apply_experts(self, routed: Routed, experts: Experts, recipe: Recipe) -> jax.Array: ...

    @abc.abstractmethod
    def grouped_matmul(
        self, product: Product, lhs: jax.Array, rhs: Matrix, starts: jax.Array, tuned: Lookup
    ) -> jax.Array:
        """Group g is rows `starts[g]` to `starts[g + 1]`. It need not be differentiable."""
