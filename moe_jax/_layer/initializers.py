"""Adapts Flax's initialisers, and the metadata that they attach, to stacks of experts."""

import dataclasses
from typing import Any

import jax
from flax import linen, nnx
from flax.typing import Initializer
from jax.typing import DTypeLike

from moe_jax._base.context import warn_once
from moe_jax._experts.weights import SHARED
from moe_jax._parallel.layout import Layout, each_split, own_part
from moe_jax._quant.array import Matrix, quantize_matrix
from moe_jax._quant.format import WeightFormat

_quantize = jax.jit(quantize_matrix, static_argnums=1)


def unbox(value: Any) -> Any:
    """Takes an array out of the wrapper that NNX's or Linen's `with_partitioning` puts it in."""
    if isinstance(value, nnx.VariableMetadata):
        return value.raw_value
    return value.unbox(apply_constraint=False) if isinstance(value, linen.Partitioned) else value


def without_metadata(init: Initializer) -> Initializer:
    return lambda key, shape, dtype: unbox(init(key, shape, dtype))


def for_down(init: Initializer) -> Initializer:
    """`init` for matrices [..., I, H], where it names the axes of matrices [..., H, I]."""

    def swapped(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        box: Any = init(key, shape, dtype)
        if not isinstance(names := _axis_names(box), tuple | list) or len(names) != 3:
            return box
        return _renamed(box, (names[0], names[2], names[1]))

    return swapped


def one_expert(init: Initializer, weight_format: WeightFormat | None = None) -> Initializer:
    """Draws one expert as a stack of one, so that `init` finds the right fan-in.

    On the whole stack, `lecun_normal()` would count the experts as inputs. This way it is right
    both with and without `batch_axis=0`.
    """

    def draw(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return _held_in(weight_format, _draw_one(init, key, shape, dtype)[0])

    return draw


def _held_in(weight_format: WeightFormat | None, array: jax.Array) -> Matrix:
    return array if weight_format is None else _quantize(array, weight_format)


def _draw_one(
    init: Initializer, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike
) -> tuple[jax.Array, Any]:
    """One expert's array, and the wrapper that it came in, emptied so that no tracer leaks."""
    box, wanted = init(key, (1, *shape), dtype), (1, *shape)
    if (found := getattr(array := unbox(box), "shape", None)) != wanted:
        raise ValueError(
            f"An initialiser is called for one expert at a time, and must return shape {wanted}, "
            f"but it gave {type(array).__name__ if found is None else found}. To use weights that "
            "you have, build the layer and then set their values, as in layer.w_up[...] = w."
        )
    return array[0], _rebox(box, None)


def per_expert(init: Initializer, weight_format: WeightFormat | None) -> Initializer:
    """Draws each expert on its own, and keeps any metadata that `init` attaches."""

    def stacked(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        boxes = []

        def draw(key: jax.Array) -> Matrix:
            array, box = _draw_one(init, key, shape[1:], dtype)
            boxes.append(box)
            return _held_in(weight_format, array)

        keys = jax.random.split(key, shape[0])
        # Quantised experts are drawn in turn, so that they never all exist in full precision.
        array = jax.vmap(draw)(keys) if weight_format is None else jax.lax.map(draw, keys)
        if isinstance(names := _axis_names(boxes[0]), tuple) and len(names) != array.ndim:
            raise ValueError(
                f"An initialiser is partitioned as {names}, but the experts' array has shape "
                f"{array.shape}. Name every axis, starting with the experts'."
            )
        return _rebox(boxes[0], array)

    return stacked


def replicated(init: Initializer, layout: Layout | None) -> Initializer:
    """Puts the array on every device of the mesh, unless `init` says where it goes."""

    def everywhere(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        value = init(key, shape, dtype)
        return layout.replicate(value) if layout and isinstance(value, jax.Array) else value

    return everywhere


def per_shard(
    init: Initializer,
    weight_format: WeightFormat | None,
    layout: Layout,
    name: str,
    whole_shape: tuple[int, ...],
) -> Initializer:
    """Draws what `per_expert` would. Each device draws its experts in turn, and keeps its part.

    For one of the shared expert's arrays, it draws what `one_expert` would.
    """
    is_shared = name.startswith(SHARED)

    def sharded(key: jax.Array, _: tuple[int, ...], dtype: DTypeLike) -> Any:
        boxes = []

        def draw(key: jax.Array) -> Matrix:
            array, box = _draw_one(init, key, whole_shape[1 - is_shared :], dtype)
            boxes.append(box)
            matrix = _held_in(weight_format, array)
            return matrix if is_shared else jax.tree.map(lambda leaf: leaf[None], matrix)

        one, stack_axes = jax.eval_shape(draw, key), () if is_shared else layout.splits(name)[0]
        within_expert = layout.specs(name, one, lambda axes: () if axes == stack_axes else axes)

        def draw_part(key: jax.Array) -> Matrix:
            return each_split(own_part, draw(key), within_expert)

        def draw_shard(key: jax.Array) -> Matrix:
            keys = each_split(own_part, jax.random.split(key, whole_shape[0]), jax.P(stack_axes))
            return jax.lax.map(lambda key: jax.tree.map(lambda a: a[0], draw_part(key)), keys)

        specs = layout.specs(name, one, layout.open)
        array = layout.shard_map(draw_part if is_shared else draw_shard, jax.P(), specs)(key)
        names = _axis_names(box := boxes[0])
        if isinstance(box, linen.LogicallyPartitioned) or has_logical_names(names, layout):
            return _rebox(_renamed(box, tuple(names)[is_shared:]), array)
        own_names = layout.metadata(name).get("out_sharding")
        if names and own_names and tuple(names) != own_names and not is_shared:
            warn_once(f"moe_jax splits {name} as parallel says, {own_names}, not as {names}.")
        return array

    return sharded


def has_logical_names(names: Any, layout: Layout) -> bool:
    """Whether they leave it to the user's rules where the array lies."""
    return not set(jax.tree.leaves(tuple(names or ()))) <= set(layout.mesh.axis_names)


def _renamed(box: Any, names: tuple[Any, ...]) -> Any:
    if isinstance(box, linen.Partitioned):
        return dataclasses.replace(box, names=names)
    return dataclasses.replace(box, metadata={**box.metadata, "out_sharding": names})


def _rebox(box: Any, array: Matrix | None) -> Any:
    if isinstance(box, nnx.VariableMetadata):
        return dataclasses.replace(box, raw_value=array)
    return box.replace_boxed(array) if isinstance(box, linen.Partitioned) else array


def _axis_names(box: Any) -> Any:
    if isinstance(box, nnx.VariableMetadata):
        return box.metadata.get("out_sharding")
    return box.names if isinstance(box, linen.Partitioned) else None
