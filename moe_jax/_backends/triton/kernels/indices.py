"""Index arithmetic that all the kernels use."""

import triton
import triton.language as tl


@triton.jit
def is_below(index: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """The mask for an axis that is walked in blocks. It costs nothing if they divide the axis."""
    return tl.full(index.shape, True, tl.int1) if size % block == 0 else index < size


@triton.jit
def in_matrix(rows: tl.tensor, columns: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Offsets [rows, columns] in a row-major matrix, which may have more than 2³¹ elements."""
    return rows.to(tl.int64)[:, None] * width + columns[None, :]


@triton.jit
def in_transpose(columns: tl.tensor, rows: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """The same offsets as [columns, rows].

    A float32 operand that is transposed only after its load is copied four bytes at a time.
    """
    return rows.to(tl.int64)[None, :] * width + columns[:, None]


@triton.jit
def both(is_row: tl.tensor, is_column: tl.tensor) -> tl.tensor:
    return is_row[:, None] & is_column[None, :]


@triton.jit
def cut(values: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """Into pieces of at most `width` columns, that lie side by side."""
    if values.shape[1] <= width:
        return (values,)
    else:
        halves = values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1)
        left, right = halves.split()
        return cut(left, width) + cut(right, width)
