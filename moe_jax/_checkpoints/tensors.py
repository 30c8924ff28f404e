"""Finding and reading a checkpoint's tensors, in one safetensors file or in shards.

The safetensors library checks the file, but the bytes are read here: its NumPy reader has no
float8, and what it maps into memory stays resident until the file is closed.
"""

import dataclasses
import difflib
import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax._checkpoints.files import Source, import_extra, listing, read_json, refuse_pointer

FLOATS = "F32", "BF16", "F16"
DTYPES: dict[str, DTypeLike] = {
    "F32": np.float32,
    "BF16": jnp.bfloat16,
    "F16": np.float16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I32": np.int32,
    "U8": np.uint8,
}
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth")
_LENGTH_BYTES = 8  # A file is its header's length, the header in JSON, and then the data.


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    offset: int

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"

    def read(
        self, shape: tuple[int, ...], dtypes: Collection[str], index: int | None = None
    ) -> np.ndarray:
        """Checks the tensor, then reads all of it or only `tensor[index]`."""
        if self.dtype not in dtypes:
            raise ValueError(
                f"{self} is stored as {self.dtype}, but should be {' or '.join(dtypes)}."
            )
        if self.shape != shape:
            raise ValueError(f"{self} has shape {self.shape}, but config.json calls for {shape}.")
        dtype = np.dtype(DTYPES[self.dtype])
        shape = shape if index is None else shape[1:]
        size = math.prod(shape) * dtype.itemsize
        data = np.fromfile(self.path, np.uint8, size, offset=self.offset + size * (index or 0))
        return data.view(dtype).reshape(shape)


def tensors_in(path: Path) -> dict[str, Tensor]:
    safetensors = import_extra("safetensors", "to read weights")
    refuse_pointer(path)
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} ({path.stat().st_size:,} bytes) is cut off, or is not a safetensors file: "
            f"{error}. Download or copy it again."
        ) from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        data_start = file.tell()

    def tensor(name: str) -> Tensor:
        entry = header[name]
        offset = data_start + entry["data_offsets"][0]
        return Tensor(name, path, entry["dtype"], tuple(entry["shape"]), offset)

    return {name: tensor(name) for name in names}


class Weights:
    """Knows which file holds each tensor, and fetches a shard only when it is needed."""

    def __init__(self, source: Source) -> None:
        # The same order as transformers, which matters when an old save lies beside a new one.
        path = source.find(_SINGLE_FILE, _INDEX)
        if path is None:
            raise _no_weights(source)
        self._source, self.catalogue = source, path
        self._opened: dict[str, dict[str, Tensor]] = {}
        if path.name == _INDEX:
            self._shards = _read_index(path)
        else:
            self._opened[_SINGLE_FILE] = tensors_in(path)
            self._shards = dict.fromkeys(self._opened[_SINGLE_FILE], _SINGLE_FILE)
        self.names = self._shards.keys()

    def tensor(self, name: str) -> Tensor:
        if name not in self._shards:
            raise self.lacks([name])
        shard = self._shards[name]
        if shard not in self._opened:
            path = self._source.find(shard)
            if path is None:
                raise FileNotFoundError(
                    f"{self._source} lacks {shard}, where {self.catalogue} puts {name}."
                )
            self._opened[shard] = tensors_in(path)
        if name not in self._opened[shard]:
            raise ValueError(f"{shard} lacks {name}, though {self.catalogue} puts it there.")
        return self._opened[shard][name]

    def lacks(self, spellings: Sequence[str]) -> ValueError:
        # difflib is too slow for the 100,000 names of a large model, so it gets a shortlist.
        words = set(spellings[0].split("."))
        related = sorted(self.names, key=lambda name: len(words ^ set(name.split("."))))[:100]
        nearest = difflib.get_close_matches(spellings[0], related, cutoff=0)
        return ValueError(
            f"{self.catalogue} lacks the tensor {' or '.join(spellings)}. "
            f"The nearest it has: {listing(nearest)}."
        )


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
