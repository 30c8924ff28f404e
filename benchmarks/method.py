"""How a function is timed: CUDA graphs, rotating buffers and traces."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from benchmarks.command import Flags
from benchmarks.limits import require_memory
from benchmarks.result import NotSupportedError, Result, Value
from moe_jax._measure import rotation, timer, trial
from moe_jax._measure.rotation import MAX_COPIES, Reads


def define_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    flags.DEFINE_bool("cuda_graphs", True, "Let XLA capture the kernels in CUDA graphs.", **own)
    text = "Copies of the operands to rotate over. Default: enough for three times the L2 cache."
    flags.DEFINE_integer("buffers", None, text, lower_bound=1, upper_bound=MAX_COPIES, **own)
    flags.DEFINE_string("trace", None, "A folder for a profile of each row.", **own)
    flags.DEFINE_bool("breakdown", False, "Print each kernel's time under its row.", **own)
    flags.DEFINE_bool("dry_run", False, "List the rows, and run none.", **own)
    flags.DEFINE_integer("seed", 0, "Of all random data.", lower_bound=0, upper_bound=2**24, **own)


@dataclasses.dataclass(frozen=True)
class Method:
    cuda_graphs: bool = True
    buffers: int | None = None
    trace: Path | None = None
    breakdown: bool = False
    _traces: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))

    @classmethod
    def of(cls, options: Flags) -> "Method":
        trace = None if options.trace is None else Path(options.trace).expanduser()
        if trace is not None:
            trace.mkdir(parents=True, exist_ok=True)
        return cls(options.cuda_graphs, options.buffers, trace, options.breakdown)

    @property
    def settings(self) -> dict[str, Value]:
        """Those that change a time, as result files hold them."""
        return {"cuda_graphs": int(self.cuda_graphs), "buffers": self.buffers}

    def time(
        self,
        name: str,
        function: Callable[..., Any],
        x: Any,
        calls: Sequence[tuple[Any, ...]],
        *shared: Any,
        reads: Reads | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, timer.Timing]:
        """Runs `function(x, *call, *shared)` for each call, one after another in one program.

        XLA may do work that does not depend on `x` once for all the calls.
        Returns the last call's result, and the times of one call.
        """
        copies = self.buffers or (1 if reads is None else rotation.copies_for(reads, (x, shared)))
        if copies > 1:
            require_memory((copies - 1) * rotation.bytes_in((x, shared)))
        arguments = rotation.rotate(copies, x, calls, *shared)
        graphs = {} if self.cuda_graphs else {"xla_gpu_enable_command_buffer": ""}
        lowered = jax.jit(trial.in_sequence(function)).lower(*arguments)
        compiled = lowered.compile(graphs | (options or {}))
        if memory := compiled.memory_analysis():
            require_memory(memory.temp_size_in_bytes + memory.output_size_in_bytes)
        program = functools.partial(compiled, *arguments)
        timing = timer.measure(program)
        if self.trace is not None:
            folder = self.trace / f"{next(self._traces):04}-{re.sub(r'\W+', '_', name)}"
            with jax.profiler.trace(folder), jax.profiler.TraceAnnotation(name):
                jax.block_until_ready(program())
        return program()[-1], timing.per_call(len(arguments[1]))

    def attempt(self, row: Result, measure: Callable[[], Result], is_peer: bool = False) -> Result:
        """`row` names what is measured, and stands in for it if that cannot be done."""
        try:
            result = measure()
        except NotSupportedError as error:
            return dataclasses.replace(row, disposition="not_supported", reason=str(error))
        except Exception as error:  # One row's failure must not cost the others.
            # A peer that cannot run says nothing against moe-jax.
            disposition: Any = "not_run" if is_peer else "failed"
            return dataclasses.replace(row, disposition=disposition, reason=trial.first_line(error))
        lines = [f"{time:>11,.1f} µs  {kernel}" for kernel, time in result.by_kernel.items()]
        details = "\n".join(filter(None, [result.details, *lines * self.breakdown]))
        return dataclasses.replace(result, details=details)
