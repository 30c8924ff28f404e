"""The three grouped products. The derivatives of each are made of the same three."""

import dataclasses
import enum
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._quant.array import Matrix, QuantizedArray


class Kind(enum.Enum):
    """The axes of the left operand, the right one and the result. Groups cut m into g runs."""

    PLAIN = "mk", "gkn", "mn"
    TRANSPOSED = "mn", "gkn", "mk"
    OUTER = "mk", "mn", "gkn"

    def __init__(self, lhs: str, rhs: str, result: str) -> None:
        self.lhs, self.rhs, self.result = lhs, rhs, result

    @property
    def summed(self) -> str:
        """The axis that each dot product runs along."""
        (axis,) = set(self.lhs) & set(self.rhs)
        return axis


@dataclasses.dataclass(frozen=True)
class Product:
    """What is static in a grouped product."""

    kind: Kind
    dtype: jnp.dtype  # Of the result.
    live_share: float = 1.0  # Of the rows, likely to be in a group. It only sizes tiles.
    is_derivative: bool = False  # If so, quantised matrices do not round the rows.

    def sizes(self, lhs: jax.Array, rhs: Matrix, starts: jax.Array) -> dict[str, int]:
        """Of the four axes."""
        names, sizes = self.kind.lhs + self.kind.rhs, (*lhs.shape, *rhs.shape)
        return {"g": starts.shape[0] - 1} | dict(zip(names, sizes, strict=True))

    def shape(self, lhs: jax.Array, rhs: Matrix, starts: jax.Array) -> tuple[int, ...]:
        return tuple(map(self.sizes(lhs, rhs, starts).__getitem__, self.kind.result))

    def sum_dtype(self, lhs: jax.Array, rhs: Matrix) -> jnp.dtype:
        """At least 32 bits wide. An integer one only if the operands and the result are."""
        dtypes = [self.dtype, lhs.dtype, *([] if isinstance(rhs, QuantizedArray) else [rhs.dtype])]
        if not any(map(_is_inexact, dtypes)):
            return self.dtype if self.dtype.itemsize >= 4 else jnp.dtype(jnp.int32)
        wide = (dtype for dtype in dtypes if _is_inexact(dtype) and dtype.itemsize >= 4)
        return functools.reduce(jnp.promote_types, wide, jnp.dtype(jnp.float32))


def _is_inexact(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)
