"""Finding, reading and overwriting a checkpoint's tensors, in one safetensors file or in shards.

The safetensors library checks the file, but the bytes are read here: its NumPy reader has no
float8, and what it maps into memory stays resident until the file is closed.
"""

import contextlib
import dataclasses
import difflib
import functools
import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath
from typing import IO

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
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth")
_LENGTH_BYTES = 8  # A file is its header's length, the header in JSON, and then the data.
_MOST_OPEN = 100  # Shards. A process may be allowed as few as 256 open files.

type Box = tuple[range, ...]  # A run of consecutive indices along each axis.


class Shard:
    """A safetensors file, which stays open between reads."""

    def __init__(self, path: Path, mode: str) -> None:
        self.path, self._mode = path, mode
        self._file: IO[bytes] | None = None

    @property
    def file(self) -> IO[bytes]:
        self._file = self._file or self.path.open(self._mode)
        return self._file

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    @functools.cached_property
    def tensors(self) -> dict[str, "Tensor"]:
        safetensors = import_extra("safetensors", "to read weights")
        try:
            with safetensors.safe_open(self.path, framework="numpy") as checked:
                names = checked.keys()
        except safetensors.SafetensorError as error:
            refuse_pointer(self.path)
            raise ValueError(
                f"{self.path} ({self.path.stat().st_size:,} bytes) is cut off, or is not a "
                f"safetensors file: {error}. Download or copy it again."
            ) from error
        header = json.loads(self.file.read(int.from_bytes(self.file.read(_LENGTH_BYTES), "little")))
        data_start = self.file.tell()

        def tensor(name: str) -> Tensor:
            entry = header[name]
            offset = data_start + entry["data_offsets"][0]
            return Tensor(name, self, entry["dtype"], tuple(entry["shape"]), offset)

        return {name: tensor(name) for name in names}


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    shard: Shard
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    offset: int

    def __str__(self) -> str:
        return f"{self.name} in {self.shard.path}"

    def checked(
        self, dtypes: Collection[str], shape: tuple[int, ...], *others: tuple[int, ...]
    ) -> "Tensor":
        """This tensor as one of `shape`. It may be stored in one of the `others` instead."""
        if self.dtype not in dtypes:
            raise ValueError(
                f"{self} is stored as {self.dtype}, but should be {' or '.join(dtypes)}."
            )
        if self.shape not in (shape, *others):
            raise ValueError(f"{self} has shape {self.shape}, but config.json calls for {shape}.")
        return dataclasses.replace(self, shape=shape)

    def read(self, box: Box) -> np.ndarray:
        start, length = self._span(box)
        if length == math.prod(map(len, box)) * self._itemsize:
            return self._view(self._bytes(start, length), box)
        # Mapped for a moment, so that only the pages with a part of the box are fetched.
        span = np.memmap(self.shard.file, np.uint8, "r", start, length)
        return self._view(span, box).copy()

    def write(self, box: Box, values: np.ndarray) -> None:
        start, length = self._span(box)
        span = self._bytes(start, length)
        self._view(span, box)[...] = values
        self.shard.file.seek(start)
        self.shard.file.write(span.data)
        self.shard.file.flush()

    @property
    def _itemsize(self) -> int:
        return np.dtype(DTYPES[self.dtype]).itemsize

    @property
    def _strides(self) -> list[int]:
        return [self._itemsize * math.prod(self.shape[i + 1 :]) for i in range(len(self.shape))]

    def _span(self, box: Box) -> tuple[int, int]:
        """Where the box's first byte is in the file, and how far on its last one ends."""
        first, last = (
            sum(side[end] * stride for side, stride in zip(box, self._strides, strict=True))
            for end in (0, -1)
        )
        return self.offset + first, last - first + self._itemsize

    def _view(self, span: np.ndarray, box: Box) -> np.ndarray:
        return np.ndarray(tuple(map(len, box)), DTYPES[self.dtype], span, strides=self._strides)

    def _bytes(self, start: int, length: int) -> np.ndarray:
        span = np.empty(length, np.uint8)
        self.shard.file.seek(start)
        if self.shard.file.readinto(span) != length:  # type: ignore[attr-defined]
            raise OSError(f"{self.shard.path} was cut off while it was being read.")
        return span


class Weights(contextlib.AbstractContextManager["Weights"]):
    """Knows which file holds each tensor, and fetches a shard only when it is needed."""

    def __init__(self, source: Source, mode: str = "rb") -> None:
        # The same order as transformers, which matters when an old save lies beside a new one.
        path = source.find(_SINGLE_FILE, _INDEX)
        if path is None:
            raise _no_weights(source)
        self._source, self._mode, self.catalogue = source, mode, path
        self._opened: dict[str, Shard] = {}
        if path.name == _INDEX:
            self._shards = _read_index(path)
        else:
            self._opened[_SINGLE_FILE] = Shard(path, mode)
            self._shards = dict.fromkeys(self._opened[_SINGLE_FILE].tensors, _SINGLE_FILE)
        self.names = self._shards.keys()

    def __exit__(self, *_: object) -> None:
        with contextlib.ExitStack() as stack:
            for shard in self._opened.values():
                stack.callback(shard.close)

    @property
    def files(self) -> set[str]:
        return {self.catalogue.name, *self._shards.values()}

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
            for old in list(self._opened.values())[:-_MOST_OPEN]:
                old.close()
            self._opened[shard] = Shard(path, self._mode)
        if name not in self._opened[shard].tensors:
            raise ValueError(f"{shard} lacks {name}, though {self.catalogue} puts it there.")
        return self._opened[shard].tensors[name]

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
