"""From layers to a whole checkpoint."""

import collections
import itertools
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._checkpoints.contents import Contents
from moe_jax._checkpoints.copying import check_destination, copy_of
from moe_jax._checkpoints.encodings.methods import Quantization
from moe_jax._checkpoints.files import Folder, listing, open_source
from moe_jax._checkpoints.model import Model
from moe_jax._checkpoints.tensors import Weights
from moe_jax._checkpoints.writer import blurs_change, check_formats, write_parameter
from moe_jax._layer.nnx_module import MoE
from moe_jax._layer.parameters import NAMES, check_arrays

type Parameter = tuple[int, str, Any]  # A layer's number, a name, and the value on the host.


@with_standard_promotion
def save_layers(
    folder: str | os.PathLike[str],
    layers: Mapping[int, MoE],
    *,
    like: str | os.PathLike[str],
    ignore_settings: Collection[str] = (),
    revision: str | None = None,
    token: str | bool | None = None,
) -> None:
    """Writes a whole Hugging Face checkpoint, which equals `like` but for these MoE blocks.

    It has the source's files, names, layouts, dtypes and encoding. Values are rounded to those
    dtypes, and changed floats are quantised, with a warning, where the source has codes. The folder
    appears only once it is whole. If the layers span several processes, all of the job's processes
    must call this, and the first writes.

    Args:
      folder: A new or empty folder.
      layers: By decoder layer, an NNX `MoE` with the settings that `load_layer` gives it.
      like: The source: a folder, or the id of a Hub repository, all of which is fetched.
      ignore_settings: As for `load_layer`.
      revision: As for `load_layer`.
      token: As for `load_layer`.

    Raises:
      OSError: The folder has something in it, a file is missing, or the disk is full.
      ValueError: A layer does not fit the source, or the source is damaged or unsupported.
    """
    path, layers = checked_folder(folder), checked_layers(layers)
    if adapted := [number for number, layer in layers.items() if layer.lora_rank]:
        raise ValueError(
            f"layers[{adapted[0]}] has adapters, for which the checkpoint has no place. Save "
            "moe_jax.merge_lora(layer) instead, or write them with save_adapters."
        )

    def write(parameters: Iterator[Parameter]) -> None:
        _write(path, Model(open_source(like, revision, token), ignore_settings), layers, parameters)

    write_once("save_layers", write, layers, NAMES)


def checked_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise TypeError(f"folder must be a path, but got {folder!r}.")
    return Path(folder).expanduser().resolve()


def checked_layers(layers: Any) -> dict[int, MoE]:
    if not isinstance(layers, Mapping):
        raise TypeError(
            "layers must map each layer's number to its MoE, as in {3: layer}, but got a "
            f"{type(layers).__name__}."
        )
    for number, layer in layers.items():
        checks.count("A key of layers", number, least=0)
        checks.instance(f"layers[{number}]", layer, MoE)
        check_arrays(layer, layer._arrays())
    return {int(number): layer for number, layer in layers.items()}


def write_once(
    caller: str,
    write: Callable[[Iterator[Parameter]], None],
    layers: Mapping[int, MoE],
    names: Collection[str],
) -> None:
    """Gives `write` these arrays of the layers: in the first process, if they span several."""
    parameters, has_written = _on_the_host(layers, names), False
    if all(map(_is_here, jax.tree.leaves(layers))):
        return write(parameters)
    try:
        if jax.process_index() == 0:
            write(parameters)
            has_written = True
    finally:  # Even after an error, or the other processes would wait for ever.
        collections.deque(parameters, maxlen=0)
        has_written = multihost_utils.broadcast_one_to_all(np.bool_(has_written))
    if not has_written:
        raise RuntimeError(f"{caller} failed in process 0, whose error says why.")


def _write(
    folder: Path, model: Model, layers: Mapping[int, MoE], parameters: Iterator[Parameter]
) -> None:
    check_destination(folder, model.source)
    for number, layer in layers.items():
        model.check_layer(number, layer)
    quantization = Quantization(model.source, model.configs)

    def contents_of(weights: Weights) -> dict[int, Contents]:
        return {n: Contents(model, weights, quantization, n, layer) for n, layer in layers.items()}

    with Weights(model.source) as old:
        sources = contents_of(old)
        for number, layer in layers.items():
            check_formats(sources[number], layer)
        with (
            copy_of(model.source, old.files, folder) as partial,
            Weights(Folder(partial), "r+b") as new,
        ):
            copies, rounded, blurred = contents_of(new), [], []
            for (number, _), group in itertools.groupby(parameters, _with_its_gate):
                values = {name: value for _, name, value in group}
                with jax.set_mesh(None):  # This process works alone.
                    for name in values:
                        if write_parameter(sources[number], copies[number], name, values):
                            rounded.append(f"layer {number}'s {name}")
                        elif _is_wide(values[name]) and blurs_change(
                            sources[number], copies[number], name, values[name]
                        ):
                            blurred.append(f"layer {number}'s {name}")
            if blurred:
                warnings.warn(
                    f"save_layers rounded {listing(blurred, 6)} to the source's dtype, with an "
                    "error of over a tenth of the change. save_adapters keeps adapters whole.",
                    stacklevel=2,
                )
            if rounded:
                warnings.warn(
                    f"save_layers quantised {listing(rounded, 6)}, as the source has codes there. "
                    "Changes that are smaller than a step of its format may be lost.",
                    stacklevel=2,
                )


def _is_wide(value: Any) -> bool:
    return getattr(value, "dtype", None) == np.float32


def _with_its_gate(parameter: Parameter) -> tuple[int, str]:
    return parameter[0], parameter[1].replace("w_gate", "w_up")


def _is_here(array: Any) -> bool:
    return getattr(array, "is_fully_addressable", True)


def _on_the_host(layers: Mapping[int, MoE], names: Collection[str]) -> Iterator[Parameter]:
    def fetch(array: jax.Array) -> np.ndarray:
        if _is_here(array):
            return np.asarray(array.copy())  # An array keeps its host copy for as long as it lives.
        with jax.set_mesh(None):
            return multihost_utils.process_allgather(array, tiled=True)

    for number in sorted(layers):
        for name, value in layers[number]._arrays().items():
            if name in names:
                yield number, name, jax.tree.map(fetch, value)
