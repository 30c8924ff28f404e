"""Which back end runs a call."""

from collections.abc import Iterable

from moe_jax._backends.base import Backend
from moe_jax._backends.hopper import Hopper
from moe_jax._backends.problem import Problem
from moe_jax._backends.reference import Reference
from moe_jax._backends.staging import EXPORT_ADVICE
from moe_jax._backends.triton import Triton
from moe_jax._backends.xla import Xla
from moe_jax._base import checks
from moe_jax._base.context import warn_once
from moe_jax._base.device import current_device

# Fastest first.
BACKENDS = {each.name: each for each in (Hopper(), Triton(), Xla(), Reference())}
BACKEND_NAMES = ("auto", *BACKENDS)
TUNABLE = tuple(name for name, each in BACKENDS.items() if each.has_tactics)


def choose_backend(name: str, problem: Problem) -> Backend:
    """Resolves "auto", or makes sure that the named back end can run `problem`."""
    checks.choice("backend", name, BACKEND_NAMES)
    if name != "auto":
        if reason := BACKENDS[name].obstacle(problem):
            raise ValueError(f"backend={name!r} cannot run this: {reason}. Use 'auto' or 'xla'.")
        return BACKENDS[name]
    chosen = next((name for name in BACKENDS if not _why_not(name, problem)), None)
    if chosen is None:
        raise NotImplementedError(f"No back end can run this: {_reasons(BACKENDS, problem)}.")
    faster = list(BACKENDS)[: list(BACKENDS).index(chosen)]
    if current_device().is_gpu and (reasons := _reasons(faster, problem)):
        warn_once(f"moe_jax is using the slower {chosen!r} back end: {reasons}.")
    return BACKENDS[chosen]


def choose_routing_backend(name: str, problem: Problem) -> Backend:
    """`choose_backend` for `route`, for which only `hopper` has a kernel."""
    is_plain = name == "auto" and not current_device().is_hopper
    return choose_backend("xla" if is_plain else name, problem)


def choose_tunable_backend(name: str, problem: Problem) -> Backend:
    checks.choice("backend", name, ("auto", *TUNABLE))
    if name == "auto" and all(BACKENDS[each].obstacle(problem) for each in TUNABLE):
        raise ValueError(
            f"Only the {' and '.join(TUNABLE)} back ends have tactics to tune: "
            f"{_reasons(TUNABLE, problem)}."
        )
    return choose_backend(name, problem)


def _reasons(names: Iterable[str], problem: Problem) -> str:
    """Why "auto" passes over these. That a GPU is no H100 is not worth a word."""
    device = current_device()
    expected = (name for name in names if name != "hopper" or device.is_hopper or not device.is_gpu)
    return "; ".join(f"for {name!r}, {_why_not(name, problem)}" for name in expected)


def _why_not(name: str, problem: Problem) -> str | None:
    """Why "auto" passes over a back end, if it does."""
    is_refused = name == "triton" and current_device().is_for_export
    return BACKENDS[name].obstacle(problem) or (EXPORT_ADVICE if is_refused else None)
