"""Stacks layers for `nnx.scan`, one at a time, so that no second copy of the model is made."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moe_jax._layer.nnx_module import MoE

_ADVICE = "Load them as a list, or pass the layers that are alike as layers=[...]."


def check_stackable(arguments: Mapping[int, Mapping[str, Any]]) -> None:
    """Takes `MoE`'s arguments for each layer."""
    (first, usual), *others = arguments.items()
    for layer, own in others:
        if differing := sorted(name for name in {*usual, *own} if usual.get(name) != own.get(name)):
            raise ValueError(
                f"Layers {first} and {layer} cannot be stacked, as they differ in "
                f"{', '.join(differing)}. {_ADVICE}"
            )


def stack_layers(modules: Iterable[MoE], numbers: Sequence[int]) -> MoE:
    for index, (module, layer) in enumerate(zip(modules, numbers, strict=True)):
        arrays, structure = jax.tree.flatten(module)
        kind = module.weight_format, module.shared_weight_format, [array.dtype for array in arrays]
        if index == 0:
            first_kind, shardings = kind, tuple(map(_with_layer_axis, arrays))
            start = jax.jit(_repeated, static_argnums=1, out_shardings=shardings)
            put = jax.jit(_put, donate_argnums=0, out_shardings=shardings)
            stacks = jax.block_until_ready(start(arrays, len(numbers)))
        elif kind == first_kind:
            stacks = jax.block_until_ready(put(stacks, arrays, index))
        else:
            raise ValueError(
                f"Layers {numbers[0]} and {layer} cannot be stacked, as they are stored in other "
                f"formats or dtypes. {_ADVICE} Or pass dequantize=True and a dtype."
            )
        for array in arrays:  # Now, rather than once the next layer has been read.
            array.delete()
    stack = jax.tree.unflatten(structure, stacks)
    for variable in jax.tree.leaves(stack, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        if (names := variable.get_metadata().get("out_sharding")) is not None:
            variable.set_metadata("out_sharding", (None, *names))
    return stack


def _with_layer_axis(array: jax.Array) -> jax.NamedSharding | None:
    if isinstance(sharding := array.sharding, jax.NamedSharding):
        return jax.NamedSharding(sharding.mesh, jax.P(None, *sharding.spec))
    return None


def _repeated(arrays: Sequence[jax.Array], count: int) -> tuple[jax.Array, ...]:
    return tuple(jnp.broadcast_to(array, (count, *array.shape)) for array in arrays)


def _put(stacks: Sequence[jax.Array], arrays: Sequence[jax.Array], index: int) -> Any:
    update = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
    return tuple(map(update, stacks, arrays))
