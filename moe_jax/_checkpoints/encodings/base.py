"""What an encoding is, and how a matrix in one is read and written."""

import dataclasses
from typing import Any

import numpy as np

from moe_jax._checkpoints.members import FLOAT32, Member, as_float32
from moe_jax._checkpoints.stored import Stored
from moe_jax._checkpoints.tensors import FLOATS, Box
from moe_jax._quant.format import WeightFormat
from moe_jax._quant.rounding import E2M1_MAGNITUDES
from moe_jax._quant.schemes import Parts

USE_FLOATS = "To load it as floats, pass dequantize=True."
_E2M1 = np.array([*E2M1_MAGNITUDES, *(-value for value in E2M1_MAGNITUDES)], np.float32)
_BIAS = Member(("bias",), FLOATS, (1, None), FLOAT32)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """A weight is (code − zero point) · scale · global scale.

    Attributes:
      format: The format that holds its codes and scales, or a message that says why none does.
      group_index: For each input, which group it is in. A checkpoint may leave it out.
      zero: The integer code that stands for zero, where there are no zero points.
      is_symmetric: Whether any zero points must all be `zero`.
      is_e2m1: Whether the codes are 4-bit floats.
      ignored: Members that bear only on how activations are rounded, or that say nothing new.
    """

    format: WeightFormat | str
    codes: Member
    scales: Member
    zero_points: Member | None = None
    global_scale: Member | None = None
    input_scale: Member | None = None
    group_index: Member | None = None
    zero: int = 0
    is_symmetric: bool = True
    is_e2m1: bool = False
    ignored: tuple[str, ...] = ()

    def account_for(self, matrix: Stored) -> None:
        """Notes the matrix's tensors as used, without opening any."""
        members = [each.names for each in vars(self).values() if isinstance(each, Member)]
        for names in *members, *zip(self.ignored):
            matrix.block.account_for(matrix.name_of(*names))

    def format_for(self, matrix: Stored, advice: str = USE_FLOATS) -> WeightFormat:
        """Raises unless the matrix can stay quantised."""
        if isinstance(found := self.format_or_obstacle(matrix), str):
            raise ValueError(f"{found} {advice}")
        return found

    def format_or_obstacle(self, matrix: Stored) -> WeightFormat | str:
        """The format that holds the matrix, or a message that says why none does."""
        if isinstance(self.format, str):
            return self.format
        if (self._groups_of(matrix) != self._in_order(matrix, 0)).any():
            assert self.group_index is not None
            return (
                f"{matrix.tensor(*self.group_index.names)} describes reordered groups (desc_act or "
                "actorder), which no weight format holds."
            )
        return self.format

    def read(self, matrix: Stored, window: Box | None = None) -> Parts:
        scales = matrix.read(self.scales, window)
        if self.scales.block == (None, None):
            positive(matrix, self.scales)
        if not np.isfinite(as_float32(scales)).all():
            tensor = matrix.tensor(*self.scales.names)
            raise ValueError(f"{tensor} holds a scale that is NaN or infinite.")
        zero_points = self.zero_points and matrix.read(self.zero_points, window)
        if self.zero_points and self.is_symmetric and np.any(zero_points != self.zero):
            raise ValueError(
                f"{matrix.tensor(*self.zero_points.names)} holds zero points other than "
                f"{self.zero}, but config.json says sym. Check its sym and checkpoint_format."
            )
        codes, zero_points = (
            matrix.read(self.codes, window),
            None if self.is_symmetric else zero_points,
        )
        global_scale = self.global_scale and positive(matrix, self.global_scale)
        return Parts._make([codes, scales, zero_points, global_scale])

    def dequantize(self, matrix: Stored) -> np.ndarray:
        """The float32 values, whether or not a format holds the codes."""
        parts: Any = self.read(matrix)
        codes, scales, zero_points, global_scale = parts
        each = np.ix_(self._groups_of(matrix), self._in_order(matrix, 1))
        values = _E2M1[codes] if self.is_e2m1 else codes.astype(np.float32)
        values -= self.zero if zero_points is None else zero_points[each]
        values *= as_float32(scales)[each]
        return values if global_scale is None else values * global_scale

    def write(self, matrix: Stored, parts: Parts) -> None:
        for field, values in parts._asdict().items():
            if values is not None:
                matrix.write(getattr(self, field), np.asarray(values))

    def _in_order(self, matrix: Stored, axis: int) -> np.ndarray:
        """For each input, or for each output, which scale is its own."""
        size = matrix.shape[axis]
        return np.arange(size) // (self.scales.block[1 - axis] or size)

    def _groups_of(self, matrix: Stored) -> np.ndarray:
        in_order = self._in_order(matrix, 0)
        if not (self.group_index and matrix.has(*self.group_index.names)):
            return in_order
        groups = matrix.read(self.group_index)[:, 0]
        if groups.min() < 0 or groups.max() > in_order[-1]:
            tensor = matrix.tensor(*self.group_index.names)
            raise ValueError(f"{tensor} names groups outside 0 to {in_order[-1]}.")
        return groups


def positive(matrix: Stored, member: Member) -> np.ndarray:
    """A member that has one number for the whole matrix."""
    value = matrix.read(member).reshape(())
    if not 0 < value < np.inf:
        raise ValueError(f"{matrix.tensor(*member.names)} must be positive and finite.")
    return value


def refuse_bias(matrix: Stored) -> None:
    """Some writers give every linear layer a bias, of zeros where the model has none."""
    if matrix.has("bias") and matrix.read(_BIAS).any():
        raise ValueError(f"{matrix.tensor('bias')} is not zero, but this family has no such bias.")
