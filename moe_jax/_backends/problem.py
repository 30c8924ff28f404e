"""What decides whether a back end can run a call."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._backends.products import Product
from moe_jax._experts.weights import Experts, matrices_in
from moe_jax._quant.array import Matrix, QuantizedArray, format_of
from moe_jax._quant.format import WeightFormat


@dataclasses.dataclass(frozen=True)
class Problem:
    """The mappings' keys are the names that the caller knows, for use in messages."""

    experts: int
    dtypes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of unquantised arrays.
    widths: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Of the matrices.
    formats: Mapping[str, WeightFormat | None] = dataclasses.field(default_factory=dict)
    arrays: Collection[str] = ()  # The fields of `Experts` that are set.
    compute_format: WeightFormat | None = None  # `formats` has it too, though arrays are floats.
    # For a grouped product, whose dtypes may differ: that, and its two operands' types.
    product: tuple[Product, Any, Any] | None = None

    @classmethod
    def of_product(cls, product: Product, lhs: Any, rhs: Any, sizes: Mapping[str, int]) -> Self:
        kind = product.kind
        widths = {"K": sizes[kind.lhs[1]], "N": sizes[kind.result[-1]]}
        formats = {"rhs": _kernel_format(rhs)}
        return cls(sizes["g"], widths=widths, formats=formats, product=(product, lhs, rhs))


def experts_problem(
    dtype: DTypeLike,
    experts: Experts,
    cast_to: DTypeLike | None = None,
    compute_format: WeightFormat | None = None,
    prefix: str = "",
) -> Problem:
    """What `apply_experts` asks of a back end, for an x of `dtype`. `prefix` starts I's name."""
    matrices, inner = matrices_in(experts), f"{prefix}intermediate_size"
    dtypes = {} if compute_format else _plain_dtypes(**matrices)
    if cast_to is not None:
        dtypes = dict.fromkeys(dtypes, jnp.dtype(cast_to).name)
    return Problem(
        experts.num_experts,
        {"x": jnp.dtype(dtype).name} | dtypes,
        {"hidden_size": experts.hidden_size, inner: experts.intermediate_size},
        {name: compute_format or _kernel_format(w) for name, w in matrices.items()},
        [name for name, array in vars(experts).items() if array is not None],
        compute_format=compute_format,
    )


def _kernel_format(w: Matrix) -> WeightFormat | None:
    """XLA applies static input scales, so matrices may differ in those."""
    return (found := format_of(w)) and dataclasses.replace(found, input_scale=False)


def _plain_dtypes(**arrays: Matrix) -> dict[str, str]:
    return {name: a.dtype.name for name, a in arrays.items() if not isinstance(a, QuantizedArray)}
