"""Result files, CSV or JSON. docs/benchmarks.md lists their columns."""

import codecs
import csv
import io
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from benchmarks import _values as values
from benchmarks._results.result import Disposition, Result, Value
from benchmarks._values import UsageError, checked

VERSION = 3
FIGURES = tuple(Result("").figures(None))
COLUMNS = (
    *("results_version", "command", "device", "versions", "implementation", "backend", "tactic"),
    *("disposition", "reason", *FIGURES, "kernels"),
)
_LAYER = (
    *("label", "name", "tokens", "experts", "top_k", "hidden", "intermediate", "dtype"),
    *("activation", "routing", "routing_checksum", "pass", "part", "router", "bias"),
    *("final_scale", "ep", "tp", "rank", "dispatch", "seed", "cuda_graphs", "buffers"),
    *("dp", "fsdp", "compute_format", "batch_invariant", "module", "shared", "param_dtype"),
    *("lora_rank", "micro_batches", "blocks", "scan", "shared_format"),
)
_LATER_FIGURES = "weight_bytes", "format_error", "launches"  # Version 1 has none of them.
# For each command, the other columns, which say what the problem was.
SETTINGS = {
    "layer": _LAYER,
    "tune": _LAYER,
    "gemm": (
        *("label", "m", "n", "k", "groups", "group_sizes", "dtype", "layout", "alpha", "beta"),
        *("dist", "seed", "cuda_graphs", "buffers"),
    ),
    "dispatch": ("label", "tokens", "experts", "top_k", "hidden", "ep", "routing"),
}
_COUNTS = "tokens", "experts", "top_k", "hidden", "intermediate", "m", "n", "k", "groups"
_NUMBERS: dict[str, values.Parser] = {
    **dict.fromkeys(FIGURES, values.number(0)),
    **dict.fromkeys(["alpha", "beta"], values.number()),
    **dict.fromkeys([*_COUNTS, "ep", "tp", "rank", "seed", "buffers"], values.whole(0)),
    **dict.fromkeys(["dp", "fsdp", "shared", "lora_rank", "micro_batches"], values.whole(0)),
    **dict.fromkeys(["router", "bias", "final_scale", "cuda_graphs"], values.switch),
    **dict.fromkeys(["batch_invariant", "module", "scan"], values.switch),
    "blocks": values.whole(),
}
_KEYWORDS = {
    "command": values.word(list(SETTINGS)),
    "disposition": values.word(get_args(Disposition.__value__)),
}

type Record = dict[str, Any]


class Writer:
    """Keeps the file whole after each row. An older one stays until a new row has a time."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._is_json, self._rows = path, _is_json(path), 0
        # The mark makes Excel read UTF-8.
        self._head, self._tail = (b"[", b"\n]\n") if self._is_json else (codecs.BOM_UTF8, b"")
        self._waiting = bytearray()
        self.keeps_older = path.exists()
        if self.keeps_older and not overwrite:
            raise UsageError(f"{path} exists. Name another file, or add --overwrite.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:  # A file that cannot be written is refused now.
            file.write(b"" if self.keeps_older else self._head + self._tail)

    def write(self, record: Mapping[str, Value]) -> None:
        self._waiting += self._encode(record).encode(errors="replace")
        self._rows += 1
        if self.keeps_older and record["microseconds"] is None:
            return
        try:
            (self._replace if self.keeps_older else self._append)(self._waiting + self._tail)
        except OSError as error:
            raise OSError(
                f"{self._path} could not take row {self._rows}, and is as it was: {error.strerror}."
            ) from error
        self._waiting, self.keeps_older = bytearray(), False

    def _encode(self, record: Mapping[str, Value]) -> str:
        if self._is_json:
            return f"{',' * bool(self._rows)}\n{json.dumps(record)}"
        header, text = [] if self._rows else [list(record)], io.StringIO()
        csv.writer(text).writerows([*header, map(_as_cell, record.values())])
        return text.getvalue()

    def _replace(self, data: bytearray) -> None:
        target = self._path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            (draft := Path(folder, target.name)).write_bytes(self._head + data)
            shutil.copymode(target, draft)
            draft.replace(target)

    def _append(self, data: bytearray) -> None:
        size = self._path.stat().st_size
        try:
            self._write_at(size - len(self._tail), data)
        except OSError:  # Taking the row back needs no room on the disk.
            os.truncate(self._path, size)
            self._write_at(size - len(self._tail), self._tail)
            raise

    def _write_at(self, offset: int, data: bytes | bytearray) -> None:
        with self._path.open("r+b") as file:
            file.seek(offset)
            file.write(data)


def _as_cell(value: Value) -> Value:
    """A spreadsheet would take "=1+2" for a formula, "007" for a number and "true" for TRUE."""
    if not isinstance(value, str) or not value:
        return value
    return value if value[0].isalpha() and value.lower() not in ("true", "false") else f"'{value}"


def read(path: Path) -> list[Record]:
    """Figures come as floats or None, and all else as text, spelled as `Writer` spells it."""
    is_json, data = _is_json(path), path.read_bytes()
    try:  # An incremental decoder leaves out a last character that was cut in two.
        text = codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
        rows, is_cut = _parse_json(text) if is_json else _parse_csv(text)
    except UnicodeError as error:
        raise UsageError(f"{path} is not in UTF-8 or UTF-16. Save it as UTF-8.") from error
    except (ValueError, csv.Error, RecursionError) as error:
        raise UsageError(f"{path} is not a result file: {error}.") from error
    if is_cut:
        values.warn(f"{path} ends inside row {len(rows) + 1}, which is left out.")
    for name in sorted(set[str]().union(*rows).difference(COLUMNS, *SETTINGS.values())):
        values.warn(f"{path}: ignoring the unknown column {name!r}.")
    mark = _decimal_mark(rows, path)
    return [_record(row, mark, f"Row {index} of {path}") for index, row in enumerate(rows, 1)]


def _parse_json(text: str) -> tuple[list[dict[str, str]], bool]:
    """The whole rows, and whether part of another follows them."""
    # `Writer` gives each row a line.
    if is_cut := text.startswith("[\n{") and not text.rstrip().endswith("]"):
        text = text.rpartition("\n")[0].removesuffix(",") + "]"
    rows = json.loads(text)
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError("it holds no list of rows")
    return [{n: "" if v is None else str(v).strip() for n, v in r.items()} for r in rows], is_cut


def _parse_csv(text: str) -> tuple[list[dict[str, str]], bool]:
    """The whole rows, and whether part of another follows them."""
    if not text.strip():
        return [], False
    lines = io.StringIO(text, newline="")
    # A title may stand above the header.
    table = list(itertools.dropwhile(lambda line: "disposition" not in line.lower(), lines))
    if not table:
        raise ValueError("no line names its columns")
    delimiter = max(",;\t|", key=table[0].count)
    parsed = csv.reader(table, delimiter=delimiter, skipinitialspace=True)
    header = [name.strip().lower() for name in next(parsed)]
    rows = [[cell.strip().removeprefix("'") for cell in row] for row in parsed]
    rows = [row for row in rows if any(row)]
    if is_cut := bool(rows) and len(rows[-1]) < len(header) and not text.endswith("\r\n"):
        rows.pop()
    return [{n: cell for n, cell in zip(header, row, strict=False) if n} for row in rows], is_cut


def _decimal_mark(rows: list[dict[str, str]], path: Path) -> str:
    """For cells such as 1,500, which have two readings: the one that suits most other cells."""
    cells = [row[name] for row in rows for name in _NUMBERS if row.get(name)]
    point, comma = (sum(bool(_plain_number(cell, mark)) for cell in cells) for mark in ".,")
    doubtful = [cell for cell in cells if "," in cell and _plain_number(cell, ".")]
    if point == comma and doubtful:
        raise UsageError(
            f"In {path}, the comma of {doubtful[0]} could mark decimals or thousands. "
            "Save it with decimal points, and no marks between thousands."
        )
    return "," if comma > point else "."


def _plain_number(cell: str, mark: str) -> str:
    """As Python spells it, or empty if it is no number with this decimal mark.

    >>> _plain_number("1.234,5", ","), _plain_number("1,234.5", "."), _plain_number("1,5", ".")
    ('1234.5', '1234.5', '')
    """
    gap = rf"[{'.,'.replace(mark, '')}\s'\u2019]"
    if re.fullmatch(rf"[+-]?(\d*|[1-9]\d?\d?({gap}\d\d\d)+)([{mark}]\d*)?([eE][+-]?\d+)?", cell):
        return re.sub(gap, "", cell).replace(mark, ".")
    return ""


def _record(row: dict[str, str], mark: str, where: str) -> Record:
    if missing := [name for name in COLUMNS if name not in (*row, *_LATER_FIGURES)]:
        raise UsageError(f"{where} has no {missing[0]!r}. Is it a whole result file?")

    def number_in(name: str, parse: values.Parser) -> Any:
        text = next(filter(None, (_plain_number(row[name], m) for m in (mark, *".,"))), row[name])
        return checked(f"{where}, column {name!r},", parse, text)

    if (version := number_in("results_version", values.whole())) > VERSION:
        raise UsageError(f"{where} has version {version}. This moe-jax reads up to {VERSION}.")
    record: Record = row | dict.fromkeys(FIGURES)
    for name, parse in _KEYWORDS.items():
        record[name] = checked(f"{where}, column {name!r},", parse, row[name])
    for name in filter(row.get, _NUMBERS):
        number = number_in(name, _NUMBERS[name])
        record[name] = number if name in FIGURES else str(+number)  # The sign makes True 1.
    return record


def _is_json(path: Path) -> bool:
    if path.suffix.lower() not in (".csv", ".json"):
        raise UsageError(f"A result file's name must end in .csv or .json, but got {path}.")
    return path.suffix.lower() == ".json"
