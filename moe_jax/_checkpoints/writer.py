"""Overwrites a block of a copied checkpoint with a layer's parameters."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from moe_jax._checkpoints.contents import Contents, plain_member
from moe_jax._checkpoints.encodings.base import Encoding
from moe_jax._checkpoints.encodings.methods import CODES
from moe_jax._checkpoints.stored import Stored
from moe_jax._experts.weights import MATRICES
from moe_jax._quant.array import QuantizedArray, unpack_matrix
from moe_jax._quant.format import WeightFormat
from moe_jax._quant.stacks import quantize_array

_CANNOT_WRITE = "So save_layers cannot write new values for it."
_unpack = jax.jit(unpack_matrix)


def check_formats(source: Contents, weight_format: WeightFormat | None) -> None:
    """Raises unless the source is a sound block, which can take routed experts in this format."""
    for name, pieces in source.pieces.items():
        for piece in pieces:
            codes, encoding = piece.tensor(*CODES), source.encoding_of(piece)
            if weight_format is None or name not in MATRICES:
                continue
            stored = encoding and encoding.format_for(piece, _CANNOT_WRITE)
            if weight_format not in (stored, stored and _dynamic(stored)):
                raise ValueError(
                    f"The layer's {name} is in {weight_format}, but {codes} is "
                    f"{stored or 'not quantised'}. Save moe_jax.dequantize(layer) instead."
                )
    source.block.refuse_unused()


def write_parameter(source: Contents, copy: Contents, name: str, value: Any) -> bool:
    """Takes NumPy arrays. Says whether it had to quantise them."""
    was_rounded = False
    input_scale = functools.cache(functools.partial(source.input_scale, name))
    for old, new in zip(source.pieces[name], copy.pieces[name], strict=True):
        own = value if old.expert is None else jax.tree.map(lambda a, e=old.expert: a[e], value)
        encoding = source.encoding_of(old)
        if encoding is None:
            new.write(plain_member(new), own)
            continue
        if not isinstance(own, QuantizedArray):
            if np.array_equal(encoding.dequantize(old).astype(own.dtype), own):
                _keep_factors(encoding, old, new)
                continue
            weight_format = _dynamic(encoding.format_for(old, _CANNOT_WRITE))
            own, was_rounded = quantize_array(name, own, weight_format), True
        encoding.write(new, _unpack(own))
        # The layer has the largest of the file's static scales, unless it has been given others.
        if own.input_scale is not None and own.input_scale != input_scale(encoding):
            assert encoding.input_scale is not None
            new.write(encoding.input_scale, np.asarray(own.input_scale))
    return was_rounded


def _dynamic(weight_format: WeightFormat) -> WeightFormat:
    """What `quantize` can make. The file's static input scales then stay as they are."""
    return dataclasses.replace(weight_format, input_scale=False)


def _keep_factors(encoding: Encoding, old: Stored, new: Stored) -> None:
    """So that a matrix which shares one with this one cannot change it unnoticed."""
    for member in encoding.scales, encoding.global_scale:
        if member and member.block == (None, None):
            new.write(member, old.read(member))
