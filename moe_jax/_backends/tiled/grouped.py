"""The grouped products, whose rows are sorted already and have no padding."""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.products import Kind, Product
from moe_jax._backends.tiled.matmul import as_operand, coding_of, operands_of, rows_for
from moe_jax._base.checks import FLOAT_DTYPES
from moe_jax._base.indexing import take
from moe_jax._base.precision import allows_tf32
from moe_jax._quant.array import Matrix, QuantizedArray
from pallas_kernels.contract import (
    BYTE_DTYPES,
    BYTES,
    Choices,
    Kernels,
    Operands,
    Tactic,
    Transposed,
    members_of_tiles,
    owners,
    table_from_sizes,
)

_BFLOAT16, _FLOAT16, _FLOAT32 = map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
_WIDE_RESULT_COLUMNS = 128  # Storing a wider tile in 32 bits spills registers on a B200.
_MOST_INT8_TERMS = 2**17 - 1  # That an int32 sum is sure to hold.


def work_dtype(product: Product, lhs: Any, rhs: Any, has_fp8: bool) -> jnp.dtype | None:
    """That of the left operand on the tensor cores. None if no kernel gives these values.

    The kernels widen the matrices to it, unless both operands stay in 8 bits.
    """
    dtypes = {lhs.dtype} | (set() if isinstance(rhs, QuantizedArray) else {rhs.dtype})
    sums = product.sum_dtype(lhs, rhs)
    if not dtypes <= {*FLOAT_DTYPES, *BYTE_DTYPES} or sums not in (_FLOAT32, jnp.int32):
        return None
    terms = lhs.shape[product.kind.lhs.index(product.kind.summed)]
    if dtypes == {jnp.dtype(jnp.int8)} and (sums == jnp.int32 or terms <= _MOST_INT8_TERMS):
        return lhs.dtype
    if has_fp8 and dtypes <= set(BYTE_DTYPES) - {jnp.dtype(jnp.int8)}:
        return lhs.dtype
    if isinstance(rhs, QuantizedArray):
        return lhs.dtype
    wide = dtypes - set(BYTE_DTYPES)  # Either 16-bit type holds every 8-bit value.
    if _is_split(product, lhs, rhs, dtypes):
        return _BFLOAT16
    return _FLOAT32 if len(wide) > 1 else next(iter(wide), _BFLOAT16)


def _is_split(product: Product, lhs: Any, rhs: Any, dtypes: Collection[jnp.dtype]) -> bool:
    """Whether float32 rows meet narrow values, as a float32 result's gradient does."""
    rows = (lhs, rhs) if product.kind is Kind.OUTER else (lhs,)
    has_wide_rows = any(each.dtype == _FLOAT32 for each in rows)
    return has_wide_rows and len(dtypes) == 2 and _FLOAT16 not in dtypes


def choices_for(
    kernels: Kernels, product: Product, lhs: Any, rhs: Any, groups: int, work: jnp.dtype
) -> Choices:
    """Only the operands' shapes and types matter."""
    kind, coding = product.kind, BYTES if work.itemsize == 1 else coding_of(rhs)
    is_transposed = kind is Kind.TRANSPOSED and coding != BYTES
    return kernels.choices(
        (groups, lhs.shape[1], rhs.shape[1 if kind is Kind.TRANSPOSED else -1]),
        matrices=1,
        gpu=kernels.gpu,
        coding=coding,
        is_training=kind is Kind.OUTER or (is_transposed and isinstance(rhs, QuantizedArray)),
        item_bytes=work.itemsize,
        is_transposed=is_transposed,
        is_weight_gradient=kind is Kind.OUTER,
    )


def likely_rows(product: Product, lhs: Any) -> int:
    return math.ceil(lhs.shape[0] * product.live_share)


def multiply(
    kernels: Kernels,
    product: Product,
    lhs: jax.Array,
    rhs: Matrix,
    starts: jax.Array,
    work: jnp.dtype,
    tactic: Tactic | None,
) -> jax.Array:
    """With no `tactic`, the heuristic's."""
    choices = choices_for(kernels, product, lhs, rhs, len(starts) - 1, work)
    is_written = product.dtype == work or (work.itemsize == 1 and product.kind is not Kind.OUTER)
    sums = jnp.dtype(jnp.int32) if work == jnp.int8 else _FLOAT32
    written = product.dtype if is_written and product.dtype in FLOAT_DTYPES else sums
    tactic = tactic or choices.choose(likely_rows(product, lhs))
    is_too_wide = tactic.tile_columns > _WIDE_RESULT_COLUMNS and product.kind is not Kind.OUTER
    if written.itemsize == 4 and is_too_wide:
        tactic = choices.tactic(tactic.form, _WIDE_RESULT_COLUMNS)
    # Two parts keep 16 bits, which is more than TF32 or any narrow result has. Three keep all.
    parts = 3 if product.dtype == _FLOAT32 and not allows_tf32() else 2
    return _multiply(_Plan(kernels, product, tactic, work, written, parts), lhs, rhs, starts)


@dataclasses.dataclass(frozen=True)
class _Plan:
    kernels: Kernels
    product: Product
    tactic: Tactic
    work: jnp.dtype
    written: jnp.dtype  # By the kernel.
    parts: int

    def in_parts(self, rows: jax.Array) -> list[jax.Array]:
        """Arrays that the tensor cores take, and that add up to `rows`."""
        if (rows.dtype, self.work) != (_FLOAT32, _BFLOAT16):
            return [rows if self.work.itemsize == 1 else rows.astype(self.work)]
        parts = []
        for _ in range(self.parts - 1):
            # By bits, since XLA may drop a cast there and back, and rounding could overflow.
            bits = lax.bitcast_convert_type(rows, jnp.uint32) & jnp.uint32(0xFFFF0000)
            parts.append(lax.bitcast_convert_type(bits, _FLOAT32))
            rows = jnp.where(jnp.isinf(rows), 0, rows - parts[-1])
        return [part.astype(_BFLOAT16) for part in (*parts, rows)]


@functools.partial(jax.jit, static_argnums=0)
def _multiply(plan: _Plan, lhs: jax.Array, rhs: Any, starts: jax.Array) -> jax.Array:
    run = _outer if plan.product.kind is Kind.OUTER else _by_matrices
    return run(plan, lhs, rhs, starts).astype(plan.product.dtype)


def _by_matrices(plan: _Plan, lhs: jax.Array, rhs: Matrix, starts: jax.Array) -> jax.Array:
    kernels, (first, *others) = plan.kernels, plan.in_parts(lhs)
    table = table_from_sizes(jnp.diff(starts), len(lhs), plan.tactic.tile_rows)
    if plan.product.kind is Kind.TRANSPOSED:
        operands = Operands(first, (Transposed(as_operand(rhs)),), table)
    else:
        rows = rows_for(kernels, rhs, first, owners(starts[1:], len(lhs)))
        operands = operands_of(table, rows, [(rhs, None)])
    plus = tuple((part, *operands.weights) for part in others)
    operands = operands._replace(group_starts=starts, plus=plus)
    options = {"tactic": plan.tactic, "dtype": plan.written, "name": "moe_grouped_matmul"}
    return kernels.tiled_matmul(operands, **options).values


def _outer(plan: _Plan, lhs: jax.Array, rhs: jax.Array, starts: jax.Array) -> jax.Array:
    """A row's parts count as rows of its group, which all meet the same row of the other side."""
    lefts, rights = plan.in_parts(lhs), plan.in_parts(rhs)
    count, height = max(len(lefts), len(rights)), plan.tactic.tile_rows
    table = table_from_sizes(jnp.diff(starts) * count, len(lhs) * count, height)
    members = members_of_tiles(table, starts * count, height).ravel()

    def interleaved(parts: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jnp.stack(parts, 1).reshape(-1, parts[0].shape[1]), members // (count // len(parts))

    # The kernel gathers only one side, so the other must be padded.
    sides = *interleaved(lefts), take(*interleaved(rights))
    options = {"tactic": plan.tactic, "experts": len(starts) - 1, "dtype": plan.written}
    return plan.kernels.weight_gradient(*sides, table, **options)
