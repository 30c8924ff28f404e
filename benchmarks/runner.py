"""Works through a sweep of layers, row by row."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from absl import flags

import moe_jax
from benchmarks import baselines, pytorch, sweep, tactics
from benchmarks.case import Case
from benchmarks.command import Flags, UsageError
from benchmarks.entry import Entry
from benchmarks.limits import find_limits, require_memory
from benchmarks.method import Method
from benchmarks.output import Output
from benchmarks.result import NotSupportedError, Result
from moe_jax._backends import BACKEND_NAMES, TILED_BACKENDS, choose_backend
from moe_jax._backends.problem import experts_problem
from moe_jax._tuning.plan import Plan

type Measure = Callable[[Case, Result], Result]

_FIGURES = "µs", "scaled µs", "tokens/s", "TFLOP/s", "GB/s", "of limit", "peak MB", "error"


def define_flags(values: Flags, default_baselines: str) -> None:
    own: Any = {"flag_values": values}
    flags.DEFINE_enum("backend", "auto", BACKEND_NAMES, "moe-jax's back end.", **own)
    text = f"Of {', '.join(baselines.NAMES)}; empty for none. Default: {default_baselines}."
    flags.DEFINE_string("baselines", None, text, **own)
    flags.DEFINE_string("torch_python", None, "A Python with PyTorch. Default: this one.", **own)


def start_table(options: Flags, entries: Sequence[Entry]) -> Output:
    steps = sum(len(entry.tokens) for entry in entries)
    return Output("layer", options, steps, ["tokens"], _FIGURES)


@dataclasses.dataclass(frozen=True)
class Runner:
    backend: str
    baselines: Sequence[str]
    method: Method
    is_dry_run: bool = False
    torch_python: str | None = None

    @classmethod
    def of(cls, options: Flags, default_baselines: Sequence[str]) -> "Runner":
        """Call it before JAX starts."""
        names = default_baselines
        if (text := options.baselines) is not None:
            names = sweep.names("baselines", text, baselines.NAMES) if text else []
        if pytorch.MODULES.keys() & names:  # JAX's usual allocator never gives memory back.
            os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
        method = Method.of(options)
        return cls(options.backend, names, method, options.dry_run, options.torch_python)

    def check(self, entries: Sequence[Entry]) -> None:
        """Refuses a sweep in which no problem is sound, or which its tactics make too large."""
        faults = [_fault(entry) for entry in entries]
        if all(faults):
            raise UsageError(faults[0])
        rows = 0
        for entry, fault in zip(entries, faults, strict=True):
            if entry.chosen and not fault:
                rows += len(entry.tokens) * sum(1 for _ in self._ours(entry, entry.tokens[0]))
                sweep.require_size(rows)

    def run(self, entry: Entry, table: Output) -> None:
        fault, workload, limits = _fault(entry), entry.workload, None
        if not (fault or self.is_dry_run):
            devices = entry.ep * entry.tp if entry.is_on_mesh else 1
            limits = find_limits(workload.dtype, workload.weight_format, devices)
        table.heading(*entry.heading(), limits=limits)
        make_experts = functools.cache(functools.partial(_make_experts, entry))
        for tokens in entry.tokens:
            table.advance()
            invalid = [Result("moe_jax", "invalid_problem", fault)]
            for result in invalid if fault else self._results(entry, tokens, make_experts):
                if result.implementation == "moe_jax" and not result.reason:
                    result = dataclasses.replace(result, reason=entry.note)
                table.add(entry.problem(tokens) | self.method.settings, result)

    def _results(
        self, entry: Entry, tokens: int, make_experts: Callable[[], moe_jax.Experts]
    ) -> Iterator[Result]:
        case = Case(entry, tokens, make_experts, self.method, self.backend)
        rows: list[tuple[Result, Measure]] = [
            (row, functools.partial(Case.ours, plan=plan))
            for row, plan in self._ours(entry, tokens)
        ]
        is_whole = entry.ep == 1 and not entry.is_on_mesh and entry.part == "layer"
        if is_whole and not entry.has_router and any(row.backend for row, _ in rows):
            rows.append((Result("router alone", "not_run", backend=self.backend), Case.router))
            peer = functools.partial(Case.baseline, torch_python=self.torch_python)
            rows += ((Result(name, "not_run"), peer) for name in self.baselines)
        for row, measure in rows:
            if self.is_dry_run or row.reason:
                yield row
            else:
                is_peer = row.implementation in self.baselines
                yield self.method.attempt(row, functools.partial(measure, case, row), is_peer)

    def _ours(self, entry: Entry, tokens: int) -> Iterator[tuple[Result, Plan | None]]:
        """Each of moe-jax's rows before it has run, and its plan if the user picked one."""
        share = entry.share
        try:
            backend = self._backend_for(entry)
        except NotSupportedError as error:
            yield Result("moe_jax", "not_supported", str(error)), None
            return
        row = Result("moe_jax", "not_run", backend=backend)
        if backend not in TILED_BACKENDS or entry.is_on_mesh:
            yield row, None
            return
        job_of = TILED_BACKENDS[backend].job_of
        job = job_of(share.abstract_experts, share.top_k, share.dtype, share.is_training)
        for plan in tactics.plans(job, math.ceil(tokens * share.top_k / share.ranks), entry.chosen):
            if isinstance(plan, NotSupportedError):
                yield dataclasses.replace(row, disposition="not_supported", reason=str(plan)), None
            else:
                named = dataclasses.replace(row, tactic=tactics.describe_plan(job, plan))
                yield named, plan if entry.chosen else None

    def _backend_for(self, entry: Entry) -> str:
        share = entry.share
        try:
            problem = experts_problem(share.dtype, share.abstract_experts)
            backend = choose_backend(self.backend, problem)
        except ValueError as error:
            raise NotSupportedError(str(error)) from error
        is_split, is_training = entry.part != "layer", share.is_training
        obstacles = {
            f"the {backend} back end has no tactics": entry.chosen
            and backend not in TILED_BACKENDS,
            f"the {backend} back end does not run the projections apart": (
                is_split and backend not in TILED_BACKENDS
            ),
            "on a mesh, only the whole layer is timed, with its own tactics: add --rank": (
                entry.is_on_mesh and (is_split or entry.chosen)
            ),
            "training is timed only as a whole layer, with no router": (
                is_training and (is_split or entry.has_router)
            ),
            "the router is timed only with all the experts on one device": (
                entry.has_router and (entry.ep > 1 or entry.is_on_mesh)
            ),
            "training with quantised weights runs two plans, so neither can be picked": (
                is_training and entry.chosen and share.weight_format
            ),
            "the gradients' tactics need --train": (
                not is_training and entry.chosen.keys() - {"up", "down"}
            ),
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            raise NotSupportedError(reason)
        return backend


def _fault(entry: Entry) -> str:
    try:
        entry.check()
    except ValueError as error:
        return str(error)
    return ""


def _make_experts(entry: Entry) -> moe_jax.Experts:
    share = entry.share
    # Quantised weights pass through 16 bits too, but only one matrix of each expert at a time.
    per_expert = share.hidden * share.intermediate if share.weight_format else share.expert_size
    require_memory(share.experts * per_expert * share.dtype.itemsize)
    return entry.placed().make_experts()
