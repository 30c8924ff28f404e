"""Checkpoints with integer weights."""

import dataclasses
from typing import Any

from moe_jax._checkpoints.encodings.base import Encoding
from moe_jax._checkpoints.members import FLOAT32, SIGNED, Member, Packing
from moe_jax._checkpoints.tensors import FLOATS
from moe_jax._quant.format import WeightFormat

_AWQ_ORDER = 0, 4, 1, 5, 2, 6, 3, 7
_OUTPUTS, _INPUTS = 0, 1


@dataclasses.dataclass(frozen=True)
class Integers:
    """What a method's settings say. An `obstacle` rules out a format."""

    bits: int
    group: int | None
    is_symmetric: bool
    obstacle: str | None = None

    def compressed(self, *, is_packed: bool) -> Encoding:
        def member(name: str, axis: int, block: tuple[int, int | None]) -> Member:
            if is_packed:
                return Member((name,), ("I32",), block, packing=Packing(self.bits, axis))
            return Member((name,), ("I8",), block, SIGNED)

        zero_points = member("weight_zero_point", _OUTPUTS, (1, self.group))
        return self._encoding(
            member("weight_packed" if is_packed else "weight", _INPUTS, (1, 1)),
            Member(("weight_scale",), FLOATS, (1, self.group), FLOAT32),
            None if self.is_symmetric else zero_points,
            group_index=Member(("weight_g_idx",), ("I32",), (None, 1)),
            ignored=("weight_shape", "input_scale", "input_zero_point"),
        )

    def gptq(self, *, is_v1: bool) -> Encoding:
        zeros = Packing(self.bits, _OUTPUTS, is_less_one=is_v1)
        group_index = Member(("g_idx",), ("I32",), (None, 1))
        return self._input_major(Packing(self.bits, _INPUTS), zeros, group_index)

    def awq(self) -> Encoding:
        packing = Packing(self.bits, _OUTPUTS, order=_AWQ_ORDER)
        return self._input_major(packing, packing)

    def _input_major(self, codes: Packing, zeros: Packing, index: Member | None = None) -> Encoding:
        return self._encoding(
            Member(("qweight",), ("I32",), packing=codes, is_input_major=True),
            Member(("scales",), FLOATS, (1, self.group), FLOAT32, is_input_major=True),
            Member(("qzeros",), ("I32",), (1, self.group), packing=zeros, is_input_major=True),
            group_index=index,
            ignored=("bias",),
        )

    def _encoding(
        self, codes: Member, scales: Member, zero_points: Member | None, **others: Any
    ) -> Encoding:
        held = self.obstacle or WeightFormat(f"int{self.bits}", self.group, not self.is_symmetric)
        zero = 2 ** (self.bits - 1)
        return Encoding(
            held, codes, scales, zero_points, zero=zero, is_symmetric=self.is_symmetric, **others
        )
