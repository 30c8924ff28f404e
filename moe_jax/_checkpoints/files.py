"""Opening files, with errors that say what is wrong with which."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_LFS_POINTER = b"version https://git-lfs"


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
