"""Checkpoints with e2m1 weights."""

import dataclasses

import numpy as np

from moe_jax._checkpoints.block import Stored
from moe_jax._checkpoints.encodings.base import Encoding, blocks_in, nibbles, pack
from moe_jax._quant.array import QuantizedArray
from moe_jax._quant.format import WeightFormat

NVFP4_GROUP, _MX_GROUP = 16, 32
_E8M0_NAN = 255


def _read_gpt_oss(matrix: Stored, weight_format: WeightFormat) -> QuantizedArray:
    # Quantised, the experts have their outputs first; in 16 bits they do not.
    layout = dataclasses.replace(matrix.layout, is_input_major=False)
    matrix = dataclasses.replace(matrix, layout=layout)
    outputs, inputs = matrix.shape
    groups = blocks_in(inputs, _MX_GROUP)
    pairs = matrix.read("blocks", (outputs, groups, _MX_GROUP // 2), ["U8"])
    scales = matrix.read("scales", (outputs, groups), ["U8"])
    if (scales == _E8M0_NAN).any():
        raise ValueError(f"{matrix.tensor('scales')} holds a scale that is NaN.")
    return pack(weight_format, nibbles(pairs.reshape(outputs, -1), inputs), scales)


def _nvfp4_codes_and_scales(matrix: Stored, codes: str) -> tuple[np.ndarray, np.ndarray]:
    outputs, inputs = matrix.shape
    pairs = matrix.read(codes, (outputs, blocks_in(inputs, 2)), ["U8"])
    scales = matrix.scales("weight_scale", (outputs, blocks_in(inputs, NVFP4_GROUP)), ["F8_E4M3"])
    matrix.ignore("input_scale", "input_global_scale")  # Our activations stay in 16 bits.
    return nibbles(pairs, inputs), scales


def _read_modelopt(matrix: Stored, weight_format: WeightFormat) -> QuantizedArray:
    codes, scales = _nvfp4_codes_and_scales(matrix, "weight")
    return pack(weight_format, codes, scales, global_scale=matrix.factor("weight_scale_2"))


def _read_compressed(matrix: Stored, weight_format: WeightFormat) -> QuantizedArray:
    codes, scales = _nvfp4_codes_and_scales(matrix, "weight_packed")
    divisor = matrix.factor("weight_global_scale")
    return pack(weight_format, codes, scales, global_scale=1 / divisor)


GPT_OSS = Encoding(WeightFormat("mxfp4"), "blocks", _read_gpt_oss)
MODELOPT = Encoding(WeightFormat("nvfp4"), "weight", _read_modelopt)
COMPRESSED = Encoding(WeightFormat("nvfp4"), "weight_packed", _read_compressed)
