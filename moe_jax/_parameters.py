"""The layer's parameters. Their names and shapes are a stored format: see docs/layer.md."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
from flax import linen, nnx
from flax.typing import Initializer
from jax.typing import DTypeLike

from moe_jax._activations import resolve_activation
from moe_jax._experts import AXES, Experts
from moe_jax._settings import Settings

SHARED = "shared_"
NAMES = (
    *("w_router", "b_router", "selection_bias", "shared_w_router"),
    *AXES,
    *(SHARED + name for name in AXES),
)
DEFAULT_KERNEL_INIT = jax.nn.initializers.lecun_normal()
DEFAULT_BIAS_INIT = jax.nn.initializers.zeros


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    init: Initializer
    metadata: Mapping[str, Any] = MappingProxyType({})


def parameters(
    settings: Settings,
    kernel_init: Initializer = DEFAULT_KERNEL_INIT,
    down_init: Initializer | None = None,
    router_init: Initializer = DEFAULT_KERNEL_INIT,
    bias_init: Initializer = DEFAULT_BIAS_INIT,
    metadata: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Parameter | None]:
    """Every trainable parameter that a layer can have, with None for those this one lacks."""
    hidden, experts = settings.hidden_size, settings.num_experts
    sizes = {"E": experts, "H": hidden, "I": settings.intermediate_size}
    shared_sizes = {"H": hidden, "I": settings.shared_intermediate_size}
    is_gated = resolve_activation(settings.activation).is_gated

    def optional(wanted: Any, shape: tuple[int, ...], init: Initializer) -> Parameter | None:
        return Parameter(shape, init) if wanted else None

    found = {
        "w_router": optional(True, (hidden, experts), router_init),
        "b_router": optional(settings.use_router_bias, (experts,), _without_metadata(bias_init)),
        "shared_w_router": optional(
            settings.use_shared_gate, (hidden, 1), _without_metadata(router_init)
        ),
    }
    for name, axes in AXES.items():
        is_matrix = name.startswith("w_")
        wanted = (is_matrix or settings.use_bias) and (is_gated or not name.endswith("gate"))
        matrix_init = down_init if name == "w_down" and down_init else kernel_init
        init = matrix_init if is_matrix else bias_init
        found[name] = optional(wanted, tuple(sizes[axis] for axis in axes), _per_expert(init))
        found[SHARED + name] = optional(
            wanted and settings.shared_intermediate_size,
            tuple(shared_sizes[axis] for axis in axes[1:]),
            _one_expert(init),
        )
    for name, entries in (metadata or {}).items():
        if (parameter := found.get(name)) is None:
            raise ValueError(
                f"param_metadata names {name!r}, but this layer's parameters are "
                f"{', '.join(name for name in found if found[name])}."
            )
        if not isinstance(entries, Mapping):
            raise TypeError(
                f"param_metadata[{name!r}] must be a mapping such as {{'out_sharding': (...)}}, "
                f"but got {entries!r}."
            )
        found[name] = Parameter(parameter.shape, _without_metadata(parameter.init), entries)
    return found


def check_arrays(settings: Settings, arrays: Mapping[str, jax.Array]) -> None:
    """Raises unless `arrays` are what `settings` call for: users can replace either."""
    found = parameters(settings)
    shapes = {name: parameter and parameter.shape for name, parameter in found.items()}
    shapes["selection_bias"] = (settings.num_experts,) if settings.use_selection_bias else None
    for name, shape in shapes.items():
        if shape is None and name in arrays:
            raise ValueError(f"{name} is set, but this layer's settings do not call for it.")
        if shape is not None and name not in arrays:
            raise ValueError(f"{name} is missing, but this layer's settings call for it.")
        if shape is not None and arrays[name].shape != shape:
            raise ValueError(
                f"For this layer's sizes, {name} must have shape {shape}, "
                f"but got {arrays[name].shape}."
            )


def experts_in(arrays: Mapping[str, Any], prefix: str = "") -> Experts:
    return Experts(**{name: arrays.get(prefix + name) for name in AXES})  # type: ignore[arg-type]


def _unbox(value: Any) -> jax.Array:
    """Takes an array out of the wrapper that NNX's or Linen's `with_partitioning` puts it in."""
    if isinstance(value, nnx.VariableMetadata):
        return value.raw_value
    return value.unbox(apply_constraint=False) if isinstance(value, linen.Partitioned) else value


def _without_metadata(init: Initializer) -> Initializer:
    return lambda key, shape, dtype: _unbox(init(key, shape, dtype))


def _one_expert(init: Initializer) -> Initializer:
    """Draws one expert as a stack of one, so that `init` finds the right fan-in.

    On the whole stack, `lecun_normal()` would count the experts as inputs. This way it is right
    both with and without `batch_axis=0`.
    """
    return lambda key, shape, dtype: _unbox(init(key, (1, *shape), dtype))[0]


def _per_expert(init: Initializer) -> Initializer:
    """Draws each expert on its own, and keeps any metadata that `init` attaches."""

    def stacked(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        boxes = []

        def draw(key: jax.Array) -> jax.Array:
            boxes.append(init(key, (1, *shape[1:]), dtype))
            return _unbox(boxes[0])[0]

        array = jax.vmap(draw)(jax.random.split(key, shape[0]))
        return _rebox(boxes[0], array)

    return stacked


def _rebox(box: Any, array: jax.Array) -> Any:
    if isinstance(box, nnx.VariableMetadata):
        names, boxed = box.metadata.get("out_sharding"), dataclasses.replace(box, raw_value=array)
    elif isinstance(box, linen.Partitioned):
        names, boxed = box.names, box.replace_boxed(array)  # type: ignore[assignment]
    else:
        return array
    if isinstance(names, tuple) and len(names) != array.ndim:
        raise ValueError(
            f"An initialiser is partitioned as {names}, but the experts' array has shape "
            f"{array.shape}. Name every axis, starting with the experts'."
        )
    return boxed
