"""Checkpoints with e4m3 weights."""

from moe_jax._checkpoints.encodings.base import Encoding
from moe_jax._checkpoints.members import FLOAT32, Member, factor
from moe_jax._checkpoints.tensors import FLOATS
from moe_jax._quant.format import WeightFormat

BLOCK = 128, 128
PER_MATRIX, PER_CHANNEL = (None, None), (1, None)
# All multiply the codes, despite the first's name.
SCALE_NAMES = "weight_scale_inv", "weight_scale", "scale", "qscale_weight"


def encoding(
    block: tuple[int | None, int | None],
    *,
    is_static: bool = False,
    power_of_two: bool = False,
    obstacle: str | None = None,
) -> Encoding:
    """`block` is the outputs and inputs that share a scale. An `obstacle` rules out a format."""
    if block in (PER_MATRIX, PER_CHANNEL):
        held = WeightFormat("fp8", input_scale=is_static, per_channel=block == PER_CHANNEL)
    else:
        assert obstacle or (block == BLOCK and not is_static)
        held = WeightFormat("fp8_block", power_of_two=power_of_two)
    return Encoding(
        obstacle or held,
        Member(("weight",), ("F8_E4M3",)),
        Member(SCALE_NAMES, (*FLOATS, "F8_E8M0", "U8"), block, FLOAT32),
        input_scale=factor("input_scale", "activation_scale", "qscale_act") if is_static else None,
    )
