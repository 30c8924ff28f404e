"""One row of any command's output."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

from benchmarks.limits import Limits

type Value = str | int | float | bool | None
type Disposition = Literal[
    "passed", "incorrect", "failed", "not_verified", "not_supported", "invalid_problem", "not_run"
]


class NotSupportedError(Exception):
    """The problem is sound, but this implementation cannot do it."""


@dataclasses.dataclass(frozen=True)
class Result:
    implementation: str
    disposition: Disposition
    reason: str = ""
    backend: str = ""
    tactic: str = ""
    microseconds: float | None = None
    error: float | None = None  # ‖result − reference‖ / ‖reference‖
    flops: float = 0
    nbytes: float = 0
    peak_bytes: int | None = None  # Of one call: its arguments, results and scratch.
    by_kernel: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Microseconds.
    details: str = ""  # Lines to print under the row.

    def figures(self, limits: Limits | None) -> dict[str, float | None]:
        """By their names in result files. None where there is no such figure."""
        time, work = self.microseconds, (self.flops, self.nbytes)
        figures = {
            "microseconds": time,
            "scaled_microseconds": time and limits and time * limits.clock_scale(*work),
            "limit_microseconds": time and limits and limits.microseconds(*work),
            "flops": self.flops or None,
            "bytes": self.nbytes or None,
            "tflops_per_s": self.flops / time / 1e6 if time and self.flops else None,
            "gb_per_s": self.nbytes / time / 1e3 if time and self.nbytes else None,
            "limit_tflops_per_s": limits and limits.flops / 1e12,
            "limit_gb_per_s": limits and limits.bytes_per_s / 1e9,
            "peak_bytes": self.peak_bytes,
            "error": self.error,
        }
        return {
            name: value if isinstance(value, int | float) and math.isfinite(value) else None
            for name, value in figures.items()
        }


def verdict(error: float, tolerance: float) -> Disposition:
    return "passed" if error < tolerance else "incorrect"
