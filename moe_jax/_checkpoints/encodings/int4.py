"""Checkpoints with 4-bit integer weights, eight to an int32."""

import functools

import numpy as np

from moe_jax._checkpoints.block import Stored
from moe_jax._checkpoints.encodings.base import Encoding, blocks_in, nibbles, pack
from moe_jax._checkpoints.tensors import FLOATS
from moe_jax._quant.array import QuantizedArray
from moe_jax._quant.format import WeightFormat

_PER_WORD = 8
_SYMMETRIC_ZERO = 8
_ONE_IN_EACH_NIBBLE = 0x11111111
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def compressed(weight_format: WeightFormat) -> Encoding:
    return Encoding(weight_format, "weight_packed", _read_compressed)


def gptq(weight_format: WeightFormat, *, is_v1: bool) -> Encoding:
    return Encoding(weight_format, "qweight", functools.partial(_read_gptq, is_v1=is_v1))


def awq(weight_format: WeightFormat) -> Encoding:
    return Encoding(weight_format, "qweight", _read_awq)


def _read_compressed(matrix: Stored, weight_format: WeightFormat) -> QuantizedArray:
    outputs, inputs = matrix.shape
    groups = _count_groups(matrix, "weight_g_idx", weight_format)
    words = matrix.read("weight_packed", (outputs, _words(inputs)), ["I32"])
    scales = matrix.scales("weight_scale", (outputs, groups), FLOATS).astype(np.float32)
    zero_points = None
    if weight_format.zero_point:
        zero_words = matrix.read("weight_zero_point", (_words(outputs), groups), ["I32"])
        zero_points = nibbles(zero_words.T, outputs).T
    matrix.ignore("weight_shape")
    return pack(weight_format, nibbles(words, inputs), scales, zero_points)


def _read_gptq(matrix: Stored, weight_format: WeightFormat, *, is_v1: bool) -> QuantizedArray:
    outputs, inputs = matrix.shape
    scales, zero_words = _scales_and_zero_words(matrix, weight_format)
    codes = nibbles(matrix.read("qweight", (_words(inputs), outputs), ["I32"]).T, inputs)
    # Version 1 subtracts from whole words, so a zero point of 0 borrows from its neighbour.
    zero_points = nibbles(zero_words + _ONE_IN_EACH_NIBBLE if is_v1 else zero_words, outputs).T
    if weight_format.zero_point:
        return pack(weight_format, codes, scales, zero_points)
    if (zero_points != _SYMMETRIC_ZERO).any():
        raise ValueError(
            f"{matrix.tensor('qzeros')} holds zero points other than {_SYMMETRIC_ZERO}, but "
            "config.json says sym. Check its sym and checkpoint_format."
        )
    return pack(weight_format, codes, scales)


def _read_awq(matrix: Stored, weight_format: WeightFormat) -> QuantizedArray:
    outputs, inputs = matrix.shape

    def unpack(words: np.ndarray) -> np.ndarray:
        shuffled = nibbles(words[..., None], _PER_WORD)
        return shuffled[..., _AWQ_NIBBLE_OF_COLUMN].reshape(len(words), -1)[:, :outputs].T

    scales, zero_words = _scales_and_zero_words(matrix, weight_format)
    words = matrix.read("qweight", (inputs, _words(outputs)), ["I32"])
    return pack(weight_format, unpack(words), scales, unpack(zero_words))


def _scales_and_zero_words(
    matrix: Stored, weight_format: WeightFormat
) -> tuple[np.ndarray, np.ndarray]:
    """What GPTQ and AWQ store alike."""
    outputs, _ = matrix.shape
    # Some writers give every layer a bias, of zeros where the model has none.
    if matrix.has("bias") and matrix.read("bias", (outputs,), FLOATS).any():
        raise ValueError(f"{matrix.tensor('bias')} is not zero, but this family has no such bias.")
    groups = _count_groups(matrix, "g_idx", weight_format)
    scales = matrix.scales("scales", (groups, outputs), FLOATS).T.astype(np.float32)
    return scales, matrix.read("qzeros", (groups, _words(outputs)), ["I32"])


def _count_groups(matrix: Stored, group_index: str, weight_format: WeightFormat) -> int:
    """Refuses a `group_index` whose groups are not runs of consecutive inputs."""
    _, inputs = matrix.shape
    size = weight_format.group_size if isinstance(weight_format.group_size, int) else inputs
    in_order = np.arange(inputs) // size
    if matrix.has(group_index) and (matrix.read(group_index, (inputs,), ["I32"]) != in_order).any():
        raise ValueError(
            f"{matrix.tensor(group_index)} describes reordered groups (desc_act or actorder), "
            f"which load_layer does not support: each group must be {size} consecutive inputs."
        )
    return blocks_in(inputs, size)


def _words(codes: int) -> int:
    return blocks_in(codes, _PER_WORD)
