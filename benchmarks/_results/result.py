"""One row of any command's output, and the limits that its time is set against."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

type Value = str | int | float | None
type Disposition = Literal[
    "passed", "incorrect", "failed", "not_verified", "not_supported", "invalid_problem", "not_run"
]

OURS = "moe_jax"
ROUTER = "router alone"


class NotSupportedError(Exception):
    """The problem is sound, but this implementation cannot do it."""


class Limits(NamedTuple):
    flops: float
    bytes_per_s: float
    dense_flops: float  # What a dense matmul reached in this run.
    # The dense matmul's rate over its usual one. None if the limits too come from this run.
    clock: float | None = None
    fp8_flops: float | None = None  # If that rate is known.

    def microseconds(self, flops: float, nbytes: float) -> float:
        return 1e6 * max(flops / self.flops, nbytes / self.bytes_per_s)

    def clock_scale(self, flops: float, nbytes: float) -> float:
        """Corrects a compute-bound time for the card's clock, which falls as it draws power."""
        is_compute_bound = flops / self.flops > nbytes / self.bytes_per_s
        return self.clock if self.clock and is_compute_bound else 1.0

    def __str__(self) -> str:
        origin = "nominal" if self.clock else "measured here"
        return (
            f"{self.flops / 1e12:,.4g} TFLOP/s and {self.bytes_per_s / 1e9:,.0f} GB/s ({origin}); "
            f"a dense matmul ran at {self.dense_flops / 1e12:.3g} TFLOP/s"
        )


class Result(NamedTuple):
    implementation: str
    disposition: Disposition = "not_run"
    reason: str = ""
    backend: str = ""
    tactic: str = ""
    microseconds: float | None = None
    error: float | None = None  # ‖result − reference‖ / ‖reference‖
    flops: float = 0
    nbytes: float = 0
    peak_bytes: int | None = None  # Of one call: its arguments, results and scratch.
    weight_bytes: int | None = None  # Of the whole module, as it is stored.
    format_error: float | None = None  # Of the output, against that of bfloat16 weights.
    by_kernel: Mapping[str, float] = {}  # Microseconds.
    launches: float | None = None  # Kernels and copies on a GPU, for each call.
    details: str = ""  # Lines to print under the row.
    is_peer: bool = False

    def judged(self, error: float, tolerance: float) -> "Result":
        return self._replace(
            disposition="passed" if error < tolerance else "incorrect", error=error
        )

    def stopped_by(self, error: Exception) -> "Result":
        # A peer that cannot run says nothing against moe-jax.
        disposition: Disposition = "not_run" if self.is_peer else "failed"
        if isinstance(error, NotSupportedError):
            disposition = "not_supported"
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        return self._replace(disposition=disposition, reason=reason)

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
            "weight_bytes": self.weight_bytes,
            "format_error": self.format_error,
            "launches": self.launches,
        }
        return {
            name: value if isinstance(value, int | float) and math.isfinite(value) else None
            for name, value in figures.items()
        }
