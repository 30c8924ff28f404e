"""The packed layouts, a stored format: see docs/quantization.md.

Codes lie in blocks [blocks along K, N, one column's codes], so what a kernel needs for a step is
contiguous. Codes that are decoded in registers are also shuffled into the order in which wgmma's
register operand wants them.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

_WORDS = 8  # Per column of a block.


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A column's codes for `depth` inputs lie side by side, in order."""

    depth: int

    def pack(self, codes: jax.Array) -> jax.Array:
        """Takes codes [K, N], and fills the last block with zeros."""
        padded = jnp.pad(codes, ((0, -len(codes) % self.depth), (0, 0)))
        return padded.reshape(-1, self.depth, codes.shape[1]).mT

    def unpack(self, blocks: jax.Array) -> jax.Array:
        return blocks.mT.reshape(-1, blocks.shape[1])


@dataclasses.dataclass(frozen=True)
class Words:
    """A column of a block is 8 uint32 words, each with two halves of a few slots.

    Slot j of word 2t + h holds input 16j + 8h + 2t in its low half, and the next input in its high
    half. `bits[j][b]` is where bit b of slot j's code lies in a half.
    """

    bits: tuple[tuple[int, ...], ...]

    @property
    def depth(self) -> int:
        return 2 * _WORDS * len(self.bits)

    def pack(self, codes: jax.Array) -> jax.Array:
        blocks = Blocks(self.depth).pack(codes).astype(jnp.uint32)
        inputs = blocks.reshape(*blocks.shape[:2], -1, 2, 4, 2)  # j, h, t, half
        moved = sum(((inputs >> b) & 1) << at for b, at in self._bit_positions())
        return jnp.sum(moved, (2, 5), dtype=jnp.uint32).mT.reshape(*blocks.shape[:2], _WORDS)

    def unpack(self, blocks: jax.Array) -> jax.Array:
        words = blocks.reshape(*blocks.shape[:2], 1, 4, 2).mT[..., None]
        inputs = sum(((words >> at) & 1) << b for b, at in self._bit_positions())
        codes = jnp.asarray(inputs, jnp.uint8).reshape(*blocks.shape[:2], self.depth)
        return Blocks(self.depth).unpack(codes)

    def _bit_positions(self) -> list[tuple[int, np.ndarray]]:
        """For each bit of a code, its place in a word, by [j, 1, 1, half]."""
        places = np.array(self.bits).T[:, :, None, None, None] + np.array([0, 16])
        return list(enumerate(places.astype(np.uint32)))


def _in_order(width: int) -> Words:
    return Words(tuple(tuple(range(first, first + width)) for first in range(0, 16, width)))


type Packing = Blocks | Words

FP8_PACKING, INT8_PACKING, INT4_PACKING = Blocks(128), _in_order(8), _in_order(4)
# An e2m1 code with its sign in bit 15 and its magnitude in bits 8 to 6 is a bfloat16, times 2⁻¹²⁶.
# Slot 0 is already there, slots 1 and 2 are one shift away, and slot 3 takes the bits left over.
E2M1_PACKING = Words(((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14)))
