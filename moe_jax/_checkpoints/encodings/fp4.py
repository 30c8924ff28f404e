"""Checkpoints with e2m1 weights, two to a byte."""

import dataclasses

from moe_jax._checkpoints.encodings.base import Encoding
from moe_jax._checkpoints.encodings.fp8 import SCALE_NAMES
from moe_jax._checkpoints.members import BYTES, RECIPROCAL, Member, Packing, factor
from moe_jax._quant.format import WeightFormat

NVFP4_GROUP, MX_GROUP = 16, 32
_PAIRS = Packing(4, axis=1, word_bytes=1)
_OF_ACTIVATIONS = "input_scale", "input_global_scale"  # Ours stay in 16 bits.


def _mxfp4(codes: str, *scales: str) -> Encoding:
    return Encoding(
        WeightFormat("mxfp4"),
        Member((codes,), ("U8", "I8"), packing=_PAIRS),
        Member(scales, ("U8", "F8_E8M0"), (1, MX_GROUP), BYTES),
        is_e2m1=True,
    )


def _nvfp4(codes: str, global_scale: Member) -> Encoding:
    return Encoding(
        WeightFormat("nvfp4"),
        Member((codes,), ("U8",), packing=_PAIRS),
        Member(("weight_scale",), ("F8_E4M3",), (1, NVFP4_GROUP)),
        global_scale=global_scale,
        is_e2m1=True,
        ignored=_OF_ACTIVATIONS,
    )


DEEPSEEK = _mxfp4("weight", *SCALE_NAMES)
COMPRESSED_MX = _mxfp4("weight_packed", "weight_scale")
COMPRESSED_NV = _nvfp4("weight_packed", factor("weight_global_scale", meaning=RECIPROCAL))
MODELOPT = _nvfp4("weight", factor("weight_scale_2"))

# Quantised, its experts have their outputs first; in 16 bits they do not.
_GPT_OSS = _mxfp4("blocks", "scales")
GPT_OSS = dataclasses.replace(
    _GPT_OSS,
    codes=dataclasses.replace(_GPT_OSS.codes, is_input_major=False, last_axis=MX_GROUP // 2),
    scales=dataclasses.replace(_GPT_OSS.scales, is_input_major=False),
)
