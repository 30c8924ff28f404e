"""The layer's parameters. Their names and shapes are a stored format: see docs/layer.md."""

import math
import operator
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.typing import Initializer

from moe_jax._experts.activations import resolve_activation
from moe_jax._experts.weights import (
    ADAPTER_AXES,
    AXES,
    EVERY_AXES,
    MATRICES,
    SHARED,
    Experts,
    adapter_names,
    prefix_of,
    shape_of,
)
from moe_jax._layer.initializers import (
    for_down,
    one_expert,
    per_expert,
    per_shard,
    replicated,
    without_metadata,
)
from moe_jax._layer.settings import (
    FORMAT_SETTINGS,
    Settings,
    adapted_matrices,
    check_settings,
    choices_of,
    held_format,
    layout_of,
    lora_scale,
    shared_activation_of,
    sizes_of,
)
from moe_jax._parallel.layout import Layout
from moe_jax._quant.array import format_of
from moe_jax._quant.format import WeightFormat

# By the name of each array of an adapter: that of its matrix.
ADAPTERS = {
    name: prefix + matrix
    for prefix in ("", SHARED)
    for matrix in MATRICES
    for name in adapter_names(prefix + matrix)
}
NAMES = (
    *("w_router", "b_router", "selection_bias", "shared_w_router"),
    *AXES,
    *(SHARED + name for name in AXES),
    *("router_norm_scale", "expert_scale", "routing_table"),
    *("w_latent_in", "w_latent_out", "latent_norm_scale", "b_output", "output_norm_scale"),
    *ADAPTERS,
)
_ONES, _ZEROS = jax.nn.initializers.ones, jax.nn.initializers.zeros
# Uniform within ±1 / √inputs, as in PEFT, so that its learning rates carry over.
_LORA_A = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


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
    layout, sizes = layout_of(settings), sizes_of(settings) | {"R": settings.lora_rank}
    shared_sizes = sizes | {"H": hidden, "I": settings.shared_intermediate_size}
    activation = resolve_activation(settings.activation)

    def optional(wanted: Any, shape: tuple[int, ...], init: Initializer) -> Parameter | None:
        return Parameter(shape, replicated(init, layout)) if wanted else None

    def of_experts(name: str, init: Initializer) -> Parameter:
        own_format = held_format(settings, name)
        if is_shared := name.startswith(SHARED):
            shape = tuple(shared_sizes[a] for a in EVERY_AXES[name.removeprefix(SHARED)][1:])
        else:
            shape = shape_of(name, sizes, None)
        if layout is not None:
            return _split(layout, name, shape, init, own_format)
        init = (one_expert if is_shared else per_expert)(init, own_format)
        return Parameter(shape, init, format=own_format)

    found = {
        "w_router": optional(True, (hidden, experts), router_init),
        "b_router": optional(settings.use_router_bias, (experts,), without_metadata(bias_init)),
        "shared_w_router": optional(
            settings.use_shared_gate, (hidden, 1), without_metadata(router_init)
        ),
    }
    for name in AXES:
        is_matrix = name in MATRICES
        wanted, wants_shared = (
            (is_matrix or settings.use_bias) and (each.is_gated or not name.endswith("gate"))
            for each in (activation, shared_activation_of(settings))
        )
        matrix_init = (down_init or for_down(kernel_init)) if name == "w_down" else kernel_init
        init = matrix_init if is_matrix else bias_init
        has_shared = wants_shared and settings.shared_intermediate_size
        found[name] = of_experts(name, init) if wanted else None
        found[SHARED + name] = of_experts(SHARED + name, init) if has_shared else None
    found |= {  # After the others, which so keep their random keys.
        "router_norm_scale": optional(settings.use_router_norm, (hidden,), _ONES),
        "expert_scale": optional(settings.use_expert_scale, (experts,), _ONES),
        "w_latent_in": optional(latent, (hidden, latent), one_expert(kernel_init)),
        "w_latent_out": optional(latent, (latent, hidden), one_expert(kernel_init)),
        "latent_norm_scale": optional(settings.use_latent_norm, (latent,), _ONES),
        "b_output": optional(settings.use_output_bias, (hidden,), without_metadata(bias_init)),
        "output_norm_scale": optional(settings.use_output_norm, (hidden,), _ONES),
    }
    found |= dict.fromkeys(ADAPTERS)
    for a, b in map(adapter_names, adapted_matrices(settings)):
        found |= {a: of_experts(a, _LORA_A), b: of_experts(b, _ZEROS)}
    return _with_metadata(found, settings.param_metadata or {})


def adapter_axis_names(name: str, of_matrix: Sequence[Any], rank: int) -> tuple[Any, ...]:
    """An adapter lies as its matrix does, which has `rank` axes, but is whole along R."""
    *stack, inputs, outputs = list(of_matrix) + [None] * (rank - len(of_matrix))
    is_a = ADAPTER_AXES[name.removeprefix(SHARED)].endswith("R")
    return (*stack, inputs, None) if is_a else (*stack, None, outputs)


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


def check_arrays(settings: Settings, arrays: Mapping[str, Any]) -> None:
    """Raises unless `arrays` are what `settings` call for: users can replace either."""
    found = parameters(settings)
    shapes = {name: parameter and parameter.shape for name, parameter in found.items()}
    for name, shape in (shapes | state_shapes(settings)).items():
        if shape is None and name in arrays:
            raise ValueError(f"{name} is set, but this layer's settings do not call for it.")
        if shape is not None and name not in arrays:
            raise ValueError(f"{name} is missing, but this layer's settings call for it.")
        if isinstance(arrays.get(name), Mapping):  # `nnx.update` puts anything in a parameter.
            raise ValueError(
                f"{name} is not quantised in this layer, but was given {', '.join(arrays[name])}. "
                f"Build the layer with the checkpoint's {FORMAT_SETTINGS[prefix_of(name)]}."
            )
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


def experts_in(settings: Settings, arrays: Mapping[str, Any], prefix: str = "") -> Experts:
    """Each B takes alpha / rank in, in float32, so that a later cast rounds it only once."""
    own: dict[str, Any] = {name: arrays.get(prefix + name) for name in EVERY_AXES}
    for _, b in map(adapter_names, MATRICES):
        if own[b] is not None and (scale := lora_scale(settings)) != 1:
            own[b] = own[b].astype(jnp.float32) * scale
    return Experts(**own)
