"""Where each parameter of a layer is in a checkpoint, and how it is encoded there."""

import numpy as np

from moe_jax._checkpoints.block import Block
from moe_jax._checkpoints.encodings.base import Encoding, positive, refuse_bias
from moe_jax._checkpoints.encodings.methods import CODES, Quantization
from moe_jax._checkpoints.layouts import GATE_AND_UP
from moe_jax._checkpoints.members import INDICES, PLAIN, Member
from moe_jax._checkpoints.model import Model
from moe_jax._checkpoints.stored import Stored
from moe_jax._checkpoints.tensors import FLOATS, Weights
from moe_jax._experts.weights import AXES, prefix_of
from moe_jax._layer.parameters import shapes_of
from moe_jax._layer.settings import Settings, sizes_of


class Contents:
    """Finding things takes only their names, so it opens no shard.

    Attributes:
      pieces: For each parameter, one entry for each routed expert, or else just one.
    """

    def __init__(
        self,
        model: Model,
        weights: Weights,
        quantization: Quantization,
        layer: int,
        settings: Settings,
    ) -> None:
        self.block = Block(weights, model.family, model.names_of(layer))
        if not self.block and model.is_past_the_end(layer):
            raise model.no_such_layer(layer)
        sizes = sizes_of(settings)
        self._layouts, self._count = self.block.layouts(sizes["H"], sizes["I"]), sizes["E"]
        self._quantization = quantization
        self.pieces = {
            name: [self._find(name, shape[1:], expert) for expert in range(self._count)]
            if name in AXES
            else [self._find(name, shape, None)]
            for name, shape in shapes_of(settings).items()
        }

    def encoding_of(self, piece: Stored) -> Encoding | None:
        """None for plain numbers. The tensor tells, since a quantiser may leave any of them out."""
        is_matrix = len(piece.shape) == 2 and plain_member(piece) is PLAIN
        if not is_matrix or (piece.has("weight") and piece.tensor("weight").dtype in FLOATS):
            return None
        encoding = self._quantization.encoding_of(piece)
        encoding.account_for(piece)
        if "bias" in encoding.ignored and piece.parameter.replace("w_", "b_") not in self.pieces:
            refuse_bias(piece)
        return encoding

    def input_scale(self, name: str, encoding: Encoding) -> np.ndarray:
        """The largest static scale of all the matrices that take the same input.

        vLLM and TensorRT-LLM do the same, so checkpoints are validated that way. An expert's own
        scale may come from a handful of calibration tokens, and saturate on others.
        """
        assert encoding.input_scale is not None
        names = [name] if name.endswith("w_down") else [prefix_of(name) + n for n in GATE_AND_UP]
        peers = [piece for name in names for piece in self.pieces.get(name, [])]
        return np.max([positive(piece, encoding.input_scale) for piece in peers])

    def _find(self, parameter: str, shape: tuple[int, ...], expert: int | None) -> Stored:
        candidates = [
            Stored(self.block, layout, parameter, shape, expert, self._count)
            for layout in self._layouts
            if parameter in layout.parameters
        ]
        found = [stored for stored in candidates if stored.has(*CODES)]
        if len(found) == 1:
            return found[0]
        names = [self.block.full_name(stored.name_of(*CODES)) for stored in found or candidates]
        if not candidates:
            raise ValueError(f"The settings call for {parameter}, which this family does not have.")
        if not found:
            raise self.block.weights.lacks(names[:3])
        raise ValueError(
            f"{self.block.weights.catalogue} has both {' and '.join(names)}, which name the same "
            "weights. Keep one."
        )


def plain_member(piece: Stored) -> Member:
    return INDICES if piece.parameter == "routing_table" else PLAIN
