"""Checks and times the whole module at one token count."""

import functools
import math
from typing import Any

import jax

from benchmarks._problems.block import Block
from benchmarks._problems.layer import Entry
from benchmarks._problems.stack import Stack
from benchmarks._results.result import Result
from benchmarks._running.method import Method
from benchmarks._running.programs import Calls, Program
from moe_jax._benchmarking import instruments

_NEAR_TIES = 0.002  # The share of tokens, rounded up, that may choose unlike the reference.


class BlockCase:
    """Each call has its own tokens, and so its own routing."""

    def __init__(self, entry: Entry, tokens: int, method: Method) -> None:
        self.entry, self.tokens, self.method = entry, tokens, method
        self._seed = entry.workload.seed
        self._draw = Program(self._make_operands)
        self._errors = Program(self._make_errors, instruments.RUN_ONCE)

    def prepare(self, *_: Any) -> None:
        cotangent, calls, layer = self._draw.prepare(self._seed)
        actual = self._calls.prepare(cotangent, calls, layer)
        self._errors.prepare(self._seed, actual, cotangent, *calls[-1], layer)

    def ours(self, row: Result, _: Any) -> Result:
        block, tokens = self._block, self.tokens
        weight_bytes, blocks = instruments.bytes_in(block.shapes), block.module.blocks
        if not self.entry.is_on_mesh:  # Before a compilation that may be long.
            instruments.require_memory(blocks * weight_bytes)
        cotangent, calls, layer = operands = self._draw(self._seed)
        name, batches = f"{row.implementation} at {tokens} tokens", block.module.micro_batches
        actual, timing = self.method.time(name, self._calls, *operands)
        errors = self._errors(self._seed, actual, cotangent, *calls[-1], layer)
        error, disputes, format_error = jax.tree.map(float, errors)
        row = row.judged(error, block.workload.in_library.tolerance)
        if disputes > math.ceil(_NEAR_TIES * tokens * batches):
            reason = f"{disputes:,.0f} tokens chose other experts than the reference"
            row = row._replace(disposition="incorrect", reason=reason)
        return row._replace(
            flops=block.flops(tokens),
            nbytes=block.active_bytes(tokens),
            peak_bytes=self._calls.peak_bytes(*operands),
            weight_bytes=weight_bytes,
            format_error=format_error,
            **timing.per_call(batches * blocks)._asdict(),
        )

    @functools.cached_property
    def _block(self) -> Block:
        block = Block(self.entry.placed, self.method.options.backend)
        return Stack(block.workload, block.backend) if block.module.blocks > 1 else block

    @functools.cached_property
    def _calls(self) -> Calls:
        # Every call reads the router and the shared expert, so only copies keep those out of L2.
        reads = sum(self._block.bytes_read(array, self.tokens) for array in self._block.arrays)
        reads *= self._block.module.blocks
        return self.method.calls(self._block.step, (reads, reads), are_separate=True)

    def _make_operands(self, seed: jax.Array) -> tuple[Any, list[Any], Any]:
        block, count = self._block, self.entry.calls_that_fit(instruments.CALLS)
        cotangent, *xs = block.make_tokens(seed, self.tokens, 1 + count)
        calls, layer = [(x,) for x in xs], block.make_weights(seed)
        return cotangent if block.workload.is_training else None, calls, layer

    def _make_errors(self, seed: jax.Array, actual: Any, *operands: Any) -> Any:
        """Against the reference, in the choice of experts, and against bfloat16 weights."""
        block, format_error = self._block, None
        error, disputes = block.check(actual, *operands)
        if self.entry.shows_format_error:
            outputs = block.outputs_beside_bfloat16(seed, *operands[1:])
            format_error = instruments.largest_error(*outputs)
        return error, disputes, format_error
