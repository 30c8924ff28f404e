"""What all commands share: their rows, files and errors; and the report made from the files."""

import contextlib
import cProfile
import csv
import io
import os
import resource
import sys
from unittest import mock
from xml.etree import ElementTree

import jax.numpy as jnp
import pytest

from benchmarks import (
    command,
    dispatch,
    files,
    gemm,
    info,
    layer,
    limits,
    output,
    report,
    runner,
    series,
    suite,
    tune,
)
from benchmarks.result import Result
from tests.benchmark.conftest import H100
from tests.support.docs import ROOT

FLOPS, NBYTES = 2 * 8192 * 8 * 3 * 2048 * 1024, 64 * 3 * 2048 * 1024 * 2
OURS = Result("moe_jax", "passed", microseconds=1500.0, error=3e-3, flops=FLOPS, nbytes=NBYTES)
# As version 1 stores it. Every later release must read this.
STORED = """\ufeffresults_version,command,label,tokens,dtype,implementation,backend,tactic,\
disposition,reason,microseconds,scaled_microseconds,limit_microseconds,flops,bytes,tflops_per_s,\
gb_per_s,limit_tflops_per_s,limit_gb_per_s,peak_bytes,error,kernels,device,versions\r
1,layer,'=a|b,32,bfloat16,moe_jax,hopper,,passed,,200,200,150,1e9,5e8,5,2500,750,3350,,0.003,,GPU,v\r
1,layer,'=a|b,32,bfloat16,moe_jax,hopper,,incorrect,,10,10,150,1e9,5e8,5,2500,750,3350,,1,,GPU,v\r
1,layer,'=a|b,32,bfloat16,tokamax,,,passed,,300,300,150,1e9,5e8,3.3,1667,750,3350,,0.004,,GPU,v\r
1,layer,'=a|b,64,bfloat16,tokamax,,,not_run,no memory,,,,,,,,750,3350,,,,GPU,v\r
"""
AMBIGUOUS = "".join(STORED.splitlines(keepends=True)[::4]).replace("memory,", 'memory,"1,500"')


def start(*flags):
    options, _ = command.parse(flags, None, output.define_flags)
    table = output.Output("layer", options, 2, ["tokens"], runner._FIGURES)
    table.heading(limits=H100)
    table.advance()
    return table


def test_a_rows_figures(capsys):
    start().add({"tokens": 8192}, OURS)
    expected = "1/2 8192 moe_jax 1,500.0 1,600.0 5,461,333 550 537 73.3% - 3.0e-03 passed"
    assert capsys.readouterr().out.splitlines()[-1].split() == expected.split()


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
    is_number = text and name in (*files.FIGURES, "alpha", "beta")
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


def test_the_reports_work_grows_linearly(tmp_path, capsys):
    header, ours, _, peer, _ = STORED.splitlines(keepends=True)

    def calls_for(sizes):
        rows = (row.replace(",32,", f",{n + 1},") for n in range(sizes) for row in (ours, peer))
        (tmp_path / "rows.csv").write_bytes("".join([header, *rows]).encode())
        with cProfile.Profile() as profile:
            report.main([str(tmp_path / "rows.csv")])
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_for(200) < 4.1 * calls_for(50)


def test_the_report(tmp_path, capsys):
    (tmp_path / "rows.csv").write_bytes(STORED.replace("a|b", "a|$b^$").encode())
    report.main([str(tmp_path / "rows.csv"), f"--folder={tmp_path}", "--format=svg"])
    assert capsys.readouterr().out.splitlines()[:6] == [
        r"## layer on GPU: label =a\|\$b^\$, dtype bfloat16",
        "",
        "| tokens | moe_jax, µs | tokamax, µs | limit, µs | of limit |",
        "|--:|--:|--:|--:|--:|",
        "| 32 | 200.0 | 300.0 (1.50×) | 150.0 | 75% |",
        "| 64 |  | not_run |  |  |",
    ]
    assert "(report-1.svg)" in (tmp_path / "report.md").read_text(encoding="utf-8")
    parts = {each.get("id") for each in ElementTree.parse(tmp_path / "report-1.svg").iter()}
    assert {"axes_1", "axes_2", "axes_3"} <= parts


def test_the_overview_compares_each_point_with_its_fastest_baseline(tmp_path):
    faster = STORED.replace("tokamax,,,passed,,300", "pytorch,,,passed,,250")
    texts = STORED, faster, STORED.replace("hopper", "xla"), STORED.replace("a|b", "$b^$")
    paths = [tmp_path / f"{index}.csv" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text.encode())
    found = series.group(row for path in paths for row in files.read(path))
    assert [each.leads for each in found] == [{32: 1.25}, {32: 1.5}]
    report.main([*map(str, paths), f"--folder={tmp_path}", "--format=svg"])
    assert "(overview.svg)" in (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "<!-- 1.25 -->" in (tmp_path / "overview.svg").read_text(encoding="utf-8")


def test_the_report_keeps_back_ends_apart_and_shows_unverified_times(tmp_path, capsys):
    other = STORED.replace("hopper,,passed,,200", "xla,,passed,,100").replace(",bf", ", bf")
    (tmp_path / "a.csv").write_bytes(STORED.encode())
    (tmp_path / "b.csv").write_bytes(
        other.replace("not_run,no memory,", "not_verified,,7").encode()
    )
    report.main([str(tmp_path / "a.csv"), str(tmp_path / "b.csv")])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| tokens | moe_jax, µs | tokamax, µs | moe_jax on xla, µs | limit, µs | of limit |",
        "|--:|--:|--:|--:|--:|--:|",
        "| 32 | 200.0 | 300.0 (1.50×) | 100.0 (0.50×) | 150.0 | 75% |",
        "| 64 |  | 7.0, not_verified |  |  |  |",
        "",
        "With v, on hopper.",
    ]


def test_a_file_where_a_folder_is_needed(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(SystemExit, match="taken is a file, but a folder"):
        command.run(lambda _: start(f"--output={tmp_path}/taken/rows.csv"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a,b\n1,2\n", "no line names its columns"),
        (STORED[1:].replace("a|b", "é").encode("cp1252"), "Save it as UTF-8"),
        (AMBIGUOUS.encode(), "1,500 could mark decimals or thousands"),
        (STORED.replace("passed", "fine").encode(), "'fine' for disposition"),
        (STORED.replace("\n1,", "\n2,").encode(), "has version 2"),
        (STORED.replace(",200,200", ",fast,200").encode(), "'fast' for microseconds"),
        ((STORED[:-20] + "\r\n").encode(), "Row 4 .* has no"),
    ],
    ids=range(7),
)
def test_a_bad_result_file_names_its_cause(tmp_path, data, message):
    (tmp_path / "rows.csv").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        report.main([str(tmp_path / "rows.csv")])


@pytest.mark.parametrize("module", [layer, suite, gemm, dispatch, tune, report, info])
def test_every_command_has_help_and_gives_one_line_for_a_bad_flag(module, monkeypatch, capsys):
    for flag in "--help", "--no_such_flag":
        monkeypatch.setattr(sys, "argv", ["command", flag])
        with pytest.raises(SystemExit) as ending:
            command.run(module.main)
    assert f"python -m {module.__name__}" in capsys.readouterr().out
    assert ending.value.code.splitlines() == [
        "Unknown command line flag 'no_such_flag'. --help lists the flags."
    ]


def test_info(capsys):
    assert info.main([]) == 0
    facts = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert facts["back end for float32"].split()[0] == "xla;"


@pytest.mark.slow
def test_limits_are_found_on_this_device():
    found = limits.find_limits(jnp.dtype("float32"), None)
    assert found.is_measured
    assert found.flops == found.dense_flops > 0
