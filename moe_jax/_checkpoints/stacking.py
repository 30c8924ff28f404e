"""Stacking experts with no second copy of them in host memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

_ALIGNMENT = 64  # On a CPU, JAX adopts an array that is aligned like this, and copies any other.

type Place = Callable[[Any], Any]  # Moves a pytree of host arrays to their devices.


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
