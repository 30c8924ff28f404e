"""`add_lora` and `merge_lora`: into a layer with low-rank adapters, and out again."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._experts.weights import ADAPTER_AXES, MATRICES, SHARED, Adapter, Experts, adapter_of
from moe_jax._layer.convert import (
    copy_with,
    dequantize,
    dequantized_matrices,
    quantize,
    with_matrices,
)
from moe_jax._layer.nnx_module import MoE, create_adapters
from moe_jax._layer.parameters import ADAPTERS, experts_in
from moe_jax._layer.settings import OF_ADAPTERS, Settings, adapted_matrices, check_settings
from moe_jax._quant.array import Matrix, is_quantized

_TOLERATED_ERROR = 0.1  # Of a merge's rounding, as a share of the adapter's norm.


def add_lora(
    layer: MoE,
    rank: int,
    alpha: float | None = None,
    *,
    targets: str | Sequence[str] = "routed",
    dtype: DTypeLike = jnp.float32,
    rngs: nnx.Rngs,
) -> MoE:
    """A copy of `layer` in which each expert's matrix w stands for w + alpha / rank · A · B.

    A and B are `nnx.LoRAParam`s. B starts at zero, so the copy computes what `layer` does.

    >>> layer = MoE(16, 32, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
    >>> tuned = add_lora(layer, rank=8, targets=["w_down"], rngs=nnx.Rngs(1))
    >>> {name: array.shape for name, array in nnx.state(tuned, nnx.LoRAParam).items()}
    {'lora_a_down': (4, 32, 8), 'lora_b_down': (4, 8, 16)}

    Args:
      layer: An NNX `MoE`, or a stack of them, in any weight format. It is left as it is.
      rank: The setting `lora_rank`.
      alpha: The setting `lora_alpha`, by default `rank`.
      targets: The setting `lora_targets`: "routed", "all", or the names of matrices.
      dtype: The setting `lora_dtype`.
      rngs: The source of A's "params" key.
    """
    if not isinstance(layer, MoE):
        raise TypeError(
            f"layer must be an NNX moe_jax.MoE, but got a {type(layer).__name__}. Adapt each "
            "layer in turn; in Linen, set lora_rank on the module."
        )
    checks.count("rank", rank)
    checks.instance("rngs", rngs, nnx.Rngs)
    if layer.lora_rank:
        raise ValueError("This layer has adapters already. Call moe_jax.merge_lora on it first.")
    tuned = nnx.clone(layer)
    tuned.lora_rank, tuned.lora_alpha, tuned.lora_dtype = rank, alpha, dtype
    tuned.lora_targets = tuple(targets) if isinstance(targets, list) else targets  # type: ignore[assignment]
    check_settings(tuned)
    nnx.update(tuned, jax.tree.map(jnp.copy, nnx.state(tuned)))  # A step may donate them.
    create_adapters(tuned, rngs.params())
    return tuned


@with_standard_promotion
def merge_lora(weights: MoE | Experts, *, dtype: DTypeLike | None = None) -> Any:
    """A copy with no adapters, whose matrices are w + alpha / rank · A · B, added in float32.

    >>> one = jnp.ones((1, 1, 1))
    >>> merge_lora(Experts(None, one, one, lora_a_up=2 * one, lora_b_up=3 * one)).w_up.item()
    7.0

    Args:
      weights: A `MoE` or `Experts` with adapters. It is left as it is.
      dtype: Of the merged matrices. By default quantised ones, and those that a `compute_format`
        rounds, become float32, since their format's steps are coarser than most adapters. Floats
        keep their dtype, with a warning if the rounding error is over a tenth of the adapter.
    """
    if dtype is not None:
        checks.float_dtype("dtype", dtype)
    if isinstance(weights, Experts) and _has_adapters(weights):
        return copy_with(weights, _merged(weights, dtype) | dict.fromkeys(ADAPTER_AXES))
    if isinstance(weights, MoE) and weights.lora_rank:
        return _merged_layer(weights, dtype)
    if isinstance(weights, MoE | Experts):
        raise ValueError(f"This {type(weights).__name__} has no adapters to merge.")
    raise TypeError(
        f"weights must be Experts or an NNX moe_jax.MoE, but got a {type(weights).__name__}."
    )


def _has_adapters(experts: Experts) -> bool:
    return any(adapter_of(experts, name) for name in MATRICES)


def _merged_layer(layer: MoE, dtype: DTypeLike | None) -> MoE:
    changes_routed = not set(MATRICES).isdisjoint(adapted_matrices(layer))
    if changes_routed and layer.compute_format is not None:  # What the adapters were added to.
        layer = quantize(layer, layer.compute_format)
    matrices: dict[str, Matrix] = {}
    for prefix in "", SHARED:
        if _has_adapters(experts_in(layer, layer._arrays(), prefix)):
            if exact := dequantized_matrices(layer, prefix):
                layer = with_matrices(layer, exact)  # They are then split as their adapters are.
            matrices |= _merged(experts_in(layer, layer._arrays(), prefix), dtype, prefix)
    plain = nnx.clone(layer)
    for name in ADAPTERS:
        setattr(plain, name, nnx.data(None))
    for field in dataclasses.fields(Settings):
        if field.name in OF_ADAPTERS:
            setattr(plain, field.name, field.default)
    return with_matrices(plain, matrices)


def _merged(experts: Experts, dtype: DTypeLike | None, prefix: str = "") -> dict[str, Any]:
    """Every matrix, with an adapter or not, so that they stay of one kind."""
    matrices = {}
    for name in MATRICES:
        if (w := getattr(experts, name)) is None:
            continue
        w = dequantize(w) if is_quantized(w) else w
        own_dtype = jnp.dtype(w.dtype if dtype is None else dtype)
        if (adapter := adapter_of(experts, name)) is None:
            matrices[prefix + name] = jnp.array(w, own_dtype)
            continue
        matrices[prefix + name], error = _add(w, adapter, own_dtype)
        if dtype is None and own_dtype.itemsize < 4:
            warn = functools.partial(_warn_of_rounding, prefix + name, own_dtype)
            jax.debug.callback(warn, error) if isinstance(error, jax.core.Tracer) else warn(error)
    return matrices


@functools.partial(jax.jit, static_argnames="dtype")
def _add(w: jax.Array, adapter: Adapter, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """The sum, and its rounding error as a share of A · B."""
    a, b = (each.astype(jnp.float32) for each in adapter)
    change = jnp.matmul(a, b, precision="highest")
    exact, bits = w.astype(jnp.float32) + change, jnp.finfo(dtype)
    # XLA may skip a cast down and up again, but not this.
    error = jax.lax.reduce_precision(exact, jnp.finfo(jnp.float32).nexp, bits.nmant) - exact
    size = jnp.square(change).sum()
    return exact.astype(dtype), jnp.sqrt(jnp.square(error).sum() / jnp.where(size > 0, size, 1))


def _warn_of_rounding(name: str, dtype: jnp.dtype, error: jax.Array) -> None:
    if error > _TOLERATED_ERROR:
        warnings.warn(
            f"Rounding the merged {name} to {dtype} makes an error of {float(error):.0%} of its "
            f"adapter. Pass dtype=jnp.float32 to keep it, or dtype=jnp.{dtype} to accept that. "
            "A checkpoint in 16 bits cannot hold it either, but save_adapters can.",
            stacklevel=2,
        )
