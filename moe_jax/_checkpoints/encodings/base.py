"""What the encodings have in common."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from moe_jax._checkpoints.stored import Stored
from moe_jax._quant.array import QuantizedArray, pack_matrix
from moe_jax._quant.format import WeightFormat
from moe_jax._quant.schemes import Parts

_pack_matrix = jax.jit(pack_matrix, static_argnums=1)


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


def pack(weight_format: WeightFormat, *parts: np.ndarray | np.generic | None) -> QuantizedArray:
    """Packs the fields of `Parts`, which here are on the host."""
    return _pack_matrix(Parts(*jax.device_put(parts)), weight_format)


def nibbles(words: np.ndarray, count: int) -> np.ndarray:
    """The first `count` 4-bit codes along the last axis, each word's lowest first."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1)
    return codes.reshape(*words.shape[:-1], -1)[..., :count]


def blocks_in(size: int, block_size: int) -> int:
    return -(-size // block_size)
