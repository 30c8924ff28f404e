"""Overwrites a block of a copied checkpoint with a layer's parameters."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax._checkpoints.contents import Contents, plain_member
from moe_jax._checkpoints.encodings.base import Encoding
from moe_jax._checkpoints.encodings.methods import CODES
from moe_jax._checkpoints.stored import Stored
from moe_jax._layer.settings import Settings, held_format
from moe_jax._quant.array import QuantizedArray, pack_matrix, unpack_matrix
from moe_jax._quant.format import WeightFormat, scheme_of
from moe_jax._quant.rounding import E2M1, E4M3
from moe_jax._quant.stacks import quantize_array

_CANNOT_WRITE = "So save_layers cannot write new values for it."
_TOLERATED_ERROR = 0.1
_unpack = jax.jit(unpack_matrix)


def check_formats(source: Contents, layer: Settings) -> None:
    """Raises unless the source is a sound block, which can take experts in the layer's formats."""
    for name, pieces in source.pieces.items():
        for piece in pieces:
            codes, encoding = piece.tensor(*CODES), source.encoding_of(piece)
            if (weight_format := held_format(layer, name)) is None:
                continue
            stored = encoding and encoding.format_for(piece, _CANNOT_WRITE)
            if weight_format.as_stored not in (stored, stored and _dynamic(stored)):
                raise ValueError(
                    f"The layer's {name} is in {weight_format}, but {codes} is "
                    f"{stored or 'not quantised'}. Save moe_jax.dequantize(layer) instead."
                )
    source.block.refuse_unused()


def write_parameter(source: Contents, copy: Contents, name: str, values: Mapping[str, Any]) -> bool:
    """Writes `values[name]`, in NumPy arrays. Says whether it had to quantise them.

    With a gate or up matrix, `values` has the other one too.
    """
    was_rounded = False
    input_scale = functools.cache(functools.partial(source.input_scale, name))
    for index, (old, new) in enumerate(zip(source.pieces[name], copy.pieces[name], strict=True)):
        owns = values if old.expert is None else jax.tree.map(lambda a, e=old.expert: a[e], values)
        own, encoding = owns[name], source.encoding_of(old)
        if encoding is None:
            new.write(plain_member(new), own)
            continue
        tied = _tied_factor(source, [source.pieces[each][index] for each in owns])
        if not isinstance(own, QuantizedArray):
            factor = tied and _common_factor(encoding, tied, owns.values())
            is_same = np.array_equal(encoding.dequantize(old).astype(own.dtype), own)
            if is_same and factor == tied:
                _keep_factors(encoding, old, new)
                continue
            weight_format = _dynamic(encoding.format_for(old, _CANNOT_WRITE))
            plain, own, was_rounded = own, quantize_array(name, own, weight_format), True
            if factor:
                scheme = scheme_of(weight_format)
                parts = scheme.encode(jnp.asarray(plain, jnp.float32), scheme.block, factor=factor)
                own = pack_matrix(parts, weight_format)
        elif tied and len({_factor_of(each) for each in owns.values()}) > 1:
            raise ValueError(
                f"{old.tensor(*CODES)} has the same scale for its gate and up matrices, as servers "
                "that fuse the two need, but the layer has one for each. Save it as floats."
            )
        encoding.write(new, _unpack(own))
        # The layer has the largest of the file's static scales, unless it has been given others.
        if own.input_scale is not None and own.input_scale != input_scale(encoding):
            assert encoding.input_scale is not None
            new.write(encoding.input_scale, np.asarray(own.input_scale))
    return was_rounded


def blurs_change(source: Contents, copy: Contents, name: str, value: np.ndarray) -> bool:
    """Whether the copy's floats, once written, are off by over a tenth of what `value` changed."""
    change = error = 0.0
    for old, new in zip(source.pieces[name], copy.pieces[name], strict=True):
        if source.encoding_of(old) is not None:
            continue
        own = value if old.expert is None else value[old.expert]
        before, after = (each.read(plain_member(each)).reshape(own.shape) for each in (old, new))
        change += float(np.square(own - np.float32(before)).sum())
        error += float(np.square(own - np.float32(after)).sum())
    return error > _TOLERATED_ERROR**2 * change


def _tied_factor(source: Contents, pair: Sequence[Stored]) -> np.float32 | None:
    """The scale of a whole matrix, if gate and up have the same. vLLM would use just one."""
    found = set()
    for matrix in pair:
        if (encoding := source.encoding_of(matrix)) is None:
            return None
        if (member := encoding.global_scale or encoding.scales).block != (None, None):
            return None
        found.add(np.float32(matrix.read(member).item()))
    return found.pop() if len(found) == 1 < len(pair) else None


def _common_factor(encoding: Encoding, old: np.float32, pair: Iterable[np.ndarray]) -> np.float32:
    """The old one for as long as it covers both, so that an unchanged matrix keeps its bits."""
    largest_code = E4M3.largest * (E2M1.largest if encoding.is_e2m1 else 1)
    needed = np.float32(max(float(np.abs(matrix).max()) for matrix in pair) / largest_code)
    return needed if needed > old * (1 + 2**-7) else old


def _factor_of(w: QuantizedArray) -> float:
    return (w.scales if w.global_scale is None else w.global_scale).item()


def _dynamic(weight_format: WeightFormat) -> WeightFormat:
    """What `quantize` can make. The file's static input scales then stay as they are."""
    return dataclasses.replace(weight_format, input_scale=False)


def _keep_factors(encoding: Encoding, old: Stored, new: Stored) -> None:
    """So that a matrix which shares one with this one cannot change it unnoticed."""
    for member in encoding.scales, encoding.global_scale:
        if member and member.block == (None, None):
            new.write(member, old.read(member))
