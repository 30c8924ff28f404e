"""A device's weights on their way to the pipeline: gathered under FSDP, and cast just once."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from moe_jax._base.gradients import with_gradient_of
from moe_jax._experts.weights import Experts, matrices_in
from moe_jax._parallel.layout import Layout, each_split
from moe_jax._quant.array import is_quantized
from pallas_kernels.contract import vary_like


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Narrowed:
    """A matrix that has been cast, but whose gradient keeps the wider dtype.

    The two parts stay apart until the pipeline, so that the loops of a dispatch neither cast it
    again in each round, nor need it in the wider dtype.
    """

    values: jax.Array
    zeros: jax.Array  # They stand for the wide matrix in a gradient, and are never computed.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


@jax.custom_jvp
def _zeros_for(w: jax.Array) -> jax.Array:
    return jnp.zeros_like(w)


_zeros_for.defjvp(lambda primals, tangents: (jnp.zeros_like(primals[0]), tangents[0]))


def gather(
    layout: Layout, experts: Experts, x: jax.Array, dtype: DTypeLike | None, prefix: str = ""
) -> Experts:
    """The experts for `uncast`. Matrices travel in `dtype`, if that is narrower than their own."""

    def only_fsdp(axes: tuple[str, ...]) -> tuple[str, ...]:
        return axes if axes == layout.axes("fsdp_axis") else ()

    def gather_axis(array: jax.Array, dimension: int, axes: str) -> jax.Array:
        return lax.all_gather(array, axes, axis=dimension, tiled=True)

    def whole(name: str, w: Any) -> Any:
        spec = layout.specs(prefix + name, w, only_fsdp)
        if dtype is None or is_quantized(w) or jnp.dtype(dtype).itemsize >= w.dtype.itemsize:
            return each_split(gather_axis, w, spec)
        values = each_split(gather_axis, lax.stop_gradient(w).astype(dtype), spec)
        return _Narrowed(values, _zeros_for(each_split(gather_axis, w, spec)))

    experts = vary_like(experts, x)  # First, so that only shards of the gradients are summed.
    matrices = {name: whole(name, w) for name, w in matrices_in(experts).items()}
    return dataclasses.replace(experts, **matrices)


def uncast(experts: Experts) -> Experts:
    """In their own dtypes again. XLA cancels that against the pipeline's cast."""

    def join(w: Any) -> Any:
        if not isinstance(w, _Narrowed):
            return w
        return with_gradient_of(lax.stop_gradient(w.values).astype(w.zeros.dtype), w.zeros)

    return jax.tree.map(join, experts, is_leaf=lambda w: isinstance(w, _Narrowed))
