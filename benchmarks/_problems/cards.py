"""The cards whose rates are known without running on them."""

from typing import NamedTuple

from benchmarks._problems.problem import dtype_of_rows, uses_fp8_cores
from benchmarks._results.result import Limits


class Card(NamedTuple):
    nbytes: float
    bytes_per_s: float
    flops: float  # In 16 bits.
    fp8_flops: float
    # What JAX calls it, if its rates are those that it sustains rather than its datasheet's.
    device_kind: str = ""

    def limits(self, format_name: str) -> Limits:
        is_tf32 = dtype_of_rows(format_name).itemsize == 4
        flops = self.fp8_flops if uses_fp8_cores(format_name) else self.flops / (1 + is_tf32)
        return Limits(flops, self.bytes_per_s, dense_flops=self.flops)


CARDS = {
    "h100": Card(80e9, 3.35e12, 750e12, 1400e12, "NVIDIA H100 80GB HBM3"),
    "h200": Card(141e9, 4.8e12, 750e12, 1400e12, "NVIDIA H200"),
    "b200": Card(180e9, 8e12, 2250e12, 4500e12),
    "a100-80gb": Card(80e9, 2.039e12, 312e12, 312e12),  # It has no fp8 cores.
    "a100-40gb": Card(40e9, 1.555e12, 312e12, 312e12),
    "l40s": Card(48e9, 0.864e12, 362e12, 733e12),
}
