"""A checkpoint's files, from a folder or the Hugging Face Hub, with errors that say which."""

import importlib
import itertools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

_LFS_POINTER = b"version https://git-lfs"
_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Source(Protocol):
    def find(self, *names: str) -> Path | None:
        """A local path to the first of these files that the checkpoint has."""

    def names(self, *, nested: bool = False) -> list[str]:
        """The checkpoint's files. With `nested`, it looks in subfolders that are not hidden."""


def open_source(
    source: str | os.PathLike[str], revision: str | None, token: str | bool | None
) -> Source:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise TypeError(f"source must be a folder or a Hub repository id, but got {source!r}.")
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        if revision is not None:
            raise ValueError(
                f"revision={revision!r} applies to a Hub repository, but {path} is a folder."
            )
        return Folder(path)
    if path.exists():
        raise NotADirectoryError(
            f"{path} is a file. Give the folder that holds config.json and the weights."
        )
    if isinstance(source, str) and _REPO_ID.fullmatch(source):
        return Repository(source, revision, token)
    raise FileNotFoundError(
        f"There is no folder {path.absolute()}. Give a checkpoint's folder, or a Hub repository "
        "id as a string such as 'owner/name'."
    )


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return f"The folder {self.path}"

    def find(self, *names: str) -> Path | None:
        return next((self.path / name for name in names if (self.path / name).is_file()), None)

    def names(self, *, nested: bool = False) -> list[str]:
        found = []
        for folder, subfolders, files in os.walk(self.path, followlinks=True):
            subfolders[:] = [name for name in subfolders if nested and not name.startswith(".")]
            found += [Path(folder, name).relative_to(self.path).as_posix() for name in files]
        return sorted(found)


class Repository:
    """Fetches one file at a time into huggingface_hub's cache."""

    def __init__(self, repo_id: str, revision: str | None, token: str | bool | None) -> None:
        self._repo_id, self._revision, self._token = repo_id, revision, token
        self._has_answered = False
        # 'models/granite' may be a mistyped path, so errors mention both readings of it.
        self._folder = Path(repo_id).absolute()
        self._hub = import_extra(
            "huggingface_hub", f"to look for {repo_id!r} on the Hub (there is no such folder)"
        )
        self._errors = import_extra("huggingface_hub.errors", "to use the Hub")

    def __str__(self) -> str:
        return f"The Hub repository {self._repo_id}"

    def find(self, *names: str) -> Path | None:
        unreachable = None
        for name in names:
            try:
                return self._download(name)
            except self._errors.LocalEntryNotFoundError as error:
                # Offline, an absent file looks like an uncached one. The next may be cached.
                unreachable = error
            except self._errors.EntryNotFoundError:
                continue
            except (self._errors.HfHubHTTPError, self._errors.HFValidationError) as error:
                raise self._failure(names, error) from error
            except Exception as error:  # The HTTP and Xet clients' errors share no narrower base.
                raise OSError(f"{self._not_fetched(name)}: {error!r}") from error
        if unreachable is not None:
            raise self._failure(names, unreachable) from unreachable
        return None

    def names(self, *, nested: bool = False) -> list[str]:
        """The Hub lists them all at once, so this does too."""
        try:
            return sorted(
                self._hub.list_repo_files(self._repo_id, revision=self._revision, token=self._token)
            )
        except Exception as error:
            raise OSError(f"{self._not_fetched('The list of files')}: {error!r}") from error

    def _download(self, name: str) -> Path:
        path = Path(
            self._hub.hf_hub_download(
                self._repo_id, name, revision=self._revision, token=self._token
            )
        )
        if not self._has_answered:
            # The cache keeps a file under snapshots/COMMIT/. Asking for that commit from now on
            # stops a push in the middle of a load from mixing two versions.
            self._revision = path.parents[name.count("/")].name
            self._has_answered = True
        return path

    def _not_fetched(self, what: str) -> str:
        return f"{what} could not be fetched from the Hub repository {self._repo_id}"

    def _failure(self, names: tuple[str, ...], error: Exception) -> OSError:
        what = self._not_fetched(" or ".join(names))
        if self._has_answered:
            return OSError(f"{what}: {error}")
        return FileNotFoundError(
            f"There is no folder {self._folder}, and {what}. Check the spelling; a private or "
            f"gated repository needs a token. huggingface_hub said: {error}"
        )


def read_json(path: Path) -> dict[str, Any]:
    refuse_pointer(path)
    try:
        # Given bytes, json detects byte-order marks, UTF-16 and UTF-32.
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds {content!r:.40}.")
    return content


def listing(names: Iterable[str], most: int = 12) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return (", ".join(ordered[:most]) or "nothing") + rest


def runs(numbers: Iterable[int]) -> str:
    """Shortens rising numbers.

    >>> runs([1, 3, 4, 5])
    '1, 3 to 5'
    """
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in group] for _, group in groups]
    return ", ".join(f"{s[0]} to {s[-1]}" if len(s) > 1 else str(s[0]) for s in spans) or "none"


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(
                f"{path} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in its repository."
            )


def import_extra(name: str, purpose: str) -> ModuleType:
    """On first use, so that the layer itself needs no optional dependency."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"load_layer needs {name} {purpose}. It comes with moe-jax's `checkpoints` extra: "
            'in a clone, run `pip install ".[checkpoints]"`.',
            name=name,
        ) from error
