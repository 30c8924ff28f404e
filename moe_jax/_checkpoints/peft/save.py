"""From layers with adapters to a folder that PEFT loads."""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from moe_jax._checkpoints.copying import check_destination, sync, whole_or_absent
from moe_jax._checkpoints.files import import_extra, open_source
from moe_jax._checkpoints.model import Model
from moe_jax._checkpoints.peft.targets import CONFIG, WEIGHTS, Target, held_targets
from moe_jax._checkpoints.save import Parameter, checked_folder, checked_layers, write_once
from moe_jax._experts.weights import adapter_names
from moe_jax._layer.nnx_module import MoE
from moe_jax._layer.parameters import ADAPTERS
from moe_jax._layer.settings import adapted_matrices


def save_adapters(
    folder: str | os.PathLike[str],
    layers: Mapping[int, MoE],
    *,
    like: str | os.PathLike[str],
    ignore_settings: Collection[str] = (),
    revision: str | None = None,
    token: str | bool | None = None,
) -> None:
    """Writes the layers' adapters, in float32, for `peft.PeftModel.from_pretrained`.

    Nothing else of the layers is written. The folder appears only once it is whole. If the layers
    span several processes, all of the job's processes must call this, and the first writes.

    Args:
      folder: A new or empty folder.
      layers: By decoder layer, an NNX `MoE` with adapters, and otherwise with the settings that
        `load_layer` gives it.
      like: The base model: a folder, or the id of a Hub repository. Only its config.json is read.
      ignore_settings: As for `load_layer`.
      revision: As for `load_layer`.
      token: As for `load_layer`.

    Raises:
      OSError: The folder has something in it, config.json is missing, or the disk is full.
      ValueError: A layer has no adapters or does not fit the model, or PEFT cannot adapt that.
    """
    path, layers = checked_folder(folder), checked_layers(layers)
    if not layers:
        raise ValueError("There are no adapters to save, as layers is empty.")
    if plain := [number for number, layer in layers.items() if not layer.lora_rank]:
        raise ValueError(f"layers[{plain[0]}] has no adapters to save.")

    def write(parameters: Iterator[Parameter]) -> None:
        model = Model(open_source(like, revision, token), ignore_settings)
        check_destination(path, model.source)
        targets = {number: _targets_of(model, number, layer) for number, layer in layers.items()}
        arrays = {(number, name): array for number, name, array in parameters}
        tensors: dict[str, np.ndarray] = {}
        for number, layer in layers.items():
            tensors |= _tensors_of(layer, targets[number], arrays, number)
        for held, spelled in model.family.held.respelled:
            tensors = {key.replace(held, spelled): tensor for key, tensor in tensors.items()}
        config = _config_for(layers, targets) | {
            "base_model_name_or_path": os.fspath(like),
            "revision": revision,
            "task_type": _task_of(model),
        }
        _write_files(path, tensors, config)

    write_once("save_adapters", write, layers, ADAPTERS)


def _targets_of(model: Model, number: int, layer: MoE) -> list[Target]:
    model.check_layer(number, layer)
    if model.is_past_the_end(number):
        raise ValueError(f"Layer {number} predicts further tokens, and transformers leaves it out.")
    targets = held_targets(model, f"{model.root}.layers.{number}.")
    return [target for target in targets if _adapters_in(target, layer)]


def _adapters_in(target: Target, layer: MoE) -> int:
    return len(set(target.layout.parameters).intersection(adapted_matrices(layer)))


def _tensors_of(
    layer: MoE, targets: list[Target], arrays: dict[tuple[int, str], np.ndarray], number: int
) -> dict[str, np.ndarray]:
    def stack(name: str) -> np.ndarray:
        array = arrays.pop((number, name)).astype(np.float32)
        return array.reshape(-1, *array.shape[-2:])  # The shared expert is a stack of one.

    adapters: Any = {m: tuple(map(stack, adapter_names(m))) for m in adapted_matrices(layer)}
    return {
        key: np.ascontiguousarray(tensor)
        for target in targets
        for key, tensor in zip(target.keys(targets), target.pack(adapters), strict=True)
    }


def _config_for(layers: Mapping[int, MoE], targets: Mapping[int, list[Target]]) -> dict[str, Any]:
    """A tensor that holds two adapters has twice the rank, and so twice the alpha."""
    first = layers[min(layers)]
    config: dict[str, Any] = {"peft_type": "LORA", "inference_mode": True, **_sizes(first, 1)}
    config |= {"target_modules": [], "target_parameters": []}
    config |= {"rank_pattern": {}, "alpha_pattern": {}}
    for number, layer in sorted(layers.items()):
        for target in targets[number]:
            name = target.name if target.is_stacked else target.module
            config["target_parameters" if target.is_stacked else "target_modules"].append(name)
            own = _sizes(layer, _adapters_in(target, layer))
            for key, pattern in ("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"):
                if own[key] != config[key]:
                    config[pattern][re.escape(name)] = own[key]
    return config


def _sizes(layer: MoE, adapters: int) -> dict[str, float]:
    alpha = adapters * float(layer.lora_alpha or layer.lora_rank)
    rank = adapters * int(layer.lora_rank)
    return {"r": rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha}


def _task_of(model: Model) -> str | None:
    architectures = model.configs[-1].values.get("architectures") or ()
    return "CAUSAL_LM" if any(str(name).endswith("ForCausalLM") for name in architectures) else None


def _write_files(folder: Path, tensors: dict[str, np.ndarray], config: dict[str, Any]) -> None:
    safetensors = import_extra("safetensors", "to write weights")
    save_file = import_extra("safetensors.numpy", "to write weights").save_file
    with whole_or_absent(folder) as partial:
        try:
            save_file(tensors, partial / WEIGHTS, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{folder / WEIGHTS} could not be written: {error}") from error
        sync(partial / WEIGHTS)
        (partial / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        shutil.copymode(partial / CONFIG, partial / WEIGHTS)  # safetensors may ignore the umask.
        sync(partial / CONFIG)
