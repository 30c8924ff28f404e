"""How a row is timed, and how fast the device could possibly be."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import _values as values
from benchmarks._flags import Flag, Options
from benchmarks._problems import devices
from benchmarks._problems.cards import CARDS
from benchmarks._problems.problem import dtype_of_rows, uses_fp8_cores
from benchmarks._results.result import OURS, Limits, Result
from benchmarks._running import allocator
from benchmarks._running.programs import Calls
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


class Method:
    def __init__(self, options: Options) -> None:
        self.options = options
        # The settings that change a time, as result files hold them.
        self.columns = {"cuda_graphs": int(options.cuda_graphs), "buffers": options.buffers}
        if options.trace is not None:
            options.trace.mkdir(parents=True, exist_ok=True)

    def calls(
        self,
        function: Callable[..., Any],
        reads: tuple[float, float] | None = None,
        compiler_options: Any = None,
        are_separate: bool = False,
    ) -> Calls:
        own = dict(compiler_options or {})
        if not self.options.cuda_graphs:
            own["xla_gpu_enable_command_buffer"] = ""
        return Calls(function, own, reads, self.options.buffers, are_separate)

    def time(self, name: str, calls: Calls, *operands: Any) -> tuple[Any, instruments.Timing]:
        """The last call's result and one call's times."""
        program, count = calls.bind(*operands)
        allocator.let_memory_settle()
        timing = instruments.time_program(program).per_call(count)
        if (traces := self.options.trace) is not None:
            number = 1 + len(list(traces.glob("[0-9]*-*")))  # Other processes add theirs too.
            folder = traces / f"{number:04}-{re.sub(r'\W+', '_', name)}"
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

    def limits(self, dtype_name: str, cards: int = 1, format_name: str = "") -> Limits | None:
        """For several GPUs, with no time lost between them. Virtual CPUs share one."""
        if self.options.dry_run:
            return None
        one = _device_limits(dtype_of_rows(dtype_name))
        if one.fp8_flops and uses_fp8_cores(format_name or dtype_name):
            one = one._replace(flops=one.fp8_flops)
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
def _device_limits(dtype: jnp.dtype) -> Limits:
    size, calls = 8192 if devices.has_gpu() else 512, instruments.CALLS
    left, *rights = (instruments.normal(seed, (size, size), dtype) for seed in range(calls + 1))
    multiply = jax.jit(lambda left, rights: [left @ right for right in rights])
    dense_flops = calls * 2 * size**3 / _seconds(multiply, left, rights)
    for card in CARDS.values():
        if card.device_kind == jax.local_devices()[0].device_kind and dtype.itemsize == 2:
            clock = dense_flops / card.flops
            return Limits(card.flops, card.bytes_per_s, dense_flops, clock, card.fp8_flops)
    data = jnp.ones((2**13, 2**13), jnp.float32)
    return Limits(
        dense_flops, data.nbytes / _seconds(jax.jit(lambda x: x.sum(1)), data), dense_flops
    )


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    return instruments.time_program(functools.partial(function, *arguments)).microseconds / 1e6
