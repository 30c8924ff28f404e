"""Fills a layer from a checkpoint, one matrix at a time so that little else is held."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax._checkpoints.contents import Contents, plain_member
from moe_jax._checkpoints.encodings.base import USE_FLOATS
from moe_jax._checkpoints.encodings.methods import CODES
from moe_jax._checkpoints.placement import Share
from moe_jax._checkpoints.stored import Stored
from moe_jax._checkpoints.tensors import DTYPES
from moe_jax._experts.weights import MATRICES, SHARED
from moe_jax._layer.convert import metadata_for, split_biases_anew
from moe_jax._layer.settings import held_format, layout_of
from moe_jax._layer.variables import QuantizedWeight
from moe_jax._quant.array import QuantizedArray, check_range, pack_matrix
from moe_jax._quant.format import WeightFormat

_ROUTING = "w_router", "b_router", "shared_w_router", "router_norm_scale", "expert_scale"
_pack = jax.jit(pack_matrix, static_argnums=1)


@dataclasses.dataclass(frozen=True)
class Reader:
    module: Any  # A `MoE`, whose parameters are only shapes at first.
    contents: Contents
    dtype: DTypeLike | None
    dequantize: bool
    keeps_shared: bool  # Whether a quantised shared expert is to stay so, if it can.

    def fill(self) -> None:
        module, pieces = self.module, self.contents.pieces
        first = pieces["w_up"][Share.of(layout_of(module), "w_up", module.w_up.shape).experts[0]]
        module.weight_format = weight_format = self._format_of(first)
        if weight_format is not None and module.compute_format is not None:
            raise ValueError(
                f"compute_format needs floats, but the experts are in {weight_format}. {USE_FLOATS}"
            )
        module.shared_weight_format = self._shared_format() if self.keeps_shared else None
        for name in pieces:
            is_quantized = held_format(module, name) is not None
            variable = getattr(module, name)
            share = Share.of(layout_of(module), name, variable.shape, is_quantized)
            own = [pieces[name][expert] for expert in share.experts]
            if name in MATRICES:
                self._check_formats(first, own)
            if is_quantized:
                matrices = self._quantized(share)
                check_range(f"the checkpoint's {name}", matrices)
                setattr(module, name, QuantizedWeight(matrices, metadata_for(module, name)))
            else:
                variable.set_value(self._plain(share, self._dtype_for(name, own)))
            self._pass_over(pieces[name], like=own[0])
        split_biases_anew(module)
        self.contents.block.refuse_unused()
        stored_dtype = (module.w_router if weight_format else module.w_up).dtype
        module.param_dtype = stored_dtype if self.dtype is None else jnp.dtype(self.dtype)

    def _format_of(self, matrix: Stored) -> WeightFormat | None:
        encoding = None if self.dequantize else self.contents.encoding_of(matrix)
        return encoding.format_for(matrix) if encoding else None

    def _shared_format(self) -> WeightFormat | None:
        """None unless one format holds all of its matrices. Float32 holds any of them exactly."""
        pieces, found = self.contents.pieces, set()
        for name in MATRICES:
            for matrix in pieces.get(SHARED + name, []):
                encoding = self.contents.encoding_of(matrix)
                found.add(encoding and encoding.format_or_obstacle(matrix))
        only = found.pop() if len(found) == 1 else None
        return only if isinstance(only, WeightFormat) else None

    def _check_formats(self, first: Stored, matrices: list[Stored]) -> None:
        def described(matrix: Stored) -> str:
            return f"{matrix.tensor(*CODES)} is {self._format_of(matrix) or 'not quantised'}"

        for matrix in matrices:
            if self._format_of(matrix) != self.module.weight_format:
                raise ValueError(
                    f"{described(matrix)}, but {described(first)}. A layer's routed experts must "
                    f"all be in one format. {USE_FLOATS}"
                )

    def _quantized(self, share: Share) -> QuantizedArray:
        pieces = self.contents.pieces[share.name]
        first = self.contents.encoding_of(pieces[share.experts[0]])
        assert first is not None
        input_scale = first.input_scale and self.contents.input_scale(share.name, first)

        def read(expert: int) -> QuantizedArray:
            encoding = self.contents.encoding_of(pieces[expert])
            assert encoding is not None
            with jax.set_mesh(None):  # Each process has other values.
                matrix = _pack(encoding.read(pieces[expert], share.window), encoding.format)
                return dataclasses.replace(jax.device_get(matrix), input_scale=input_scale)

        return share.place(read)

    def _plain(self, share: Share, dtype: DTypeLike) -> jax.Array:
        """A matrix that does not stay quantised is dequantised here."""

        def read(expert: int) -> np.ndarray:
            piece = self.contents.pieces[share.name][expert]
            if encoding := self.contents.encoding_of(piece):
                window = (slice(side.start, side.stop) for side in share.window)
                return encoding.dequantize(piece)[*window].astype(dtype, copy=False)
            values = piece.read(plain_member(piece), share.window)
            if share.name == "routing_table":
                _check_table(piece, values)
            return values.astype(dtype, copy=False)

        return share.place(read)

    def _dtype_for(self, name: str, pieces: list[Stored]) -> DTypeLike:
        if name in ("selection_bias", "routing_table"):
            return getattr(self.module, name).dtype
        # A rounded router would choose other experts near a tie.
        if self.dtype is not None and (name not in _ROUTING or jnp.dtype(self.dtype) == np.float32):
            return self.dtype
        if any(map(self.contents.encoding_of, pieces)):
            return np.float32
        return jnp.result_type(*{DTYPES.get(p.tensor("weight").dtype, np.float32) for p in pieces})

    def _pass_over(self, pieces: list[Stored], like: Stored) -> None:
        """Other processes read the other experts, whose shards need not even be here."""
        encoding = self.contents.encoding_of(like)
        for piece in pieces:
            piece.block.account_for(piece.name_of(*CODES))
            if encoding:
                encoding.account_for(piece)


def _check_table(piece: Stored, ids: np.ndarray) -> None:
    if ids.min() < 0 or ids.max() >= piece.num_experts:
        raise ValueError(
            f"{piece.tensor('weight')} names experts outside 0 to {piece.num_experts - 1}."
        )
