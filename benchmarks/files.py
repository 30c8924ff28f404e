"""Result files, CSV or JSON. docs/benchmarks.md lists their columns."""

import csv
import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.command import UsageError
from benchmarks.result import Result, Value

VERSION = 1
FIGURES = tuple(Result("", "not_run").figures(None))
# The others say what the problem was.
COLUMNS = (
    *("results_version", "command", "device", "versions", "implementation", "backend", "tactic"),
    *("disposition", "reason", *FIGURES, "kernels"),
)

type Record = dict[str, Any]


class Writer:
    """After each row, the file is whole."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._is_json, self._rows = path, _is_json(path), 0
        if path.exists() and not overwrite:
            raise UsageError(f"{path} exists. Name another file, or add --overwrite.")
        path.parent.mkdir(parents=True, exist_ok=True)
        # The mark makes Excel read UTF-8.
        path.write_bytes(b"[\n]\n" if self._is_json else "\ufeff".encode())

    def write(self, record: Mapping[str, Value]) -> None:
        if self._is_json:
            with self._path.open("r+b") as file:
                file.seek(-len("\n]\n"), io.SEEK_END)
                file.write(f"{',' * bool(self._rows)}\n{json.dumps(record)}\n]\n".encode())
        else:
            with self._path.open("a", encoding="utf-8", errors="replace", newline="") as text:
                header = [] if self._rows else [list(record)]
                csv.writer(text).writerows([*header, map(_as_cell, record.values())])
        self._rows += 1


def _as_cell(value: Value) -> Value:
    """A spreadsheet would take "=1+2" for a formula, "007" for a number and "3-4" for a date."""
    return f"'{value}" if isinstance(value, str) and value and not value[0].isalpha() else value


def read(path: Path) -> list[Record]:
    """Figures come as floats or None, and all else as text."""
    is_json, data = _is_json(path), path.read_bytes()
    try:
        rows = json.loads(data) if is_json else _read_csv(data.decode("utf-8-sig"))
    except (ValueError, csv.Error, RecursionError) as error:
        kind = "JSON" if is_json else "CSV in UTF-8"
        raise UsageError(f"{path} is not {kind}: {error}") from error
    if not isinstance(rows, list):
        raise UsageError(f"{path} is not a result file: it holds no list of rows.")
    return [_checked(row, f"Row {index + 1} of {path}") for index, row in enumerate(rows)]


def _read_csv(text: str) -> list[Record]:
    rows = csv.DictReader(io.StringIO(text, newline=""), restkey="", restval=None)
    return [
        {name: cell.removeprefix("'") for name, cell in row.items() if isinstance(cell, str)}
        for row in rows
        if any(row.values())
    ]


def _checked(row: Any, where: str) -> Record:
    if missing := [name for name in COLUMNS if not isinstance(row, dict) or name not in row]:
        raise UsageError(
            f"{where} has no {missing[0]!r}. Is it a whole result file, with commas if it is CSV?"
        )
    if str(row["results_version"]) != str(VERSION):
        raise UsageError(
            f"{where} has version {row['results_version']}, and this moe-jax reads {VERSION}."
        )
    record: Record = {name: "" if cell is None else str(cell).strip() for name, cell in row.items()}
    for name in FIGURES:
        try:
            record[name] = float(record[name]) if record[name] else None
            if not 0 <= (record[name] or 0) < math.inf:
                raise ValueError
        except ValueError:
            raise UsageError(f"{where} has {row[name]!r} for {name}, not a figure.") from None
    return record


def _is_json(path: Path) -> bool:
    if path.suffix.lower() not in (".csv", ".json"):
        raise UsageError(f"A result file's name must end in .csv or .json, but got {path}.")
    return path.suffix.lower() == ".json"
