"""Reading tensors from a safetensors file.

The safetensors library checks the file, but the bytes are read here: its NumPy reader has no
float8, and what it maps into memory stays resident until the file is closed.
"""

import dataclasses
import json
import math
from collections.abc import Collection
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax._checkpoints.extra import import_extra
from moe_jax._checkpoints.files import refuse_pointer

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
