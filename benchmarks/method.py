"""How a function is timed: CUDA graphs, rotating buffers and traces."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from absl import flags

from benchmarks.command import Flags
from benchmarks.limits import cache_bytes, require_memory
from benchmarks.result import NotSupportedError, Result
from moe_jax._measure import timer, trial

MAX_BUFFERS = 64


def define_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    flags.DEFINE_bool("cuda_graphs", True, "Let XLA capture the kernels in CUDA graphs.", **own)
    text = "Copies of the operands to rotate over. Default: enough for three times the L2 cache."
    flags.DEFINE_integer("buffers", None, text, lower_bound=1, upper_bound=MAX_BUFFERS, **own)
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

    def copies(self, nbytes: float) -> int:
        """For operands of which the calls read `nbytes` between them."""
        needed = math.ceil(3 * cache_bytes() / max(nbytes, 1))
        return self.buffers or min(max(needed, 1), MAX_BUFFERS)

    def time(
        self,
        name: str,
        function: Callable[..., Any],
        x: jax.Array,
        calls: Sequence[tuple[Any, ...]],
        *shared: Any,
        copies: int = 1,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, timer.Timing]:
        """Runs `function(x, *call, *shared)` for each call, one after another in one program.

        Returns the last call's result, and the times of one call.
        """
        xs = [x]
        if copies > 1:
            require_memory((copies - 1) * sum(a.nbytes for a in jax.tree.leaves((x, shared))))
            spares = (jax.tree.map(jnp.copy, (x, shared)) for _ in range(copies - 1))
            xs, rests = map(list, zip((x, shared), *spares, strict=True))
            repeated = list(calls) * math.ceil(copies / len(calls))
            calls = [(*call, *rests[i % copies]) for i, call in enumerate(repeated)]
            shared = ()
        graphs = {} if self.cuda_graphs else {"xla_gpu_enable_command_buffer": ""}
        lowered = jax.jit(trial.in_sequence(function)).lower(xs, calls, *shared)
        compiled = lowered.compile(graphs | (options or {}))
        if memory := compiled.memory_analysis():
            require_memory(memory.temp_size_in_bytes + memory.output_size_in_bytes)
        program = functools.partial(compiled, xs, calls, *shared)
        timing = timer.measure(program)
        if self.trace is not None:
            folder = self.trace / f"{next(self._traces):04}-{re.sub(r'\W+', '_', name)}"
            with jax.profiler.trace(folder), jax.profiler.TraceAnnotation(name):
                jax.block_until_ready(program())
        return program()[-1], timing.per_call(len(calls))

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
