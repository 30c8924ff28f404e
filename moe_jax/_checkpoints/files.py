"""Opening JSON and safetensors files, with errors that say what is wrong with which."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from moe_jax._checkpoints.extra import import_extra

_LFS_POINTER = b"version https://git-lfs"


def read_json(path: Path) -> dict[str, Any]:
    _refuse_pointer(path)
    try:
        # Given bytes, json detects byte-order marks, UTF-16 and UTF-32.
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds {content!r:.40}.")
    return content


def open_safetensors(path: Path) -> Any:
    """A context manager that maps the file. Only the tensors asked for are read."""
    safetensors = import_extra("safetensors", "to read weights")
    _refuse_pointer(path)
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} ({path.stat().st_size:,} bytes) is cut off, or is not a safetensors file: "
            f"{error}. Download or copy it again."
        ) from error


def listing(names: Iterable[str], most: int = 12) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return (", ".join(ordered[:most]) or "nothing") + rest


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(
                f"{path} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in its repository."
            )
