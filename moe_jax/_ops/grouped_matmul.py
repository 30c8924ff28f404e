"""`grouped_matmul`: checks its arguments, then hands them to a back end."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from moe_jax._backends.base import Backend
from moe_jax._backends.choice import choose_backend
from moe_jax._backends.problem import matmul_problem
from moe_jax._backends.staging import Staged, Target
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.meshes import on_whole_arrays, shard_like
from moe_jax._quant.array import Matrix, QuantizedArray, checked_matrix, common_dtype
from pallas_kernels.contract import owners


@with_standard_promotion
def grouped_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedArray,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    backend: str = "auto",
) -> jax.Array:
    """Multiplies consecutive groups of rows each by its own matrix, like `jax.lax.ragged_dot`.

    >>> rhs = jnp.array([[[2.0]], [[3.0]]])
    >>> grouped_matmul(jnp.ones((4, 1)), rhs, jnp.array([1, 2])).tolist()
    [[2.0], [3.0], [3.0], [0.0]]

    Args:
      lhs: [M, K].
      rhs: [G, K, N], maybe quantised.
      group_sizes: Integers [G]. Rows after the last group give zeros. A group is cut off at row
        M, and a negative size counts as zero.
      precision: For float32 operands, as in `jax.lax.dot`. Sums are always in float32.
      preferred_element_type: The result's dtype; by default the operands' common one.
      backend: As for `MoE`.
    """
    lhs, rhs = checks.floats("lhs", lhs), checked_matrix("rhs", rhs)
    sizes = checks.int32s("group_sizes", group_sizes)
    checks.rank("lhs", lhs, 2, "[M, K]")
    checks.rank("rhs", rhs, 3, "[G, K, N]")
    (rows, depth), (groups, _, columns) = lhs.shape, rhs.shape
    checks.shape("rhs", rhs, (groups, depth, columns), "[G, lhs.shape[1], N]")
    checks.shape("group_sizes", sizes, (groups,), "[G]")
    checks.count("G, the number of groups,", groups, most=checks.MAX_EXPERTS)
    checks.rows("M, the number of rows,", rows)
    dtype = common_dtype(lhs, rhs) if preferred_element_type is None else preferred_element_type
    checks.float_dtype("preferred_element_type", dtype)
    choose = functools.partial(choose_backend, backend, matmul_problem(lhs, rhs, jnp.dtype(dtype)))
    with _matmul_precision(precision):
        target = Target.of(backend, lhs, rhs)
    target.run(choose)
    if 0 in (rows, depth, columns):
        return jnp.zeros((rows, columns), dtype)

    def multiply(backend: Backend, groups: tuple[jax.Array, jax.Array], rhs: Matrix) -> jax.Array:
        lhs, starts = groups
        checks.rows("M, the number of rows,", len(lhs))
        return backend.grouped_matmul(lhs, rhs, starts, jnp.dtype(dtype))

    def run(lhs: jax.Array, rhs: Matrix, sizes: jax.Array) -> jax.Array:
        staged = Staged(target, choose, multiply, _with_merged_groups)
        return staged((lhs, _group_starts(sizes, rows)), rhs)

    return shard_like(on_whole_arrays(run, lhs, rhs, sizes), lhs)


def _with_merged_groups(multiply: Callable[[Any], jax.Array], groups: Any) -> jax.Array:
    """Under `vmap`: one call, in which each group has its rows from all the elements."""
    lhs, starts = groups
    elements, rows, depth = lhs.shape
    # Rows that have no group count as one more, after the last.
    group_of_row = jax.vmap(lambda ends: owners(jnp.append(ends, rows), rows))(starts[:, 1:])
    order = jnp.argsort(group_of_row.ravel(), stable=True)
    merged = multiply((lhs.reshape(-1, depth)[order], starts.sum(0, jnp.int32)))
    return merged[jnp.argsort(order)].reshape(elements, rows, -1)


def _group_starts(sizes: jax.Array, rows: int) -> jax.Array:
    """[G + 1] offsets that rise and stay within `rows`, whatever `sizes` holds."""
    sizes = jnp.pad(sizes.clip(0, rows), (1, 0))
    return lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[None]:
    if precision is None:
        return contextlib.nullcontext()
    try:
        wanted = map(lax.Precision, precision if isinstance(precision, tuple) else [precision])
        return jax.default_matmul_precision(max(wanted, key=lambda p: p.value).name.lower())
    except (TypeError, ValueError) as error:
        raise ValueError(
            "precision must be None, a jax.lax.Precision, 'default', 'high', 'highest' or a pair, "
            f"but got {precision!r}."
        ) from error
