"""What decides whether a back end can run a call."""

import dataclasses
from collections.abc import Mapping

from moe_jax._quant.format import WeightFormat


@dataclasses.dataclass(frozen=True)
class Problem:
    """The mappings' keys are the names that the caller knows, for use in messages."""

    experts: int
    dtypes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of unquantised arrays.
    widths: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Of the matrices.
    formats: Mapping[str, WeightFormat | None] = dataclasses.field(default_factory=dict)
    widens_result: bool = False  # Whether bfloat16 operands are to give a float32 result.
