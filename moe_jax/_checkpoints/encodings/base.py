"""What the encodings have in common."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from moe_jax._checkpoints.block import Stored
from moe_jax._quant.array import QuantizedArray, pack_matrix
from moe_jax._quant.format import WeightFormat
from moe_jax._quant.schemes import Parts


@dataclasses.dataclass(frozen=True)
class Encoding:
    """One kind of quantised checkpoint.

    Attributes:
      format: The format that holds its codes and scales.
      codes: The member that has a matrix's codes.
      read: Reads a matrix into that format.
    """

    format: WeightFormat
    codes: str
    read: Callable[[Stored, WeightFormat], QuantizedArray]


@functools.partial(jax.jit, static_argnums=0)
def pack(
    weight_format: WeightFormat,
    codes: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array | None = None,
    global_scale: jax.Array | None = None,
) -> QuantizedArray:
    """Takes its arrays with the outputs first, as most checkpoints have them."""
    zero_points = None if zero_points is None else zero_points.T
    return pack_matrix(Parts(codes.T, scales.T, zero_points, global_scale), weight_format)


def nibbles(words: np.ndarray, count: int) -> np.ndarray:
    """The first `count` 4-bit codes along the last axis, each word's lowest first."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1)
    return codes.reshape(*words.shape[:-1], -1)[..., :count]


def blocks_in(size: int, block_size: int) -> int:
    return -(-size // block_size)
