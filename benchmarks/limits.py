"""How fast a device could possibly be, and how much it can hold."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from moe_jax._measure import timer
from moe_jax._measure.rotation import free_bytes
from moe_jax._measure.trial import CALLS, normal

# Datasheet bandwidths. These cards sustain about `_HOPPER_FLOPS` in 16 bits, within their power.
_HOPPER_BYTES_PER_S = {"NVIDIA H100 80GB HBM3": 3.35e12, "NVIDIA H200": 4.8e12}
_HOPPER_FLOPS, _HOPPER_FP8_FLOPS = 750e12, 1400e12


@dataclasses.dataclass(frozen=True)
class Limits:
    flops: float
    bytes_per_s: float
    dense_flops: float  # What a dense matmul reached in this run.
    is_measured: bool  # Whether `flops` and `bytes_per_s` also come from this run.

    def microseconds(self, flops: float, nbytes: float) -> float:
        return 1e6 * max(flops / self.flops, nbytes / self.bytes_per_s)

    def clock_scale(self, flops: float, nbytes: float) -> float:
        """Corrects a compute-bound time for the card's clock, which falls as it draws power."""
        is_compute_bound = flops / self.flops > nbytes / self.bytes_per_s
        return (
            self.dense_flops / _HOPPER_FLOPS if is_compute_bound and not self.is_measured else 1.0
        )

    def __str__(self) -> str:
        origin = "measured here" if self.is_measured else "nominal"
        return (
            f"{self.flops / 1e12:.3g} TFLOP/s and {self.bytes_per_s / 1e9:,.0f} GB/s ({origin}); "
            f"a dense matmul ran at {self.dense_flops / 1e12:.3g} TFLOP/s"
        )


def find_limits(dtype: jnp.dtype, weight_format: str | None, devices: int = 1) -> Limits:
    """For several GPUs, with no time lost between them. Virtual CPUs share one."""
    limits = _of_one_device(dtype, weight_format in ("fp8", "fp8_static", "fp8_block"))
    count = devices if jax.default_backend() == "gpu" else 1
    return dataclasses.replace(
        limits, flops=limits.flops * count, bytes_per_s=limits.bytes_per_s * count
    )


@functools.cache
def _of_one_device(dtype: jnp.dtype, is_fp8: bool) -> Limits:
    size = 8192 if jax.default_backend() == "gpu" else 512
    left, *rights = (normal(seed, (size, size), dtype) for seed in range(CALLS + 1))
    multiply = jax.jit(lambda left, rights: [left @ right for right in rights])
    seconds = timer.measure(functools.partial(multiply, left, rights)).microseconds / 1e6
    dense_flops = CALLS * 2 * size**3 / seconds
    bandwidth = _HOPPER_BYTES_PER_S.get(jax.local_devices()[0].device_kind)
    if bandwidth and dtype.itemsize == 2:
        flops = _HOPPER_FP8_FLOPS if is_fp8 else _HOPPER_FLOPS
        return Limits(flops, bandwidth, dense_flops, is_measured=False)
    return Limits(dense_flops, _measure_bandwidth(), dense_flops, is_measured=True)


def _measure_bandwidth() -> float:
    data = jnp.ones((2**13, 2**13), jnp.float32)
    timing = timer.measure(functools.partial(jax.jit(lambda x: x.sum(1)), data))
    return data.nbytes / timing.microseconds * 1e6


def require_memory(nbytes: int) -> None:
    if nbytes > (free := free_bytes()):
        raise MemoryError(
            f"it needs {nbytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} are free"
        )
