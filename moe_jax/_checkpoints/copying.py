"""Makes a copy of a checkpoint that takes its name only once it is whole."""

import contextlib
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path, PureWindowsPath

from moe_jax._checkpoints.files import Folder, Source, listing

_CONFIG = "config.json"
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx(_data\w*|\.data)?|ot|tflite)"
    r"(\.index\.json)?$"
)


def check_destination(folder: Path, source: Source) -> None:
    if isinstance(source, Folder) and folder.is_relative_to(source.path.resolve()):
        raise ValueError(f"{folder} is the source checkpoint or lies within it. Give a new folder.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(
            f"{folder} exists, and is not an empty folder. moe_jax overwrites nothing."
        )
    if os.path.ismount(folder) or folder == Path.cwd():
        raise ValueError(f"{folder} is in use and cannot be replaced. Give a new folder inside it.")


@contextlib.contextmanager
def whole_or_absent(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to fill, which takes the name if nothing is raised."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = folder.with_name(f".{folder.name}.partial-{secrets.token_hex(4)}")
    partial.mkdir()
    try:
        yield partial
        if folder.exists():
            folder.rmdir()  # This fails if something has been put there since.
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def copy_of(source: Source, weight_files: Collection[str], folder: Path) -> Iterator[Path]:
    """Yields a hidden folder to change, which has no config.json until the very end."""
    with whole_or_absent(folder) as partial:
        for name in _files_to_copy(source, weight_files):
            _copy(source, name, partial)
        yield partial
        for path in partial.rglob("*"):
            sync(path)
        sync(_copy(source, _CONFIG, partial))


def _files_to_copy(source: Source, weight_files: Collection[str]) -> list[str]:
    names = {
        name
        for name in source.names(nested=True)
        if not any(part.startswith(".") for part in PureWindowsPath(name).parts)
    }
    if others := {name for name in names if _WEIGHTS.search(name)}.difference(weight_files):
        warnings.warn(
            f"save_layers leaves out {listing(others, 5)}, which may hold the old weights in "
            "another form. Copy any that the model needs.",
            stacklevel=2,
        )
    return sorted((names - others - {_CONFIG}).union(weight_files))


def _copy(source: Source, name: str, folder: Path) -> Path:
    if (path := source.find(name)) is None:
        raise FileNotFoundError(f"{source} lacks {name}.")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    # Contents only: a link would lead back into the source, and its mode may forbid writing.
    return shutil.copyfile(path, folder / name)


def sync(path: Path) -> None:
    """Some file systems report a full disk only now."""
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
