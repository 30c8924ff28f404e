"""The layer's parameters. Their names and shapes are a stored format: see docs/layer.md."""

import math
import operator
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import Initializer

from moe_jax._experts.activations import resolve_activation
from moe_jax._experts.weights import AXES, MATRICES, SHARED, Experts, shape_of
from moe_jax._layer.initializers import (
    for_down,
    one_expert,
    per_expert,
    per_shard,
    replicated,
    without_metadata,
)
from moe_jax._layer.settings import (
    Settings,
    check_settings,
    choices_of,
    layout_of,
    shared_activation_of,
    sizes_of,
)
from moe_jax._parallel.layout import Layout
from moe_jax._quant.array import format_of
from moe_jax._quant.format import WeightFormat, resolve_format

NAMES = (
    *("w_router", "b_router", "selection_bias", "shared_w_router"),
    *AXES,
    *(SHARED + name for name in AXES),
    *("router_norm_scale", "expert_scale", "routing_table"),
    *("w_latent_in", "w_latent_out", "latent_norm_scale", "b_output", "output_norm_scale"),
)
_ONES = jax.nn.initializers.ones


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    init: Initializer
    metadata: Mapping[str, Any] = MappingProxyType({})
    format: WeightFormat | None = None  # If set, `init` makes a `QuantizedArray`.


def parameters(settings: Settings) -> dict[str, Parameter | None]:
    """Every weight that a layer can have, with None for those this one lacks."""
    check_settings(settings)
    kernel_init, down_init = settings.kernel_init, settings.down_init
    router_init, bias_init = settings.router_init, settings.bias_init
    hidden, latent, experts = settings.hidden_size, settings.latent_size, choices_of(settings)
    layout, sizes = layout_of(settings), sizes_of(settings)
    shared_sizes = {"H": hidden, "I": settings.shared_intermediate_size}
    activation = resolve_activation(settings.activation)
    weight_format = resolve_format(settings.weight_format)

    def optional(wanted: Any, shape: tuple[int, ...], init: Initializer) -> Parameter | None:
        return Parameter(shape, replicated(init, layout)) if wanted else None

    found = {
        "w_router": optional(True, (hidden, experts), router_init),
        "b_router": optional(settings.use_router_bias, (experts,), without_metadata(bias_init)),
        "shared_w_router": optional(
            settings.use_shared_gate, (hidden, 1), without_metadata(router_init)
        ),
    }
    for name, axes in AXES.items():
        is_matrix = name in MATRICES
        wanted, wants_shared = (
            (is_matrix or settings.use_bias) and (each.is_gated or not name.endswith("gate"))
            for each in (activation, shared_activation_of(settings))
        )
        matrix_init = (down_init or for_down(kernel_init)) if name == "w_down" else kernel_init
        init = matrix_init if is_matrix else bias_init
        own_format = weight_format if is_matrix else None
        shape, shared_shape = shape_of(name, sizes, None), tuple(shared_sizes[a] for a in axes[1:])
        if layout is None:
            routed = Parameter(shape, per_expert(init, own_format), format=own_format)
            shared = Parameter(shared_shape, one_expert(init))
        else:
            routed = _split(layout, name, shape, init, own_format)
            shared = _split(layout, SHARED + name, shared_shape, init, None)
        found[name] = routed if wanted else None
        found[SHARED + name] = (
            shared if wants_shared and settings.shared_intermediate_size else None
        )
    found |= {  # After the others, which so keep their random keys.
        "router_norm_scale": optional(settings.use_router_norm, (hidden,), _ONES),
        "expert_scale": optional(settings.use_expert_scale, (experts,), _ONES),
        "w_latent_in": optional(latent, (hidden, latent), one_expert(kernel_init)),
        "w_latent_out": optional(latent, (latent, hidden), one_expert(kernel_init)),
        "latent_norm_scale": optional(settings.use_latent_norm, (latent,), _ONES),
        "b_output": optional(settings.use_output_bias, (hidden,), without_metadata(bias_init)),
        "output_norm_scale": optional(settings.use_output_norm, (hidden,), _ONES),
    }
    return _with_metadata(found, settings.param_metadata or {})


def _split(
    layout: Layout,
    name: str,
    whole_shape: tuple[int, ...],
    init: Initializer,
    weight_format: WeightFormat | None,
) -> Parameter:
    shape = tuple(map(operator.floordiv, whole_shape, layout.manual_shards(name)))
    init = per_shard(init, weight_format, layout, name, whole_shape)
    return Parameter(shape, init, layout.metadata(name), weight_format)


def _with_metadata(
    found: dict[str, Parameter | None], metadata: Mapping[str, Mapping[str, Any]]
) -> dict[str, Parameter | None]:
    for name, entries in metadata.items():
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
        found[name] = parameter._replace(
            init=without_metadata(parameter.init), metadata={**parameter.metadata, **entries}
        )
    return found


def state_shapes(settings: Settings) -> dict[str, tuple[int, ...] | None]:
    """Of the arrays that are not trained, with None for those this layer lacks."""
    rows = settings.routing_table_size
    return {
        "selection_bias": (choices_of(settings),) if settings.use_selection_bias else None,
        "routing_table": (rows, settings.top_k) if rows else None,
    }


def initial_state(settings: Settings, name: str) -> jax.Array:
    shape, layout = state_shapes(settings)[name], layout_of(settings)
    assert shape is not None
    if name == "routing_table":  # Tokens take the experts in turn.
        array = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape) % choices_of(settings)
    else:
        array = jnp.zeros(shape, jnp.float32)
    return layout.replicate(array) if layout else array


def shapes_of(settings: Settings) -> dict[str, tuple[int, ...]]:
    """Of every array that this layer has."""
    shapes = {name: each and each.shape for name, each in parameters(settings).items()}
    return {name: shape for name, shape in (shapes | state_shapes(settings)).items() if shape}


def check_arrays(settings: Settings, arrays: Mapping[str, jax.Array]) -> None:
    """Raises unless `arrays` are what `settings` call for: users can replace either."""
    found = parameters(settings)
    shapes = {name: parameter and parameter.shape for name, parameter in found.items()}
    for name, shape in (shapes | state_shapes(settings)).items():
        if shape is None and name in arrays:
            raise ValueError(f"{name} is set, but this layer's settings do not call for it.")
        if shape is not None and name not in arrays:
            raise ValueError(f"{name} is missing, but this layer's settings call for it.")
        if shape is not None and arrays[name].shape != shape:
            raise ValueError(
                f"For this layer's sizes, {name} must have shape {shape}, "
                f"but got {arrays[name].shape}."
            )
    if "routing_table" in arrays and not jnp.issubdtype(arrays["routing_table"].dtype, jnp.integer):
        raise TypeError(
            f"routing_table must hold integers, but is {arrays['routing_table'].dtype}. When you "
            "cast a model, cast only its floats."
        )
    for name, parameter in found.items():
        if parameter and (held := format_of(arrays[name])) != parameter.format:
            raise ValueError(
                f"{name} has weight format {held}, but this layer's settings call for "
                f"{parameter.format}. Use moe_jax.quantize or dequantize to change it."
            )


def experts_in(arrays: Mapping[str, Any], prefix: str = "") -> Experts:
    return Experts(**{name: arrays.get(prefix + name) for name in AXES})  # type: ignore[arg-type]
