"""A weight format with its options."""

import dataclasses
from types import EllipsisType

from moe_jax._base import checks
from moe_jax._quant.schemes import SCHEMES, Scheme

# The flags of `WeightFormat`, and what a format that does not take one has none of.
_OPTIONS = {
    "zero_point": "zero points",
    "input_scale": "static input scales",
    "per_channel": "choice of a scale per channel",
    "power_of_two": "choice of scales that are powers of two",
}


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """A format's name with its options. Wherever one is taken, so is the name alone.

    >>> WeightFormat("int4").group_size
    128

    Attributes:
      name: "fp8", "fp8_block", "int8", "int4", "mxfp4", "nvfp4" or "mxfp4_fp8".
      group_size: How many inputs share a scale, or None for all. "int4" and "int8" take 32, 64,
        128 or None, by default 128 and None. The other formats each have their own.
      zero_point: For "int4" and "int8", whether each group has a zero point or is symmetric.
      input_scale: For "fp8", whether each matrix has a static scale for its input, rather than
        one per token. Those come from a checkpoint; a new layer's are 1.
      per_channel: For "fp8", whether each output has a scale, rather than each matrix.
      power_of_two: For "fp8_block", whether the scales of weights and of activations are rounded
        up to powers of two. Checkpoints call that "ue8m0".
      activations: For "int4", "mxfp4" and "nvfp4", "fp8" rounds each matmul's input to e4m3 with a
        scale for each row, and decodes the weights to e4m3. The stored arrays are the same.
    """

    name: str
    group_size: int | EllipsisType | None = ...
    zero_point: bool = False
    input_scale: bool = False
    per_channel: bool = False
    power_of_two: bool = False
    activations: str | None = None

    def __post_init__(self) -> None:
        checks.choice("The weight format", self.name, SCHEMES)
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
        for option, meaning in _OPTIONS.items():
            checks.flag(option, getattr(self, option))
            if getattr(self, option) and option not in scheme.options:
                raise ValueError(f"{self.name} has no {meaning}, but got {option}=True.")
        if self.activations is not None:
            checks.choice("activations", self.activations, ("fp8",))
            if "activations" not in scheme.options:
                others = (name for name, each in SCHEMES.items() if "activations" in each.options)
                raise ValueError(
                    f"{self.name} has no choice of activations; {', '.join(others)} have."
                )

    @property
    def as_stored(self) -> "WeightFormat":
        """Without the options that leave the arrays as they are."""
        return dataclasses.replace(self, activations=None)


type FormatLike = str | WeightFormat


def resolve_format(weight_format: FormatLike | None) -> WeightFormat | None:
    if isinstance(weight_format, WeightFormat | None):
        return weight_format
    return WeightFormat(weight_format)


def scheme_of(weight_format: WeightFormat) -> Scheme:
    """With the format's options filled in."""
    scheme = SCHEMES[weight_format.name]
    assert not isinstance(weight_format.group_size, EllipsisType)
    for option, changes in scheme.options.items():
        if getattr(weight_format, option):
            scheme = dataclasses.replace(scheme, **changes)
    to_fp8 = weight_format.activations == "fp8"
    coding = dataclasses.replace(scheme.coding, group=weight_format.group_size, to_fp8=to_fp8)
    if weight_format == WeightFormat("int8"):  # Its decoder reads nothing but the codes.
        coding = dataclasses.replace(coding, group_bytes=0)
    return dataclasses.replace(scheme, coding=coding)
