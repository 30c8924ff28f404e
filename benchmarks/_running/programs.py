"""Programs that can be compiled from shapes, before their operands take any memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from moe_jax._benchmarking import instruments


class Program:
    """It is compiled once: by `prepare`, or else for the arguments of its first call."""

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any] | None = None
    ) -> None:
        self._function, self._options = function, dict(options or {})
        self._compiled: jax.stages.Compiled | Exception | None = None

    def compile(self, *arguments: Any) -> jax.stages.Compiled:
        if self._compiled is None:
            try:
                self._compiled = jax.jit(self._function).lower(*arguments).compile(self._options)
            except Exception as error:  # A second try would take as long, and fail again.
                self._compiled = error
        if isinstance(self._compiled, Exception):
            raise self._compiled
        return self._compiled

    def prepare(self, *arguments: Any) -> Any:
        """Takes arrays or their shapes, and gives the shapes of the results."""
        return jax.tree.map(_shape_of, self.compile(*arguments).out_info)

    def bind(self, *arguments: Any) -> Callable[[], Any]:
        """Raises `MemoryError` if it would not fit."""
        compiled = self.compile(*arguments)
        if memory := compiled.memory_analysis():
            instruments.require_memory(memory.temp_size_in_bytes + memory.output_size_in_bytes)
        return functools.partial(compiled, *arguments)

    def __call__(self, *arguments: Any) -> Any:
        return self.bind(*arguments)()


class Calls:
    """One program that runs `function(x, *call, *shared)` for each call.

    XLA may do work that does not depend on `x` once for all the calls, unless `are_separate`.
    `reads` is the bytes that each call and that any call reads, from which the number of copies
    of `x` and `shared` follows if `buffers` is None.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        reads: tuple[float, float] | None,
        buffers: int | None,
        are_separate: bool,
    ) -> None:
        # The `jit` spares Python from tracing each call anew.
        self._function = function = jax.jit(function) if are_separate else function
        self._are_separate = are_separate
        self._reads, self._copies = reads, buffers
        each = functools.partial(_unpacked, function) if are_separate else function
        self._program = Program(instruments.in_sequence(each), options)

    def prepare(self, *operands: Any) -> Any:
        """Takes x, the calls and the shared operands, or shapes. Gives one result's shapes."""
        arrange = functools.partial(self._arrange, self.copies_of(*operands))
        return self._program.prepare(*jax.eval_shape(arrange, *operands))[-1]

    def bind(self, x: Any, calls: Sequence[Any], *shared: Any) -> tuple[Callable[[], Any], int]:
        """The program with its operands, and the number of calls in it."""
        if (copies := self.copies_of(x, calls, *shared)) > 1:
            instruments.require_memory((copies - 1) * instruments.bytes_in((x, shared)))
        arguments = self._arrange(copies, x, calls, *shared)
        return self._program.bind(*arguments), len(arguments[1])

    def peak_bytes(self, x: Any, calls: Sequence[Any], *shared: Any) -> int | None:
        """One call's arguments, results and scratch on a device, once it has been compiled."""
        # On a GPU the last call runs alone, with all other results held, so the program's scratch
        # is that of one call. A CPU may overlap them.
        compiled, arguments = self._program.compile(), (x, *calls[-1], *shared)
        count = len(compiled.out_info)
        if jax.default_backend() != "gpu":
            compiled, count = Program(self._function).compile(*arguments), 1
        if (memory := compiled.memory_analysis()) is None:
            return None
        held = sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(arguments))
        return held + memory.output_size_in_bytes // count + memory.temp_size_in_bytes

    def copies_of(self, x: Any, _: Sequence[Any], *shared: Any) -> int:
        if self._copies is None:
            self._copies = instruments.copies_for(self._reads, (x, shared)) if self._reads else 1
        return self._copies

    def _arrange(self, copies: int, *operands: Any) -> tuple[Any, ...]:
        xs, calls, *shared = instruments.rotate(copies, *operands)
        if not self._are_separate:
            return xs, calls, *shared
        # XLA cannot know that two arguments are one buffer, so every call must cast and round
        # its own weights. In x's place, they also wait at the barrier that ends the call before.
        whole = [(xs[index % copies], *call, *shared) for index, call in enumerate(calls)]
        return whole, [()] * len(calls)


def _unpacked(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return function(*operands)


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
