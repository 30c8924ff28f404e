"""A weight format with its options."""

import dataclasses
from types import EllipsisType

from moe_jax._base import checks
from moe_jax._quant.schemes import SCHEMES, Scheme


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """A format's name with its options. Wherever one is taken, so is the name alone.

    >>> WeightFormat("int4")
    WeightFormat(name='int4', group_size=128, zero_point=False, input_scale=False)

    Attributes:
      name: "fp8", "fp8_block", "int8", "int4", "mxfp4", "nvfp4" or "mxfp4_fp8".
      group_size: How many inputs share a scale, or None for all. "int4" takes 32, 64, 128 (the
        default) or None; the other formats each have their own.
      zero_point: For "int4", whether each group has a zero point rather than being symmetric.
      input_scale: For "fp8", whether each matrix has a static scale for its input, rather than
        one per token. Those come from a checkpoint; a new layer's are 1.
    """

    name: str
    group_size: int | EllipsisType | None = ...
    zero_point: bool = False
    input_scale: bool = False

    def __post_init__(self) -> None:
        checks.choice("The weight format", self.name, SCHEMES)
        checks.flag("zero_point", self.zero_point)
        checks.flag("input_scale", self.input_scale)
        scheme = SCHEMES[self.name]
        own_size = scheme.coding.group
        if self.group_size is ...:
            object.__setattr__(self, "group_size", own_size)
        elif self.group_size is not None:
            checks.count("group_size", self.group_size)
        sizes = scheme.group_sizes or (own_size,)
        if self.group_size not in sizes:
            raise ValueError(
                f"For {self.name}, group_size must be {' or '.join(map(str, sizes))}, "
                f"but got {self.group_size}."
            )
        if self.zero_point and not scheme.encode_with_zero_points:
            raise ValueError(f"{self.name} has no zero points, but got zero_point=True.")
        if self.input_scale and not scheme.takes_input_scale:
            raise ValueError(f"{self.name} has no static input scales, but got input_scale=True.")


type FormatLike = str | WeightFormat


def resolve_format(weight_format: FormatLike | None) -> WeightFormat | None:
    if isinstance(weight_format, WeightFormat | None):
        return weight_format
    return WeightFormat(weight_format)


def scheme_of(weight_format: WeightFormat) -> Scheme:
    """With the format's options filled in."""
    scheme = SCHEMES[weight_format.name]
    assert not isinstance(weight_format.group_size, EllipsisType)
    coding = dataclasses.replace(scheme.coding, group=weight_format.group_size)
    encode = scheme.encode_with_zero_points if weight_format.zero_point else None
    return dataclasses.replace(scheme, coding=coding, encode=encode or scheme.encode)
