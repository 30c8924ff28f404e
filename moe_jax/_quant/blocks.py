"""Blocks of a matrix that share a scale. The last block along an axis may be short."""

import jax
import jax.numpy as jnp

type Block = tuple[int | None, int | None]  # None spans the whole axis.


def block_max(matrix: jax.Array, block: Block) -> jax.Array:
    """The largest value in each block, or zero if that is larger."""
    height, width = _sizes(block, matrix.shape)
    rows, columns = matrix.shape
    padded = jnp.pad(matrix, ((0, -rows % height), (0, -columns % width)))
    return padded.reshape(len(padded) // height, height, -1, width).max((1, 3), initial=0)


def spread(per_block: jax.Array, block: Block, shape: tuple[int, ...]) -> jax.Array:
    """Repeats each block's value over the block."""
    height, width = _sizes(block, shape)
    return per_block.repeat(height, 0).repeat(width, 1)[: shape[0], : shape[1]]


def _sizes(block: Block, shape: tuple[int, ...]) -> tuple[int, int]:
    return block[0] or shape[0], block[1] or shape[1]
