"""Result files that every release must open whole."""

import csv
import json
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks._results import files
from tests.support.docs import ROOT

FOLDER = Path(__file__).with_name("results")
STORED = sorted(FOLDER.iterdir())  # "module" is of version 2, and "stack" of version 3.


@pytest.mark.parametrize(
    "path", [*STORED, *sorted(ROOT.glob("docs/h100*.csv"))], ids=lambda path: path.name
)
def test_every_cell_is_read_and_every_time_reported(path, capsys):
    text = path.read_text(encoding="utf-8-sig")
    rows = json.loads(text) if path.suffix == ".json" else list(csv.DictReader(text.splitlines()))
    assert rows
    assert report.main([str(path)]) == 0
    printed = capsys.readouterr().out
    for row, record in zip(rows, files.read(path), strict=True):
        for name, cell in row.items():
            if cell in ("", None):
                assert not record[name]
            elif name in files.FIGURES:
                assert record[name] == float(cell)
            else:
                assert record[name] == str(cell).removeprefix("'")
        if row["disposition"] == "passed":
            assert f"| {float(row['microseconds']):,.1f}" in printed
