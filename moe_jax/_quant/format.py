"""A weight format with its options."""

import dataclasses
from types import EllipsisType

from moe_jax import _checks
from moe_jax._quant.schemes import INT4, SCHEMES, Scheme

_INT4_GROUP_SIZES = 32, 64, 128, None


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
        _checks.choice("The weight format", self.name, SCHEMES)
        _checks.flag("zero_point", self.zero_point)
        _checks.flag("input_scale", self.input_scale)
        own_size = SCHEMES[self.name].block[0]
        if self.group_size is ...:
            object.__setattr__(self, "group_size", own_size)
        elif self.group_size is not None:
            _checks.count("group_size", self.group_size)
        sizes = _INT4_GROUP_SIZES if self.name == "int4" else (own_size,)
        if self.group_size not in sizes:
            raise ValueError(
                f"For {self.name}, group_size must be {' or '.join(map(str, sizes))}, "
                f"but got {self.group_size}."
            )
        if self.zero_point and self.name != "int4":
            raise ValueError(
                f"Only int4 has zero points, but zero_point=True came with {self.name}."
            )
        if self.input_scale and self.name != "fp8":
            raise ValueError(
                f"Only fp8 has static input scales, but input_scale=True came with {self.name}."
            )


type FormatLike = str | WeightFormat


def resolve_format(weight_format: FormatLike | None) -> WeightFormat | None:
    if isinstance(weight_format, WeightFormat | None):
        return weight_format
    return WeightFormat(weight_format)


def scheme_of(weight_format: WeightFormat) -> Scheme:
    scheme = SCHEMES[weight_format.name]
    assert not isinstance(weight_format.group_size, EllipsisType)
    return dataclasses.replace(
        scheme,
        block=(weight_format.group_size, scheme.block[1]),
        encode=INT4.encode_with_zero_points if weight_format.zero_point else scheme.encode,
    )
