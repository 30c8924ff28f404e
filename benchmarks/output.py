"""Prints each result as a row of a table, and adds it to the user's file."""

import collections
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
from absl import flags

from benchmarks import files
from benchmarks.command import Flags
from benchmarks.devices import say, versions
from benchmarks.limits import Limits
from benchmarks.result import Result, Value

_WIDTHS = {
    "µs": 11,
    "scaled µs": 11,
    "tokens/s": 11,
    "TFLOP/s": 8,
    "GB/s": 7,
    "of limit": 8,
    "peak MB": 8,
    "MFLOP": 11,
    "bytes": 14,
    "error": 7,
}


def define_flags(values: Flags) -> None:
    flags.DEFINE_string("output", None, "A .csv or .json file for the rows.", flag_values=values)
    flags.DEFINE_bool("overwrite", False, "Replace --output if it exists.", flag_values=values)
    flags.DEFINE_string("label", "", "Your own text, stored with each row.", flag_values=values)


class Output:
    """`leading` names what a row shows of its problem, and `figures` are of `_WIDTHS`."""

    def __init__(
        self,
        command: str,
        options: Flags,
        steps: int,
        leading: Sequence[str],
        figures: Sequence[str],
    ) -> None:
        self._command, self._label, self._steps = command, options.label, steps
        self._leading, self._figures = leading, figures
        self._writer = None
        if options.output is not None and jax.process_index() == 0:
            self._writer = files.Writer(Path(options.output).expanduser(), options.overwrite)
        self._device = jax.local_devices()[0].device_kind
        self._limits: Limits | None = None
        self._step, self._counts = 0, collections.Counter[str]()
        say(f"device:   {self._device}, {versions()}")

    def heading(self, *lines: str, limits: Limits | None = None) -> None:
        """Starts a table, whose rows have these limits."""
        self._limits = limits
        say("\n".join(["", *lines, *[f"limit:    {limits}"] * bool(limits), ""]))
        say(self._line("", self._leading, "implementation", self._figures, "status"))

    def advance(self) -> None:
        self._step += 1

    def add(self, problem: Mapping[str, Value], result: Result) -> None:
        self._counts[result.disposition] += 1
        figures = result.figures(self._limits)
        cells = _cells(figures, problem.get("tokens"))
        status = f"{result.disposition}{': ' * bool(result.reason)}{result.reason}"
        line = self._line(
            f"{self._step}/{self._steps}",
            [str(problem[name]) for name in self._leading],
            result.implementation,
            [cells[name] for name in self._figures],
            f"{status}  {result.tactic}".rstrip(),
        )
        say("\n".join(filter(None, [line, textwrap.indent(result.details, " " * 10)])))
        if self._writer is not None:  # Last, so that a row which the disk refuses has been seen.
            self._writer.write(self._record(problem, result, figures))

    def exit_status(self, may_be_empty: bool = False) -> int:
        """1 if anything was wrong or failed, or if nothing ran."""
        counts = self._counts
        say(f"\n{', '.join(f'{count} {name}' for name, count in counts.items()) or 'No rows'}.")
        if self._writer is not None and self._writer.keeps_older:
            say("No row was timed, so the file of --output is as it was.")
        has_run = may_be_empty or counts["passed"] or counts["not_verified"]
        return int(bool(counts["incorrect"] or counts["failed"] or not has_run))

    def _record(
        self, problem: Mapping[str, Value], result: Result, figures: Mapping[str, Value]
    ) -> dict[str, Value]:
        words = "implementation", "backend", "tactic", "disposition", "reason"
        return {
            "results_version": files.VERSION,
            "command": self._command,
            "label": self._label,
            **problem,
            **{name: getattr(result, name) for name in words},
            **figures,
            "kernels": "; ".join(f"{name}={time:.2f}" for name, time in result.by_kernel.items()),
            "device": self._device,
            "versions": versions(),
        }

    def _line(
        self, step: str, leading: Sequence[str], name: str, figures: Sequence[str], status: str
    ) -> str:
        cells = [step.rjust(2 * len(str(self._steps)) + 1), *(cell.rjust(7) for cell in leading)]
        cells.append(name.ljust(14))
        cells += (c.rjust(_WIDTHS[n]) for c, n in zip(figures, self._figures, strict=True))
        return "  ".join([*cells, status])


def _cells(figures: Mapping[str, float | None], tokens: Value) -> dict[str, str]:
    time = figures["microseconds"]

    def show(value: float | None, spec: str, divisor: float | None = 1) -> str:
        return "-" if value is None or not divisor else format(value / divisor, spec)

    return {
        "µs": show(time, ",.1f"),
        "scaled µs": show(figures["scaled_microseconds"], ",.1f"),
        "tokens/s": show(tokens * 1e6 if isinstance(tokens, int) else None, ",.0f", time),
        "TFLOP/s": _rate(figures["tflops_per_s"]),
        "GB/s": _rate(figures["gb_per_s"]),
        "of limit": show(figures["limit_microseconds"], ".1%", time),
        "peak MB": show(figures["peak_bytes"], ",.0f", 1e6),
        "MFLOP": show(figures["flops"], ",.1f", 1e6),
        "bytes": show(figures["bytes"], ",.0f"),
        "error": show(figures["error"], ".1e"),
    }


def _rate(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.1 else f"{value:.4f}"
