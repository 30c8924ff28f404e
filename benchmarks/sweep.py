"""Flags that take lists and ranges, and their cross product."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from benchmarks.command import UsageError

MAX_ROWS = 10_000
_RANGE = re.compile(r"(\d{1,18})(?::(\d{1,18})(?::(x?)(\d{1,18}))?)?", re.ASCII)


def integers(name: str, text: str, least: int = 1) -> list[int]:
    """In the order given.

    >>> integers("tokens", "1,4:8:2,16:64:x2")
    [1, 4, 6, 8, 16, 32, 64]
    """
    values: list[int] = []
    for item in text.split(","):
        found = _expand(item.strip())
        if not found or found[0] < least:
            kind = "positive integers" if least else "integers from 0"
            raise UsageError(f"--{name} takes {kind}, such as 1,32,64:256:64, but got {item!r}.")
        require_size(len(values) + len(found))
        values += found
    return values


def _expand(item: str) -> Sequence[int]:
    if not (match := _RANGE.fullmatch(item)):
        return []
    start, end, step = int(match[1]), int(match[2] or match[1]), int(match[4] or 1)
    if not match[3]:
        return range(start, end + 1, step) if step else []
    powers = (start * step**power for power in itertools.count())
    return list(itertools.takewhile(lambda v: v <= end, powers)) if start and step > 1 else []


def numbers(name: str, text: str) -> list[float]:
    try:
        values = [float(item) for item in text.split(",")]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise UsageError(f"--{name} takes finite numbers, such as 1,0.5, but got {text!r}.")
    return values


def names(name: str, text: str, options: Collection[str]) -> list[str]:
    """In any letter case."""
    values = [item.strip().lower() for item in text.split(",")]
    for value in values:
        if value not in options:
            raise UsageError(f"--{name} takes {', '.join(options)}, but got {value!r}.")
    return list(dict.fromkeys(values))


def product(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    require_size(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def require_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise UsageError(f"This sweep has {rows:,} rows or more, and the limit is {MAX_ROWS:,}.")
