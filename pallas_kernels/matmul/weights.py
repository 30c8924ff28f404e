"""Weights other than plain matrices. docs/quantization.md gives the quantised layouts."""

import dataclasses
from typing import Literal, NamedTuple

import jax

from pallas_kernels.common import Ref

FP8_BLOCK = 128  # Inputs that one fp8 wgmma group spans, and the side of a block with one scale.
WORDS = 8  # uint32 words in one column of a block of packed codes.
_CODE_BITS = {"dense": 16, "fp8": 8, "int8": 8, "int4": 4, "mxfp4": 4, "nvfp4": 4}


@dataclasses.dataclass(frozen=True)
class Coding:
    """What kind of codes stand for the weights, and how many inputs share a scale: None for all."""

    kind: Literal["dense", "fp8", "int8", "int4", "mxfp4", "nvfp4"] = "dense"
    group: int | None = None

    @property
    def is_packed(self) -> bool:
        """Whether the codes are decoded in registers."""
        return self.kind not in ("dense", "fp8")

    @property
    def bits(self) -> int:
        return _CODE_BITS[self.kind]

    @property
    def row_item_bytes(self) -> int:
        """Of the activations that these weights multiply."""
        return 1 if self.kind == "fp8" else 2

    def groups_in(self, depth: int) -> int:
        """How many groups a step of `depth` inputs touches."""
        return -(-depth // (self.group or depth))

    def column_bytes(self, depth: int) -> int:
        """The most shared memory that a step needs for one column's codes and scales."""
        group_bytes = {"int4": 5, "mxfp4": 1, "nvfp4": 1}.get(self.kind, 0)
        return depth * self.bits // 8 + self.groups_in(depth) * group_bytes


DENSE = Coding()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Stands for matrices [E, K, N]."""

    codes: Ref  # [E, blocks along K, N, a column's codes in one block]
    scales: Ref  # [E, groups along K, groups along N]
    zero_points: Ref | None
    global_scale: Ref | None  # [E]
    coding: Coding = dataclasses.field(metadata={"static": True})


class Transposed(NamedTuple):
    """Stands for matrices [E, K, N]."""

    matrices: Ref  # [E, N, K]
