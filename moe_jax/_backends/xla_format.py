"""`xla`'s gradients where the forward pass rounds, on a tile of one expert's rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moe_jax._base.context import with_standard_promotion
from moe_jax._quant.array import QuantizedArray, dequantize_matrix, operands
from moe_jax._quant.training import gradient_rounding


class Rounded(NamedTuple):
    """The forward pass multiplies by `codes`, and `master` gets the gradient."""

    master: jax.Array | None  # None if the codes are frozen.
    codes: QuantizedArray


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def scaled_product(x: jax.Array, w: Rounded, scale: jax.Array, is_down: bool) -> jax.Array:
    """`scale * (x @ w)` for a float32 `x`, whose padding rows must be zero or have no scale."""
    return scale * jnp.dot(*operands(x, w.codes))


@with_standard_promotion
def _backward(is_down: bool, kept: Any, dy: jax.Array) -> Any:
    x, w, scale = kept
    rounding = None if w.master is None else gradient_rounding(w.codes.format)
    round_rows = rounding or (lambda rows: rows)
    unscaled = round_rows(dy) @ dequantize_matrix(w.codes).T
    d_scale = (unscaled * x).sum(1, keepdims=True)
    if w.master is None:
        return scale * unscaled, None, d_scale
    # The scale joins whichever operand has the intermediate width.
    left, right = (scale * x, dy) if is_down else (x, scale * dy)
    d_master = round_rows(left.T) @ round_rows(right.T).T
    return scale * unscaled, Rounded(d_master.astype(w.master.dtype), None), d_scale  # type: ignore[arg-type]


scaled_product.defvjp(lambda *a: (scaled_product(*a), a[:3]), _backward)
