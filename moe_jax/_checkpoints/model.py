"""All that config.json says about a checkpoint's MoE blocks."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from flax import nnx

from moe_jax._checkpoints.config import Config, read_configs
from moe_jax._checkpoints.families.family import Family
from moe_jax._checkpoints.families.table import FAMILIES, REFUSED
from moe_jax._checkpoints.files import Source, runs
from moe_jax._layer.nnx_module import MoE
from moe_jax._layer.settings import (
    FORMAT_SETTINGS,
    OF_ADAPTERS,
    ONLY_TO_BUILD,
    Settings,
    check_settings,
)

_PREDICTION_LAYERS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"
# The settings on which config.json has no say.
_FREE = (
    *("dtype", "param_dtype", "router_dtype", "compute_format", *FORMAT_SETTINGS.values()),
    *("batch_invariant", "backend", "parallel", *OF_ADAPTERS, *ONLY_TO_BUILD),
)


class Model:
    def __init__(self, source: Source, ignore_settings: Collection[str]) -> None:
        if isinstance(ignore_settings, str) or not isinstance(ignore_settings, Collection):
            raise TypeError(f"ignore_settings must be a list of names, not {ignore_settings!r}.")
        self.source, self._ignored = source, ignore_settings
        self.configs = read_configs(source)
        self.family = _family_of(self.configs)
        self.config = self.family.completed(self.configs[0])
        self._is_sparse = self.family.layers(self.config)
        self.moe_layers = [layer for layer, is_sparse in enumerate(self._is_sparse) if is_sparse]

    def names_of(self, layer: int) -> list[str]:
        """What the decoder layer may be called within the language model."""
        names = [f"layers.{layer}.", f"blocks.{layer}."]
        extra = layer - len(self._is_sparse)
        return names if extra < 0 else [*names, f"mtp.{extra}.", f"mtp.layers.{extra}."]

    @property
    def root(self) -> str:
        """What transformers calls the language model once it has loaded the whole one."""
        is_alone = len(self.configs) == 1 and self.config.values["model_type"] in FAMILIES
        return "model" if is_alone else self.family.held.nest

    def is_past_the_end(self, layer: int) -> bool:
        return layer >= len(self._is_sparse)

    def no_such_layer(self, layer: int) -> ValueError:
        cause = f"Layer {layer} is dense, according to {self.config.path}."
        if self.is_past_the_end(layer):
            count = len(self._is_sparse)
            cause = (
                f"layer must be between 0 and {count - 1}, as the number of layers in "
                f"{self.config.path} is {count}, but got {layer}."
            )
        return ValueError(f"{cause} The MoE layers are: {runs(self.moe_layers)}.")

    def arguments(self, layer: int) -> dict[str, Any]:
        """Those of `MoE`."""
        if layer not in self.moe_layers and layer not in self._prediction_layers:
            raise self.no_such_layer(layer)
        config = dataclasses.replace(self.config, layer=layer)
        arguments = self.family.arguments(config, self._ignored)
        try:
            check_settings(Settings(**arguments))
        except ValueError as error:
            raise ValueError(f"{config.path} describes no valid layer: {error}") from error
        return arguments

    def check_layer(self, number: int, layer: MoE) -> None:
        """Raises unless it has the settings of this block."""
        expected = Settings(**self.arguments(number))
        for name in (field.name for field in dataclasses.fields(Settings)):
            if name not in _FREE and getattr(layer, name) != getattr(expected, name):
                raise ValueError(
                    f"layers[{number}] has {name}={getattr(layer, name)!r}, but {self.config.path} "
                    f"calls for {getattr(expected, name)!r}. That model would compute something "
                    "else."
                )

    def empty_layer(self, layer: int, settings: Mapping[str, Any]) -> MoE:
        """A module whose parameters are only shapes, so that no random weights are drawn."""
        arguments = self.arguments(layer)
        if fixed := sorted(settings.keys() & {*arguments, "weight_format", "param_dtype"}):
            raise TypeError(f"The checkpoint decides {fixed[0]}, so load_layer does not take it.")
        if settings.get("shared_weight_format") is not None:
            raise TypeError(
                "The checkpoint decides shared_weight_format, so load_layer takes only None for "
                "it, which gives a shared expert of floats."
            )
        if adapters := sorted(settings.keys() & set(OF_ADAPTERS)):
            raise TypeError(f"load_layer does not take {adapters[0]}. Call add_lora on its result.")
        quick_to_trace = dict.fromkeys(["kernel_init", "router_init"], nnx.initializers.zeros)
        arguments |= {**quick_to_trace, **settings}
        return nnx.eval_shape(lambda: MoE(**arguments, rngs=nnx.Rngs(0)))

    @functools.cached_property
    def _prediction_layers(self) -> range:
        """Where multi-token-prediction blocks are, if they were stored."""
        keys = [key for key in _PREDICTION_LAYERS if key in self.config]
        extra = max([self.family.prediction_layers, *(self.config.count(k, least=0) for k in keys)])
        return range(len(self._is_sparse), len(self._is_sparse) + extra)


def _family_of(configs: list[Config]) -> Family:
    config = next((each for each in configs if each.values.get("model_type")), configs[0])
    name = str(config.whole("model_type"))
    # Some publishers give a language model the type of the multimodal one around it.
    for each in name, f"{name}_text":
        if each in REFUSED:
            raise config.unsupported("model_type", REFUSED[each])
        if each in FAMILIES:
            return FAMILIES[each]
    raise config.unsupported("model_type", f"It knows {', '.join(FAMILIES)}.")
