"""The back ends, and the choice between them."""

from types import ModuleType
from typing import Protocol

import jax

from moe_jax import _checks
from moe_jax._activations import Activation
from moe_jax._backends import hopper, reference, triton, xla
from moe_jax._backends.problem import Problem
from moe_jax._backends.staging import EXPORT_ADVICE
from moe_jax._device import current_device
from moe_jax._experts import Experts
from moe_jax._quant.array import Matrix
from moe_jax._rule import RoutingRule
from moe_jax._warnings import warn_once


class Backend(Protocol):
    """A module that implements the stages. Its arguments are checked, and never empty."""

    def obstacle(self, problem: Problem) -> str | None:
        """Why this back end cannot run `problem` on the current device, if it cannot."""

    def route(
        self, logits: jax.Array, bias: jax.Array | None, top_k: int, rule: RoutingRule
    ) -> tuple[jax.Array, jax.Array]: ...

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
        """`live_share` of the pairs are likely to have an expert here. It only sizes tiles."""

    def grouped_matmul(
        self, lhs: jax.Array, rhs: Matrix, starts: jax.Array, dtype: jax.typing.DTypeLike
    ) -> jax.Array:
        """Group g is rows `starts[g]` to `starts[g + 1]`."""


# Fastest first.
BACKENDS: dict[str, Backend] = {
    "hopper": hopper,
    "triton": triton,
    "xla": xla,
    "reference": reference,
}
# Those with tactics. They also have `current_kernels`, `job_of` and `run`.
TILED_BACKENDS: dict[str, ModuleType] = {"hopper": hopper, "triton": triton}
BACKEND_NAMES = ("auto", *BACKENDS)


def choose_backend(name: str, problem: Problem) -> str:
    """Resolves "auto", or makes sure that the named back end can run `problem`."""
    _checks.choice("backend", name, BACKEND_NAMES)
    if name != "auto":
        if reason := BACKENDS[name].obstacle(problem):
            raise ValueError(f"backend={name!r} cannot run this: {reason}. Use 'auto' or 'xla'.")
        return name
    chosen = next(name for name in BACKENDS if not _why_not(name, problem))
    if current_device().is_gpu and (reasons := _why_not_faster(chosen, problem)):
        warn_once(f"moe_jax is using the slower {chosen!r} back end: {reasons}.")
    return chosen


def choose_routing_backend(name: str, problem: Problem) -> str:
    """`choose_backend` for `route`, for which only `hopper` has a kernel."""
    is_plain = name == "auto" and current_device().hopper is None
    return "xla" if is_plain else choose_backend(name, problem)


def choose_tiled_backend(name: str, problem: Problem) -> str:
    """`choose_backend` for the tuner."""
    _checks.choice("backend", name, ("auto", *TILED_BACKENDS))
    if name == "auto" and all(each.obstacle(problem) for each in TILED_BACKENDS.values()):
        reasons = _why_not_faster("xla", problem)
        raise ValueError(f"Only the hopper and triton back ends have tactics to tune: {reasons}.")
    return choose_backend(name, problem)


def _why_not_faster(chosen: str, problem: Problem) -> str:
    """Empty if `chosen` is the best that this kind of GPU has."""
    device, faster = current_device(), list(BACKENDS)[: list(BACKENDS).index(chosen)]
    if device.is_gpu and device.hopper is None:
        faster.remove("hopper")
    return "; ".join(f"for {name!r}, {_why_not(name, problem)}" for name in faster)


def _why_not(name: str, problem: Problem) -> str | None:
    """Why "auto" passes over a back end, if it does."""
    is_refused = name == "triton" and current_device().is_for_export
    return BACKENDS[name].obstacle(problem) or (EXPORT_ADVICE if is_refused else None)
