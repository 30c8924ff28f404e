"""What decides whether a back end can run a call."""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._experts.weights import MATRICES, Experts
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
    widens_result: bool = False  # Whether bfloat16 operands are to give a float32 result.


def experts_problem(
    dtype: DTypeLike, experts: Experts, cast_to: DTypeLike | None = None
) -> Problem:
    """What `apply_experts` asks of a back end, for an x of `dtype`."""
    matrices = {name: w for name in MATRICES if (w := getattr(experts, name)) is not None}
    dtypes = _plain_dtypes(**matrices)
    if cast_to is not None:
        dtypes = dict.fromkeys(dtypes, jnp.dtype(cast_to).name)
    return Problem(
        experts.num_experts,
        {"x": jnp.dtype(dtype).name} | dtypes,
        {"hidden_size": experts.hidden_size, "intermediate_size": experts.intermediate_size},
        {name: _kernel_format(w) for name, w in matrices.items()},
        [name for name, array in vars(experts).items() if array is not None],
    )


def matmul_problem(lhs: jax.Array, rhs: Matrix, result: jnp.dtype) -> Problem:
    """What `grouped_matmul` asks of a back end."""
    groups, depth, columns = rhs.shape
    # Not float16: the backward kernels round the result's gradient, which might leave its range.
    widens = lhs.dtype == jnp.bfloat16 and result == jnp.float32
    dtypes = _plain_dtypes(lhs=lhs, rhs=rhs) | ({} if widens else {"the result": result.name})
    return Problem(groups, dtypes, {"K": depth, "N": columns}, widens_result=widens)


def _kernel_format(w: Matrix) -> WeightFormat | None:
    """XLA applies static input scales, so matrices may differ in those."""
    return (found := format_of(w)) and dataclasses.replace(found, input_scale=False)


def _plain_dtypes(**arrays: Matrix) -> dict[str, str]:
    return {name: a.dtype.name for name, a in arrays.items() if not isinstance(a, QuantizedArray)}
