"""How a tensor spells one kind of value, such as a matrix's codes or scales, in both directions."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from moe_jax._checkpoints.tensors import FLOATS


class Meaning(NamedTuple):
    decode: Callable[[np.ndarray], np.ndarray]
    encode: Callable[[np.ndarray, np.dtype], np.ndarray]  # Into the dtype that the tensor has.


def as_float32(stored: np.ndarray) -> np.ndarray:
    """A byte is a power of two, as in e8m0."""
    floats = stored.view(jnp.float8_e8m0fnu) if stored.dtype == np.uint8 else stored
    return floats.astype(np.float32)


def _from_float32(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values.astype(jnp.float8_e8m0fnu if dtype == np.uint8 else dtype).view(dtype)


AS_STORED = Meaning(lambda stored: stored, lambda values, dtype: values.astype(dtype))
FLOAT32 = Meaning(as_float32, _from_float32)
RECIPROCAL = Meaning(lambda stored: 1 / as_float32(stored), lambda v, dtype: (1 / v).astype(dtype))
BYTES = Meaning(lambda stored: stored.view(np.uint8), lambda values, dtype: values.view(dtype))
SIGNED = Meaning(lambda stored: stored.view(np.uint8) ^ 128, lambda v, dtype: (v ^ 128).view(dtype))


@dataclasses.dataclass(frozen=True)
class Packing:
    """Several unsigned codes in each word, by default with the first in the lowest bits.

    Attributes:
      bits: Of a code: 2, 4 or 8.
      axis: Along which they are neighbours: 0 for the outputs, or 1 for the inputs.
      word_bytes: Of the tensor's dtype.
      order: For each code, its place in the word.
      is_less_one: Whether 1 was taken off every code by a subtraction on the whole word, so that a
        code of 0 borrows from its neighbour.
    """

    bits: int
    axis: int
    word_bytes: int = 4
    order: tuple[int, ...] | None = None
    is_less_one: bool = False

    @property
    def per_word(self) -> int:
        return 8 * self.word_bytes // self.bits

    def unpack(self, words: np.ndarray) -> np.ndarray:
        words = np.ascontiguousarray(words.swapaxes(self.axis, 1)).view(f"<u{self.word_bytes}")
        octets = (words + self._ones if self.is_less_one else words).view(np.uint8)
        parts = [(octets >> shift) & (2**self.bits - 1) for shift in range(0, 8, self.bits)]
        codes = np.stack(parts, axis=-1).reshape(*words.shape, self.per_word)
        codes = codes[..., self.order] if self.order else codes
        return codes.reshape(len(words), -1).swapaxes(self.axis, 1)

    def pack(self, codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
        codes = codes.swapaxes(self.axis, 1)
        by_word = codes.reshape(len(codes), -1, self.per_word)
        words = np.zeros(by_word.shape[:2], f"<u{self.word_bytes}")
        for i, place in enumerate(self.order or range(self.per_word)):
            words |= by_word[..., i].astype(words.dtype) << place * self.bits
        return (
            (words - self._ones if self.is_less_one else words).view(dtype).swapaxes(self.axis, 1)
        )

    @property
    def _ones(self) -> int:
        return sum(1 << place * self.bits for place in range(self.per_word))


@dataclasses.dataclass(frozen=True)
class Member:
    """One of the tensors that make up a matrix.

    Attributes:
      names: What it may be called as a member of a PyTorch linear layer.
      dtypes: What it may be stored as.
      block: How many outputs and inputs share one value. None is all of them.
      meaning: Turns what is stored into the values that a `WeightFormat` holds.
      packing: How several values share a word, if they do.
      is_input_major: Its order, if that does not follow the matrix's `Layout`.
      last_axis: The length of a further axis, if it has one, into which its rows are cut.
    """

    names: tuple[str, ...]
    dtypes: tuple[str, ...]
    block: tuple[int | None, int | None] = 1, 1
    meaning: Meaning = AS_STORED
    packing: Packing | None = None
    is_input_major: bool | None = None
    last_axis: int | None = None


def factor(*names: str, meaning: Meaning = FLOAT32) -> Member:
    """One positive number for the whole matrix."""
    return Member(names, FLOATS, (None, None), meaning)


PLAIN = Member(("weight",), FLOATS)
INDICES = Member(("weight",), ("I64", "I32"))
