"""One measured row, and how it is printed."""

import dataclasses

from benchmarks.limits import Limits

_COLUMNS = {
    "tokens": ">6",
    "implementation": "<14",
    "µs": ">11",
    "scaled µs": ">11",
    "tokens/s": ">11",
    "TFLOP/s": ">8",
    "GB/s": ">7",
    "of limit": ">8",
    "peak MB": ">8",
    "error": ">7",
    "status": "",
}


def _line(*cells: str) -> str:
    aligned = (format(cell, spec) for cell, spec in zip(cells, _COLUMNS.values(), strict=True))
    return "  ".join(aligned)


HEADER = _line(*_COLUMNS)


@dataclasses.dataclass(frozen=True)
class Result:
    """`status` is "passed", "incorrect", "skipped" or "failed"; the last two have a `reason`."""

    tokens: int
    implementation: str
    status: str
    reason: str = ""
    microseconds: float | None = None
    error: float | None = None  # ‖result − reference‖ / ‖reference‖
    flops: float = 0
    nbytes: float = 0
    peak_bytes: int | None = None  # Of one call: its arguments, results and scratch.

    def row(self, limits: Limits) -> str:
        name = str(self.tokens), self.implementation
        if self.microseconds is None:
            return _line(*name, *["-"] * 8, f"{self.status}: {self.reason}")
        seconds = self.microseconds / 1e6
        return _line(
            *name,
            f"{self.microseconds:,.1f}",
            f"{self.microseconds * limits.clock_scale(self.flops, self.nbytes):,.1f}",
            f"{self.tokens / seconds:,.0f}",
            _rate(self.flops / seconds / 1e12),
            _rate(self.nbytes / seconds / 1e9),
            f"{limits.microseconds(self.flops, self.nbytes) / self.microseconds:.1%}",
            "-" if self.peak_bytes is None else f"{self.peak_bytes / 1e6:,.0f}",
            f"{self.error:.1e}",
            self.status,
        )


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.1 else f"{value:.4f}"
