"""Finding and reading a checkpoint's tensors, in one safetensors file or in shards."""

import difflib
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from moe_jax._checkpoints.files import listing, open_safetensors, read_json
from moe_jax._checkpoints.sources import Source

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth")
_FLOATS = ("F32", "BF16", "F16")


class Weights:
    """Knows which file holds each tensor, and fetches a shard only when it is read."""

    def __init__(self, source: Source) -> None:
        # The same order as transformers, which matters when an old save lies beside a new one.
        path = source.find(_SINGLE_FILE, _INDEX)
        if path is None:
            raise _no_weights(source)
        self._source, self._catalogue = source, path
        if path.name == _INDEX:
            self._shards = _read_index(path)
        else:
            with open_safetensors(path) as file:
                self._shards = dict.fromkeys(file.keys(), _SINGLE_FILE)

    def read(self, spellings: Sequence[str], shape: tuple[int, ...]) -> np.ndarray:
        """Reads the tensor that goes by one of these names, and must have this shape."""
        name = self._stored_name(spellings)
        path = self._source.find(self._shards[name])
        if path is None:
            raise FileNotFoundError(
                f"{self._source} lacks {self._shards[name]}, where {self._catalogue} puts {name}."
            )
        with open_safetensors(path) as file:
            if name not in file.keys():  # noqa: SIM118 (the file is not a mapping)
                raise ValueError(f"{path} lacks {name}, though {self._catalogue} puts it there.")
            header = file.get_slice(name)
            if header.get_dtype() not in _FLOATS:
                raise ValueError(
                    f"{name} in {path} is stored as {header.get_dtype()}, but load_layer reads "
                    "only float32, bfloat16 and float16, and no quantised weights."
                )
            if tuple(header.get_shape()) != shape:
                raise ValueError(
                    f"{name} in {path} has shape {tuple(header.get_shape())}, "
                    f"but config.json calls for {shape}."
                )
            return np.asarray(file.get_tensor(name))

    def _stored_name(self, spellings: Sequence[str]) -> str:
        found = [name for name in spellings if name in self._shards]
        if len(found) > 1:
            raise ValueError(
                f"{self._catalogue} has both {' and '.join(found)}, which name the same weights. "
                "Keep one."
            )
        if not found:
            nearest = difflib.get_close_matches(spellings[0], self._shards, cutoff=0)
            raise ValueError(
                f"{self._catalogue} lacks the tensor {' or '.join(spellings)}. "
                f"The nearest it has: {listing(nearest)}."
            )
        return found[0]


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise ValueError(f"{path} must have a weight_map from tensor names to file names.")
    for shard in set(shards.values()):
        # This judges the name and not where it resolves to, since the Hub's cache is made of
        # links that leave the folder. Windows's rules cover both separators, and drives.
        name = PureWindowsPath(shard)
        if name.anchor or ".." in name.parts:
            raise ValueError(f"{path} points outside its folder, at {shard!r}.")
    return shards


def _no_weights(source: Source) -> FileNotFoundError:
    names = source.names()
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        detail = (
            f"load_layer never opens pickles such as {listing(pickles, 3)}, since they can run "
            "code. Save the model as safetensors with transformers' save_pretrained."
        )
    else:
        detail = f"It holds {listing(names)}."
    return FileNotFoundError(f"{source} has neither {_SINGLE_FILE} nor {_INDEX}. {detail}")
