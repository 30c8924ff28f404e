"""The packed layouts, a stored format: see docs/quantization.md.

Each output column's codes are contiguous, as 8-bit wgmma needs. Codes that are decoded in
registers are also shuffled, within each 16 bytes, into the order in which wgmma's register operand
wants them: of a run's inputs, word t holds inputs 8j + 2t in its low half and 8j + 2t + 1 in its
high half, for each slot j.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

_WORDS_PER_RUN = 4


@dataclasses.dataclass(frozen=True)
class Packing:
    """`bits[j][b]` is where bit b of slot j's code lies in a half word."""

    bits: tuple[tuple[int, ...], ...]

    @property
    def codes_per_word(self) -> int:
        return 2 * len(self.bits)

    def pack(self, codes: jax.Array) -> jax.Array:
        """Unsigned codes [K, N] to uint32 [N, words]. K is padded to whole runs."""
        padding = -len(codes) % (_WORDS_PER_RUN * self.codes_per_word)
        padded = jnp.pad(codes.T, ((0, 0), (0, padding)))
        runs = padded.reshape(len(padded), -1, len(self.bits), _WORDS_PER_RUN, 2).astype(jnp.uint32)
        moved = sum(((runs >> b) & 1) << at for b, at in self._bit_positions())
        return jnp.sum(moved, (2, 4), dtype=jnp.uint32).reshape(len(padded), -1)

    def unpack(self, words: jax.Array) -> jax.Array:
        runs = words.reshape(len(words), -1, 1, _WORDS_PER_RUN, 1)
        codes = sum(((runs >> at) & 1) << b for b, at in self._bit_positions())
        return jnp.asarray(codes, jnp.uint8).reshape(len(words), -1).T

    def _bit_positions(self) -> list[tuple[int, np.ndarray]]:
        """For each bit of a code, its place in a word, by [slot, 1, half]."""
        places = np.array(self.bits).T[:, :, None, None] + np.array([0, 16])
        return list(enumerate(places.astype(np.uint32)))


def _in_order(width: int) -> Packing:
    return Packing(tuple(tuple(range(first, first + width)) for first in range(0, 16, width)))


INT8_PACKING, INT4_PACKING = _in_order(8), _in_order(4)
# An e2m1 code with its sign in bit 15 and its magnitude in bits 8 to 6 is a bfloat16, times 2⁻¹²⁶.
# Slot 0 is already there, slots 1 and 2 are one shift away, and slot 3 takes the bits left over.
E2M1_PACKING = Packing(((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14)))
