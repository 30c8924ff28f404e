"""`grouped_matmul` and its general form: each checks its arguments and makes a grouped product."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from moe_jax._backends.products import Kind, Product
from moe_jax._backends.staging import Target
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.meshes import mesh_of, refuse_explicit_vmap
from moe_jax._base.precision import resolve_precision
from moe_jax._ops.grouped_primitive import Call
from moe_jax._quant.array import Matrix, QuantizedArray, checked_matrix

_PLAIN = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))


def grouped_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedArray,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | jax.P | None = None,
    *,
    reduction_order: None = None,
    backend: str = "auto",
) -> jax.Array:
    """Multiplies consecutive groups of rows each by its own matrix, as `jax.lax.ragged_dot` does.

    >>> rhs = jnp.array([[[2.0]], [[3.0]]])
    >>> grouped_matmul(jnp.ones((4, 1)), rhs, jnp.array([1, 2])).tolist()
    [[2.0], [3.0], [3.0], [0.0]]

    Args:
      lhs: [M, K].
      rhs: [G, K, N], maybe quantised.
      group_sizes: Integers [G]. Rows after the last group give zeros. A group is cut off at row
        M, and a negative size counts as zero.
      precision: As in `jax.lax.dot`. Sums have at least 32 bits, whatever it says.
      preferred_element_type: The result's dtype; by default the wider operand's.
      group_offset: An integer, which may be traced. `rhs` then holds only the G groups from this
        one on, of all those in `group_sizes`. The rows of the others give zeros.
      out_sharding: Of the result. By default it follows the operands'.
      reduction_order: JAX 0.12's `ragged_dot` has it. Only its default is implemented.
      backend: As for `MoE`.
    """
    options = precision, preferred_element_type, group_offset, out_sharding
    return grouped_matmul_general(
        lhs, rhs, group_sizes, _PLAIN, *options, reduction_order=reduction_order, backend=backend
    )


@with_standard_promotion
def grouped_matmul_general(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedArray,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | jax.P | None = None,
    *,
    reduction_order: None = None,
    backend: str = "auto",
) -> jax.Array:
    """`grouped_matmul` with its axes in any order, as in `jax.lax.ragged_dot_general`.

    `lhs` has two axes, of which one is contracted. If the other is the ragged one, `rhs` has three,
    such as [G, N, K]. If the contracted one is ragged, [M, K] and [M, N] give [G, K, N]:

    >>> over_rows = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    >>> ones = jnp.ones((3, 1))
    >>> grouped_matmul_general(ones, ones, jnp.array([1, 2]), over_rows).tolist()
    [[[1.0]], [[2.0]]]

    For batch axes, use `jax.vmap`. The other arguments are those of `grouped_matmul`.
    """
    if reduction_order is not None:
        raise NotImplementedError(
            f"reduction_order must be None, but got {reduction_order!r}. The kernels add in an "
            "order of their own, which is the same from run to run."
        )
    lhs, rhs = _checked_operands(lhs, rhs)
    kind, lhs, rhs = _arranged(ragged_dot_dimension_numbers, lhs, rhs)
    sizes = checks.int32s("group_sizes", group_sizes)
    checks.rank("group_sizes", sizes, 1, "[G]")
    checks.count("G, the number of groups,", len(sizes), least=0, most=checks.MAX_EXPERTS)
    checks.rows("M, the number of rows,", len(lhs))
    refuse_explicit_vmap("Put the vmap inside a jax.shard_map over that axis.")
    offset = None
    if group_offset is not None:
        offset = _checked_offset(group_offset, kind, rhs.shape[0], len(sizes))
    elif kind is not Kind.OUTER:
        checks.shape("group_sizes", sizes, rhs.shape[:1], "[G]")

    level, casts = resolve_precision(precision)
    target = dataclasses.replace(Target.of(backend, lhs, rhs), precision=level)
    result = _multiply(kind, preferred_element_type, target, casts, lhs, rhs, sizes, offset)
    return result if out_sharding is None else _sharded(result, out_sharding)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _multiply(
    kind: Kind,
    preferred: DTypeLike | None,
    target: Target,
    casts: Any,
    lhs: jax.Array,
    rhs: Matrix,
    sizes: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    starts, live_share = _group_starts(_whole(sizes), len(lhs)), 1.0
    if offset is not None:  # A group that `sizes` lacks is empty.
        groups, count = rhs.shape[0], len(sizes)
        first = _whole(offset).reshape(()).clip(-groups, count)
        own = first + jnp.arange(groups + 1, dtype=jnp.int32)
        starts, live_share = starts[own.clip(0, count)], groups / count
    call = Call(Product(kind, _result_dtype(lhs, rhs, preferred), live_share), target, casts)
    operands = jax.tree.map(_plainly_sharded, (lhs, rhs, starts))
    return call.checked(*operands)(*operands)


def _checked_operands(lhs: Any, rhs: Any) -> tuple[jax.Array, Matrix]:
    if isinstance(rhs, QuantizedArray):
        return checks.floats("lhs", lhs), checked_matrix("rhs", rhs)
    return checks.array("lhs", lhs), checks.array("rhs", rhs)


def _arranged(numbers: Any, lhs: jax.Array, rhs: Any) -> tuple[Kind, jax.Array, Matrix]:
    """The operands, with their axes in the order that one of the kinds has."""
    if not isinstance(numbers, lax.RaggedDotDimensionNumbers):
        raise TypeError(
            "ragged_dot_dimension_numbers must be a jax.lax.RaggedDotDimensionNumbers, "
            f"but got {numbers!r}."
        )
    (of_lhs, of_rhs), batch = numbers.dot_dimension_numbers
    ragged, group = tuple(numbers.lhs_ragged_dimensions), tuple(numbers.rhs_group_dimensions)
    is_outer = ragged == of_lhs
    named, rank = [*group, *of_rhs], 2 if is_outer else 3
    order = [*named, *(axis for axis in range(rank) if axis not in named)]
    is_taken = {of_lhs, ragged} <= {(0,), (1,)} and (len(group), len(of_rhs)) == (rank - 2, 1)
    if any(batch) or not is_taken or sorted(order) != list(range(rank)):
        raise ValueError(
            "The dimension numbers must have one contracted axis, one ragged axis and no batch "
            f"axis, and one group axis unless the contracted one is ragged, but got {numbers}."
        )
    checks.rank("lhs", lhs, 2, "[M, K]")
    checks.rank("rhs", rhs, rank, "[M, N]" if is_outer else "[G, K, N]")
    if (depth := lhs.shape[of_lhs[0]]) != rhs.shape[of_rhs[0]]:
        expected = (*rhs.shape[: of_rhs[0]], depth, *rhs.shape[of_rhs[0] + 1 :])
        checks.shape("rhs", rhs, expected, "[..., the contracted size of lhs, ...]")
    lhs = lhs if ragged == (0,) else lhs.T
    if isinstance(rhs, QuantizedArray):
        if order != [0, 1, 2]:
            raise ValueError("A quantised rhs must be [G, K, N], since its scales lie along K.")
        return Kind.PLAIN, lhs, rhs
    if is_outer:
        return Kind.OUTER, lhs, rhs.transpose(order)
    if order[1] == 2:  # The kernels read it as it lies.
        return Kind.TRANSPOSED, lhs, rhs.transpose(order[0], order[2], 2)
    return Kind.PLAIN, lhs, rhs.transpose(order)


def _result_dtype(lhs: jax.Array, rhs: Matrix, preferred: DTypeLike | None) -> jnp.dtype:
    """By JAX's own rule. Quantised matrices take on the dtype of `lhs`."""
    dtypes = lhs.dtype, lhs.dtype if isinstance(rhs, QuantizedArray) else rhs.dtype
    vectors = (jax.ShapeDtypeStruct((1,), dtype) for dtype in dtypes)
    dot = functools.partial(lax.dot, preferred_element_type=preferred)
    try:
        return jax.eval_shape(dot, *vectors).dtype
    except TypeError as error:
        raise TypeError(
            f"{dtypes[0]} and {dtypes[1]} have no product with preferred_element_type={preferred}: "
            f"{error}"
        ) from error


def _group_starts(sizes: jax.Array, rows: int) -> jax.Array:
    """[G + 1] offsets that rise and stay within `rows`, whatever `sizes` holds."""
    sizes = jnp.pad(sizes.clip(0, rows), (1, 0))
    return lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)


def _checked_offset(group_offset: Any, kind: Kind, groups: int, count: int) -> jax.Array:
    """For `groups` matrices, of `count` groups in all."""
    offset = checks.int32s("group_offset", group_offset)
    if kind is Kind.OUTER:
        raise ValueError(
            "group_offset says which groups rhs holds, and with a ragged contracted axis it holds "
            "none. The gradient of a call with group_offset has just those groups."
        )
    if offset.size != 1:
        raise ValueError(f"group_offset must be one integer, but its shape is {offset.shape}.")
    checks.count("G, the number of groups in rhs,", groups, most=count)
    if isinstance(group_offset, int | np.integer | np.ndarray):  # Reading these takes no wait.
        checks.count("group_offset", np.asarray(group_offset).item(), least=0, most=count - groups)
    return offset


def _whole(array: jax.Array) -> jax.Array:
    sharding = jax.typeof(array).sharding
    is_split = any(sharding.spec.partitions)
    return jax.reshard(array, sharding.update(spec=jax.P())) if is_split else array


def _plainly_sharded(array: jax.Array) -> jax.Array:
    """Without any axes that its type calls reduced, which `reshard` gives back to its gradient."""
    sharding = jax.typeof(array).sharding
    plain = sharding.update(spec=jax.P(*sharding.spec.partitions))
    return jax.reshard(array, plain) if sharding.spec.reduced else array


def _sharded(result: jax.Array, sharding: Any) -> jax.Array:
    if isinstance(sharding, jax.P):
        if (mesh := mesh_of(result)).empty:
            raise ValueError(
                f"out_sharding={sharding} needs a mesh. Use jax.set_mesh, or pass a NamedSharding."
            )
        sharding = NamedSharding(mesh, sharding)
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"out_sharding must be a NamedSharding or a jax.P, but got {sharding!r}.")
    move = jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
    return jax.jit(move, static_argnums=1)(result, sharding)
