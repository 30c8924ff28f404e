"""Checkpoints with e4m3 weights."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from moe_jax._checkpoints.block import Stored
from moe_jax._checkpoints.encodings.base import Encoding, blocks_in, pack
from moe_jax._checkpoints.tensors import FLOATS
from moe_jax._quant.array import QuantizedArray
from moe_jax._quant.format import WeightFormat

BLOCK = 128
_SCALE = "weight_scale_inv", "weight_scale"  # Both multiply the codes, despite the first's name.


def _codes(matrix: Stored) -> np.ndarray:
    return matrix.read("weight", matrix.shape, ["F8_E4M3"])


def _read_dynamic(matrix: Stored, weight_format: WeightFormat) -> QuantizedArray:
    return pack(weight_format, _codes(matrix), np.full((1, 1), matrix.factor(*_SCALE)))


def input_scale_of(matrix: Stored) -> np.float32:
    return matrix.factor("input_scale", "activation_scale")


def _read_static(matrix: Stored, weight_format: WeightFormat) -> QuantizedArray:
    input_scale = jnp.asarray(input_scale_of(matrix))
    return dataclasses.replace(_read_dynamic(matrix, weight_format), input_scale=input_scale)


def _read_blocks(matrix: Stored, weight_format: WeightFormat) -> QuantizedArray:
    outputs, inputs = matrix.shape
    layout = matrix.layout
    if layout.is_input_major or (len(layout.parameters) > 1 and outputs % BLOCK):
        raise ValueError(
            f"{matrix.tensor('weight')} fuses the experts in a way that load_layer does not "
            f"support with fp8 blocks. It takes [E, 2I, H] with I a multiple of {BLOCK}, or a "
            "tensor for each expert."
        )
    member = next(filter(matrix.has, _SCALE), _SCALE[0])
    shape = blocks_in(outputs, BLOCK), blocks_in(inputs, BLOCK)
    scales = matrix.scales(member, shape, [*FLOATS, "F8_E8M0"])
    return pack(weight_format, _codes(matrix), scales.astype(np.float32))


DYNAMIC = Encoding(WeightFormat("fp8"), "weight", _read_dynamic)
STATIC = Encoding(WeightFormat("fp8", input_scale=True), "weight", _read_static)
BLOCKS = Encoding(WeightFormat("fp8_block"), "weight", _read_blocks)
