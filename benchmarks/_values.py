"""Checks what users write: in flags, workload files and result files alike."""

import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

# Takes text or a JSON value. Its `ValueError` is a sentence with no subject.
type Parser = Callable[[Any], Any]

MAX_SWEEP = 10_000
_LARGEST = sys.float_info.max
_RANGE = re.compile(r"(\d{1,18}):(\d{1,18})(?::(x?)(\d{1,18}))?", re.ASCII)


class UsageError(ValueError):
    """It names what the user must mend."""


def checked(where: str, parse: Parser, value: Any) -> Any:
    """`parse(value)`, with any error blamed on `where`."""
    try:
        return parse(value)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{where} {str(error).rstrip('.')}.") from error


def refusal(wanted: str, value: Any) -> ValueError:
    shown = "an object" if isinstance(value, tuple) else json.dumps(value, ensure_ascii=False)[:40]
    return ValueError(f"must be {wanted}, but got {shown}")


def number(least: float = -_LARGEST, most: float = _LARGEST, kind: type = float) -> Parser:
    wanted = "a whole number" if kind is int else "a finite number"
    wanted += f" from {least:,}" * (least > -_LARGEST) + f" to {most:,}" * (most < _LARGEST)

    def parse(value: Any) -> float:
        try:
            found = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            found = math.nan
        if not least <= found <= most or (kind is int and found % 1):
            raise refusal(wanted, value)
        return kind(found)

    return parse


def whole(least: int = 1, most: float = _LARGEST) -> Parser:
    return number(least, most, int)


def switch(value: Any) -> bool:
    truths = {"true": True, "false": False}
    return truths[plain(value)] if plain(value) in truths else bool(whole(0, 1)(value))


def word(options: Collection[str]) -> Parser:
    """In any letter case. A mapping translates it."""

    def parse(value: Any) -> Any:
        if (found := plain(value)) not in options:
            raise refusal(f"one of {', '.join(options)}", value)
        return options[found] if isinstance(options, Mapping) else found

    return parse


def words(options: Collection[str], may_be_empty: bool = False) -> Parser:
    parse = several(word(options))
    return lambda value: () if may_be_empty and value == "" else tuple(dict.fromkeys(parse(value)))


def several(parse: Parser) -> Parser:
    return lambda value: tuple(map(parse, _items(value)))


def sizes(least: int = 1) -> Parser:
    """Whole numbers and inclusive ranges, in the order given.

    >>> sizes()("1,4:8:2,16:64:x2")
    (1, 4, 6, 8, 16, 32, 64)
    """
    return lambda value: _joined(lambda item: _expand(item, least), value)


def picks(value: Any) -> tuple[int | str, ...]:
    """Tactics: by index, "auto" or "all"."""
    names = {"auto": "auto", "-1": "auto", "all": "all"}

    def expand(item: Any) -> Sequence[int | str]:
        try:
            return [names[plain(item)]] if plain(item) in names else _expand(item, 0)
        except ValueError:
            raise refusal("indices, auto or all", item) from None

    return tuple(dict.fromkeys(_joined(expand, value)))


def path(text: str) -> Path:
    return Path(text).expanduser()


def plain(value: Any) -> str:
    return str(value).strip().casefold()


def product(axes: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    require_size(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def require_size(rows: int) -> None:
    if rows > MAX_SWEEP:
        raise UsageError(f"This sweep has {rows:,} rows or more, and the limit is {MAX_SWEEP:,}.")


def warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)


def _items(value: Any) -> list[Any]:
    if value == []:
        raise ValueError("must not be empty")
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, list) else [value]


def _joined(expand: Callable[[Any], Sequence[Any]], value: Any) -> tuple[Any, ...]:
    parts = list(map(expand, _items(value)))
    require_size(sum(map(len, parts)))
    return tuple(itertools.chain(*parts))


def _expand(item: Any, least: int) -> Sequence[int]:
    if not (match := _RANGE.fullmatch(plain(item))):
        return [whole(least)(item)]
    start, end, step = int(match[1]), int(match[2]), int(match[4] or 1)
    is_geometric = bool(match[3])
    if not least <= start <= end or step <= is_geometric or (is_geometric and not start):
        raise refusal(f"a range that rises from {least} or more, as 1:8 and 1:64:x2 do", item)
    if not is_geometric:
        return range(start, end + 1, step)
    powers = (start * step**power for power in itertools.count())
    return list(itertools.takewhile(lambda size: size <= end, powers))
