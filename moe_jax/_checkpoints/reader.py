"""Reading the layer's parameters from a block, one matrix at a time so that little else is held."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax._checkpoints.block import Block, Stored
from moe_jax._checkpoints.encodings.base import Encoding
from moe_jax._checkpoints.encodings.fp8 import input_scale_of
from moe_jax._checkpoints.tensors import DTYPES, FLOATS
from moe_jax._experts.weights import AXES
from moe_jax._quant.array import QuantizedArray
from moe_jax._quant.stacks import dequantize_array

_ALIGNMENT = 64  # On a CPU, JAX adopts an array that is aligned like this, and copies any other.

type Place = Callable[[Any], Any]  # Moves a pytree of host arrays to their devices.


@dataclasses.dataclass(frozen=True)
class Reader:
    block: Block
    encoding: Encoding | None
    num_experts: int

    def locate(self, parameter: str, shape: tuple[int, ...]) -> list[Stored]:
        """Where a parameter of `MoE` is: one entry for each routed expert, or else just one."""
        if parameter not in AXES:
            return [self._find(parameter, shape, None)]
        return [self._find(parameter, shape[1:], expert) for expert in range(self.num_experts)]

    def are_quantized(self, matrices: Sequence[Stored]) -> bool:
        """The tensors tell, since a quantised checkpoint may leave any layer out."""
        by_is_float = {matrix.is_float: matrix for matrix in matrices}
        if len(by_is_float) > 1:
            raise ValueError(
                f"{by_is_float[True].tensor('weight')} is not quantised, but "
                f"{self._name(by_is_float[False])} is. A layer's routed experts must all be in "
                "one format."
            )
        return False in by_is_float

    def read_quantized(
        self, experts: Sequence[Stored], peers: Sequence[Stored], place: Place
    ) -> QuantizedArray:
        """A static input scale is the largest among `peers`.

        vLLM and TensorRT-LLM do the same, so checkpoints are validated that way. An expert's own
        scale may come from a handful of calibration tokens, and saturate on others.
        """
        is_static = self.encoding is not None and self.encoding.format.input_scale
        input_scale: Any = max(map(input_scale_of, peers)) if is_static else None

        def read(matrix: Stored) -> QuantizedArray:
            return dataclasses.replace(self._decode(matrix), input_scale=input_scale)

        return stack_on_device(read, experts, place)

    def read_floats(
        self, pieces: Sequence[Stored], dtype: DTypeLike | None, place: Place
    ) -> jax.Array:
        """In Flax's order. Only routed experts can stay quantised, so others are dequantised."""
        first = pieces[0]
        if not first.is_float and len(first.shape) == 2:
            return jnp.asarray(dequantize_array(first.parameter, self._decode(first)), dtype)
        if dtype is None:
            stored = {DTYPES.get(piece.tensor("weight").dtype, np.float32) for piece in pieces}
            dtype = jnp.result_type(*stored)

        def read(piece: Stored) -> np.ndarray:
            return piece.read("weight", piece.shape, FLOATS).astype(dtype, copy=False).T

        return (
            jnp.asarray(read(first))
            if first.expert is None
            else stack_on_device(read, pieces, place)
        )

    def _decode(self, matrix: Stored) -> QuantizedArray:
        assert self.encoding is not None  # `undeclared_encoding` refuses codes without one.
        return self.encoding.read(matrix, self.encoding.format)

    def _find(self, parameter: str, shape: tuple[int, ...], expert: int | None) -> Stored:
        candidates = [
            Stored(self.block, layout, parameter, shape[::-1], expert, self.num_experts)
            for layout in self.block.family.layouts
            if parameter in layout.parameters
        ]
        found = [stored for stored in candidates if stored.has(*self._main_members)]
        if not found:
            raise self.block.weights.lacks([self._name(stored) for stored in candidates])
        if len(found) > 1:
            raise ValueError(
                f"{self.block.weights.catalogue} has both {' and '.join(map(self._name, found))}, "
                "which name the same weights. Keep one."
            )
        return found[0]

    @property
    def _main_members(self) -> tuple[str, ...]:
        return ("weight", self.encoding.codes) if self.encoding else ("weight",)

    def _name(self, stored: Stored) -> str:
        return self.block.prefix + stored.name_of(*self._main_members)


def stack_on_device[T](read: Callable[[T], Any], experts: Sequence[T], place: Place) -> Any:
    """Stacks the pytrees that `read` gives, holding only one of them at a time."""
    stacks: list[np.ndarray] = []
    for index, expert in enumerate(experts):
        leaves, structure = jax.tree.flatten(read(expert))
        stacks = stacks or [_aligned((len(experts), *leaf.shape), leaf.dtype) for leaf in leaves]
        for stack, leaf in zip(stacks, leaves, strict=True):
            stack[index] = leaf
    # Waiting frees the host's copy before the next stack is read.
    return jax.block_until_ready(place(jax.tree.unflatten(structure, stacks)))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
