"""How a row is timed, and how fast the device could possibly be."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import _values as values
from benchmarks._flags import Flag, Options
from benchmarks._problems import devices
from benchmarks._problems.problem import dtype_of_rows
from benchmarks._results.result import OURS, Limits, Result
from moe_jax._benchmarking import instruments

FLAGS = {
    "backend": Flag("auto", "moe-jax's back end.", values.word(instruments.BACKENDS)),
    "cuda_graphs": Flag(True, "Let XLA capture the kernels in CUDA graphs."),
    "buffers": Flag(
        None,
        "Copies of the operands to rotate over. Default: enough for three times the L2 cache.",
        values.whole(1, instruments.MAX_BUFFERS),
    ),
    "trace": Flag(None, "A folder for a profile of each row.", values.path),
    "breakdown": Flag(False, "Print each kernel's time under its row."),
    "dry_run": Flag(False, "List the rows, and run none."),
    "seed": Flag("0", "Of all random data.", values.whole(0, 2**24)),
}
# Datasheet bandwidths. These cards sustain about `_HOPPER_FLOPS` in 16 bits, within their power.
_HOPPER_BYTES_PER_S = {"NVIDIA H100 80GB HBM3": 3.35e12, "NVIDIA H200": 4.8e12}
_HOPPER_FLOPS, _HOPPER_FP8_FLOPS = 750e12, 1400e12


class Method:
    def __init__(self, options: Options) -> None:
        self.options, self._traces = options, itertools.count(1)
        # The settings that change a time, as result files hold them.
        self.columns = {"cuda_graphs": int(options.cuda_graphs), "buffers": options.buffers}
        if options.trace is not None:
            options.trace.mkdir(parents=True, exist_ok=True)

    def time(
        self, name: str, *arguments: Any, reads: Any = None, compiler_options: Any = None
    ) -> tuple[Any, instruments.Timing]:
        """The last call's result and one call's times. `time_calls` explains the arguments."""
        options, own = self.options, dict(compiler_options or {})
        if not options.cuda_graphs:
            own["xla_gpu_enable_command_buffer"] = ""
        program, timing = instruments.time_calls(reads, options.buffers, own, *arguments)
        if options.trace is not None:
            folder = options.trace / f"{next(self._traces):04}-{re.sub(r'\W+', '_', name)}"
            with jax.profiler.trace(folder), jax.profiler.TraceAnnotation(name):
                jax.block_until_ready(program())
        return program()[-1], timing

    def attempt(self, row: Result, measure: Callable[..., Result], *arguments: Any) -> Result:
        if self.options.dry_run:
            return row
        result = attempt(row, measure, *arguments)
        lines = [f"{time:>11,.1f} µs  {kernel}" for kernel, time in result.by_kernel.items()]
        details = filter(None, [result.details, *lines * self.options.breakdown])
        return result._replace(details="\n".join(details))

    def limits(self, dtype_name: str, cards: int = 1) -> Limits | None:
        """For several GPUs, with no time lost between them. Virtual CPUs share one."""
        if self.options.dry_run:
            return None
        one = _device_limits(dtype_of_rows(dtype_name), dtype_name.startswith("fp8"))
        count = cards if devices.has_gpu() else 1
        return one._replace(flops=one.flops * count, bytes_per_s=one.bytes_per_s * count)


def attempt(row: Result, measure: Callable[..., Result], *arguments: Any) -> Result:
    """`measure(row, *arguments)`, unless the row already has a reason not to run."""
    try:
        return row if row.reason else measure(row, *arguments)
    except Exception as error:  # One row's failure must not cost the others.
        return row.stopped_by(error)


def our_row(variant: instruments.Variant) -> Result:
    """As it stands before it has run."""
    disposition: Any = "not_supported" if variant.obstacle else "not_run"
    return Result(OURS, disposition, variant.obstacle, variant.backend, variant.tactic)


@functools.cache
def _device_limits(dtype: jnp.dtype, is_fp8: bool) -> Limits:
    size, calls = 8192 if devices.has_gpu() else 512, instruments.CALLS
    left, *rights = (instruments.normal(seed, (size, size), dtype) for seed in range(calls + 1))
    multiply = jax.jit(lambda left, rights: [left @ right for right in rights])
    dense_flops = calls * 2 * size**3 / _seconds(multiply, left, rights)
    bandwidth = _HOPPER_BYTES_PER_S.get(jax.local_devices()[0].device_kind)
    if bandwidth and dtype.itemsize == 2:
        flops = _HOPPER_FP8_FLOPS if is_fp8 else _HOPPER_FLOPS
        return Limits(flops, bandwidth, dense_flops, clock=dense_flops / _HOPPER_FLOPS)
    data = jnp.ones((2**13, 2**13), jnp.float32)
    return Limits(
        dense_flops, data.nbytes / _seconds(jax.jit(lambda x: x.sum(1)), data), dense_flops
    )


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    return instruments.time_program(functools.partial(function, *arguments)).microseconds / 1e6
