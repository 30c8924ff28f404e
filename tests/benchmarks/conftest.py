import itertools
import json
from typing import NamedTuple

import pytest

from benchmarks._results import files
from benchmarks._results.result import Limits
from benchmarks._running import method
from moe_jax._benchmarking import instruments

H100 = Limits(750e12, 3.35e12, dense_flops=800e12, clock=800 / 750, fp8_flops=1400e12)


class Run(NamedTuple):
    status: int
    text: str
    rows: list[dict]

    def row(self, implementation="moe_jax"):
        (row,) = [row for row in self.rows if row["implementation"] == implementation]
        return row

    def column(self, name, implementation="moe_jax"):
        return [row[name] for row in self.rows if row["implementation"] == implementation]


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command's `main` with an H100's limits, and with two calls to a program for speed."""
    monkeypatch.setattr(method, "_device_limits", lambda *_: H100)
    monkeypatch.setattr(instruments, "CALLS", 2)
    paths = (tmp_path / f"rows-{index}.json" for index in itertools.count())

    def run(module, *arguments):
        path = next(paths)
        status = module.main([f"--output={path}", *arguments])
        for row in json.loads(path.read_text()):  # Or a report would mix problems up.
            assert row.keys() <= {*files.COLUMNS, *files.SETTINGS[row["command"]]}
        return Run(status, capsys.readouterr().out, json.loads(path.read_text()))

    return run
