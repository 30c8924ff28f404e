"""Which part of a parameter this process holds, and how that gets to its devices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from moe_jax._checkpoints.tensors import Box
from moe_jax._experts.weights import AXES
from moe_jax._parallel.layout import Layout
from moe_jax._quant.array import QuantizedArray, abstract_matrix

_ALIGNMENT = 64  # On a CPU, JAX adopts an array that is aligned like this, and copies any other.
_WHOLE_BLOCKS = 128  # Every format's blocks, groups and words divide this.


@dataclasses.dataclass(frozen=True)
class Share:
    """One process's share of a parameter.

    Attributes:
      experts: Its routed experts, in order. Any other parameter counts as a single one.
      window: Its part of each.
    """

    layout: Layout | None
    name: str
    shape: tuple[int, ...]
    experts: Sequence[int]
    window: Box

    @classmethod
    def of(
        cls, layout: Layout | None, name: str, shape: tuple[int, ...], is_quantized: bool = False
    ) -> "Share":
        boxes = [tuple(map(range, shape))]
        if layout:
            indices = _sharding(layout, layout.specs(name, None)).addressable_devices_indices_map
            own = [_as_box(index, shape) for index in indices(shape).values()]
            boxes = own or [(range(1), *boxes[0][1:])]  # With no device, it only needs the dtype.
        experts = sorted({e for box in boxes for e in box[0]}) if name in AXES else [0]
        unit = _WHOLE_BLOCKS if is_quantized else 1
        window = tuple(
            range(
                min(side.start for side in sides) // unit * unit,
                min(size, math.ceil(max(side.stop for side in sides) / unit) * unit),
            )
            for size, sides in zip(shape, zip(*boxes, strict=True), strict=True)
        )
        return cls(layout, name, shape, experts, window[name in AXES :])

    def place(self, read: Callable[[int], Any]) -> Any:
        """`read` gives an expert's window, as an array or a `QuantizedArray`."""
        own = _stacked(read, self.experts) if self.name in AXES else read(0)
        # Waiting frees the host's copy before the next parameter is read.
        return jax.block_until_ready(self._spread(own) if self.layout else jax.device_put(own))

    def _spread(self, own: Any) -> Any:
        assert self.layout is not None
        specs = self.layout.specs(self.name, own)
        if not isinstance(own, QuantizedArray):
            return self._leaf(own, specs, self.shape, [side.stop for side in self.window])
        # Where a window ends in each leaf, is the leaf's shape for a matrix that ends there.
        stack, whole = self.shape[:-2], abstract_matrix(self.shape[-2:], own.format)
        so_far = abstract_matrix(tuple(side.stop for side in self.window), own.format)
        own, specs = (dataclasses.replace(each, padding=whole.padding) for each in (own, specs))
        return jax.tree.map(
            lambda leaf, spec, a, b: self._leaf(leaf, spec, stack + a.shape, b.shape),
            *(own, specs, whole, dataclasses.replace(so_far, padding=whole.padding)),
        )

    def _leaf(
        self, own: np.ndarray, spec: jax.P, shape: tuple[int, ...], ends: Sequence[int]
    ) -> jax.Array:
        def part(index: Any) -> np.ndarray:
            box, skipped = _as_box(index, shape), self.name in AXES
            starts = [end - size for end, size in zip(ends, own.shape[skipped:], strict=True)]
            if skipped:
                starts.insert(0, box[0].start - self.experts.index(box[0].start))
            return own[
                *(slice(s.start - by, s.stop - by) for s, by in zip(box, starts, strict=True))
            ]

        assert self.layout is not None
        return jax.make_array_from_callback(shape, _sharding(self.layout, spec), part, own.dtype)


def _sharding(layout: Layout, spec: jax.P) -> jax.NamedSharding:
    return jax.NamedSharding(layout.parallel.mesh or jax.sharding.get_mesh(), spec)


def _as_box(index: Any, shape: tuple[int, ...]) -> Box:
    return tuple(range(size)[side] for side, size in zip(index, shape, strict=True))


def _stacked(read: Callable[[int], Any], experts: Sequence[int]) -> Any:
    """Stacks the pytrees that `read` gives, holding only one of them at a time."""
    stacks: list[np.ndarray] = []
    for index, expert in enumerate(experts):
        leaves, structure = jax.tree.flatten(read(expert))
        stacks = stacks or [_aligned((len(experts), *leaf.shape), leaf.dtype) for leaf in leaves]
        for stack, leaf in zip(stacks, leaves, strict=True):
            stack[index] = leaf
    return jax.tree.unflatten(structure, stacks)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
