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
from moe_jax._layer.settings import Settings, check_settings

_PREDICTION_LAYERS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"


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

    def empty_layer(self, layer: int, settings: Mapping[str, Any]) -> MoE:
        """A module whose parameters are only shapes, so that no random weights are drawn."""
        arguments = self.arguments(layer)
        if fixed := sorted(settings.keys() & {*arguments, "weight_format", "param_dtype"}):
            raise TypeError(f"The checkpoint decides {fixed[0]}, so load_layer does not take it.")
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
