"""Result files: as they are written, and as people hand them back."""

import contextlib
import csv
import io
import os
import resource
from unittest import mock

import pytest

from benchmarks import dispatch, gemm, layer, report, suite
from benchmarks._flags import run_command
from benchmarks._results import files
from benchmarks._results.result import Result
from tests.benchmarks.results.samples import OURS, STORED, start
from tests.support.docs import ROOT

AMBIGUOUS = "".join(STORED.splitlines(keepends=True)[::4]).replace("memory,", 'memory,"1,500"')


@pytest.mark.parametrize("suffix", ["csv", "JSON"])
@pytest.mark.parametrize("label", ["=1+2", "007", "True", "'quoted", 'µ, "a"\nb'])
def test_the_file_is_whole_after_each_row(tmp_path, suffix, label):
    path = tmp_path / "new" / f"rows.{suffix}"
    table = start(f"--output={path}", f"--label={label}")
    for count, result in enumerate([OURS, Result("peer", "incorrect", error=float("nan"))]):
        assert len(files.read(path)) == count
        table.add({"tokens": 8192}, result)
    first, second = files.read(path)
    assert (first["label"], first["scaled_microseconds"], second["error"]) == (label, 1600, None)
    assert "JAX" in first["versions"]
    if suffix == "csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            cell = next(csv.DictReader(file))["label"]
        assert cell == (label if label[0] == "µ" else f"'{label}")


def test_an_existing_file_is_kept_unless_asked(tmp_path):
    (path := tmp_path / "rows.csv").write_text("mine")
    with pytest.raises(ValueError, match="--overwrite"):
        start(f"--output={path}")
    assert path.read_text() == "mine"
    path.chmod(0o600)
    (link := tmp_path / "link.csv").symlink_to(path)
    table = start(f"--output={link}", "--overwrite")
    table.add({"tokens": 1}, Result("peer", "not_run"))
    assert path.read_text() == "mine"
    table.add({"tokens": 1}, OURS)
    table.add({"tokens": 1}, Result("last", "not_run"))
    assert [row["implementation"] for row in files.read(path)] == ["peer", "moe_jax", "last"]
    assert (path.stat().st_mode & 0o777, set(tmp_path.iterdir())) == (0o600, {path, link})


@pytest.mark.parametrize("suffix", ["csv", "json"])
@pytest.mark.parametrize(
    ("module", "flags"),
    [
        (layer, "--dry_run --tokens=1"),
        (suite, "--dry_run --tokens=1 --layers=olmoe"),
        (gemm, "--dry_run"),
        (dispatch, "--ep=2 --tokens=100000000 --hidden=64000"),
    ],
    ids=["layer", "suite", "gemm", "dispatch"],
)
def test_a_run_that_times_nothing_replaces_no_results(tmp_path, capsys, suffix, module, flags):
    (path := tmp_path / f"rows.{suffix}").write_text("measured")
    with mock.patch.dict(os.environ):
        module.main([*flags.split(), f"--output={path}", "--overwrite"])
    assert path.read_text() == "measured"
    assert "is as it was" in capsys.readouterr().out


@contextlib.contextmanager
def room_for(nbytes):
    """Past this size, a write to any file stops part of the way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("suffix", ["csv", "json"])
@pytest.mark.parametrize("rows", [0, 2])
def test_a_full_disk_leaves_the_file_as_it_was(tmp_path, capsys, suffix, rows):
    (path := tmp_path / f"rows.{suffix}").write_text("older")
    table = start(f"--output={path}", "--overwrite")
    for tokens in range(rows):
        table.add({"tokens": tokens}, OURS)
    before = path.read_bytes()
    with room_for(len(before) + 50), pytest.raises(OSError) as failure:
        table.add({"tokens": 777}, OURS)
    assert path.read_bytes() == before
    assert f"{path} could not take row {rows + 1}" in str(failure.value)
    assert "777" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_a_file_that_ends_inside_a_row_gives_the_earlier_ones(tmp_path, capsys, suffix):
    path, sizes = tmp_path / f"rows.{suffix}", []
    table = start(f"--output={path}", "--label=µ")
    for tokens in range(3):
        table.add({"tokens": tokens}, OURS)
        sizes.append(path.stat().st_size)
    data = path.read_bytes()
    for size in range(sizes[1] + 1, data.rindex(b"moe-jax") - 1):
        path.write_bytes(data[:size])
        assert [row["tokens"] for row in files.read(path)] == ["0", "1"]
        assert "ends inside row 3" in capsys.readouterr().err


def saved_again(rows, delimiter=",", cell=lambda name, text: text):
    text = io.StringIO()
    cells = [[cell(*pair) for pair in zip(rows[0], row, strict=True)] for row in rows[1:]]
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *cells])
    return text.getvalue()


def in_german(name, text):
    is_number = text and name in (*files.FIGURES, "alpha", "beta", "results_version")
    return f"{float(text):,}".translate(str.maketrans(",.", ".,")) if is_number else text


def as_truth(name, text):
    return str(text == "1").upper() if name in ("bias", "final_scale", "cuda_graphs") else text


SAVED_AGAIN = {
    "semicolons": lambda rows: saved_again(rows, ";").encode(),
    "decimal commas": lambda rows: saved_again(rows, ";", in_german).encode(),
    "Unicode text": lambda rows: saved_again(rows, "\t").encode("utf-16"),
    "TRUE": lambda rows: saved_again(rows, cell=as_truth).encode(),
    "1 for 1.0": lambda rows: saved_again(rows, cell=lambda _, c: c.removesuffix(".0")).encode(),
    "an empty last row": lambda rows: (saved_again(rows, ";") + ";; ;\r\n").encode(),
    "a title": lambda rows: ("Results,,\r\n\r\n" + saved_again(rows)).encode(),
    "capitals": lambda rows: saved_again([[*map(str.upper, rows[0])], *rows[1:]]).encode(),
    "moved columns": lambda rows: saved_again([row[::-1] for row in rows]).encode(),
    "remarks": lambda rows: saved_again([[*r, f"x{i}"] for i, r in enumerate(rows)]).encode(),
}


@pytest.mark.parametrize("name", ["layer", "gemm"])
@pytest.mark.parametrize("change", SAVED_AGAIN)
def test_a_file_saved_again_by_a_spreadsheet_gives_the_same_report(tmp_path, capsys, name, change):
    stored = ROOT / f"tests/stored/results/{name}.csv"
    rows = list(csv.reader(stored.read_text(encoding="utf-8-sig").splitlines()))
    (tmp_path / "rows.csv").write_bytes(SAVED_AGAIN[change](rows))
    report.main([str(stored)])
    expected = capsys.readouterr().out
    report.main([str(tmp_path / "rows.csv")])
    assert capsys.readouterr().out == expected


def test_a_file_where_a_folder_is_needed(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(SystemExit, match="taken is a file, but a folder"):
        run_command(lambda _: start(f"--output={tmp_path}/taken/rows.csv"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a,b\n1,2\n", "no line names its columns"),
        (STORED[1:].replace("a|b", "é").encode("cp1252"), "Save it as UTF-8"),
        (AMBIGUOUS.encode(), "1,500 could mark decimals or thousands"),
        (STORED.replace("passed", "fine").encode(), "'disposition', must be one of .*fine"),
        (STORED.replace("\n1,", "\n4,").encode(), "has version 4"),
        (
            STORED.replace(",200,200", ",fast,200").encode(),
            "Row 1 .* 'microseconds', must be .*fast",
        ),
        ((STORED[:-20] + "\r\n").encode(), "Row 4 .* has no"),
    ],
    ids=range(7),
)
def test_a_bad_result_file_names_its_cause(tmp_path, data, message):
    (tmp_path / "rows.csv").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        report.main([str(tmp_path / "rows.csv")])
