import cProfile
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import layer, report
from benchmarks._results import files, markdown, series
from tests.benchmarks.results.samples import STORED
from tests.support.docs import ROOT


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


def sweep(path, times):
    """A file with these times of moe-jax's, by tokens, and a baseline that is all cliffs."""
    header, ours, _, peer, _ = STORED.splitlines(keepends=True)
    rows = (
        row.replace(",32,", f",{tokens},")
        for tokens, time in times.items()
        for row in (ours.replace(",,200,", f",,{time},"), peer.replace(",,300,", f",,{tokens**3},"))
    )
    path.write_bytes("".join([header, *rows]).encode())
    return str(path)


def test_a_cliff_is_time_that_grows_over_a_tenth_faster_than_the_tokens(tmp_path, capsys):
    steep = sweep(tmp_path / "steep.csv", {40: 486, 10: 100, 20: 219, 80: 400})
    assert report.main([steep, "--cliffs"]) == 0
    assert capsys.readouterr().out.splitlines()[4:] == [
        "| moe_jax | 20 to 40 | 219.0 to 486.0 | 11.0% |",
        "",
        "Steps between neighbouring sizes: 3. Cliffs: 1.",
    ]
    assert report.main([steep, "--fail_on_cliff", f"--folder={tmp_path}", "--format=svg"]) == 1
    assert "<!-- cliff -->" in (tmp_path / "report-1.svg").read_text(encoding="utf-8")
    assert report.main([sweep(tmp_path / "even.csv", {10: 100, 20: 219}), "--fail_on_cliff"]) == 0
    with pytest.raises(ValueError, match="at two sizes or more"):
        report.main([sweep(tmp_path / "point.csv", {10: 100}), "--fail_on_cliff"])


def test_a_sweep_has_a_panel_for_each_layer_and_a_line_for_each_routing(tmp_path):
    ours = files.read(Path(sweep(tmp_path / "one.csv", {1: 100})))[0]
    rows = [
        {**ours, "label": label, "routing": routing, "tokens": n, "microseconds": time}
        for label, cliff in [("$a^$", 5), ("b", 99)]
        for routing in ("uniform", "$c^$")
        for n, time in ((n, 100 + n + 500 * (n > cliff)) for n in range(1, 9))
    ]
    markdown.write(series.group(rows), tmp_path, "svg", overwrite=False)
    assert "(sweep.svg)" in (tmp_path / "report.md").read_text(encoding="utf-8")
    picture = (tmp_path / "sweep.svg").read_text(encoding="utf-8")
    texts = "$a^$", "b", "uniform", "$c^$", "cliff"
    assert [picture.count(f"<!-- {text} -->") for text in texts] == [1, 1, 2, 2, 1]


def test_the_report_shows_launches(tmp_path, capsys):
    text = STORED.replace("versions\r", "versions,launches\r").replace(",v\r", ",v,10.333\r")
    (tmp_path / "rows.csv").write_bytes(text.encode())
    report.main([str(tmp_path / "rows.csv")])
    header, _, row = capsys.readouterr().out.splitlines()[2:5]
    assert (header[-12:], row[-14:]) == ("| launches |", "| 75% | 10.3 |")


def test_the_report_shows_what_a_format_costs(tmp_path, capsys):
    text = STORED.replace("versions\r", "versions,weight_bytes,format_error\r")
    (tmp_path / "rows.csv").write_bytes(text.replace(",v\r", ",v,27000000,0.19\r").encode())
    report.main([str(tmp_path / "rows.csv")])
    header, _, row = capsys.readouterr().out.splitlines()[2:5]
    assert header.endswith("| weights MB | against bf16 |")
    assert row.endswith("| 75% | 27 | 1.9e-01 |")


def test_a_stored_file_of_version_3_keeps_its_stacks_apart():
    found = series.group(files.read(ROOT / "tests/stored/results/stack.csv"))
    assert [each.settings[-2:] for each in found] == [
        ("blocks 2", "shared_format int4"),
        ("scan 1", "shared_format int4"),
    ]


COMPUTE_BOUND = STORED.replace("1e9,5e8", "1e12,5e8")


@pytest.fixture
def compare(tmp_path, capsys):
    def run(before, after, *flags):
        for name, text in {"before": before, "after": after.replace("a|b", "later")}.items():
            (tmp_path / f"{name}.csv").write_bytes(text.encode())
        status = report.main([f"{tmp_path}/after.csv", f"--against={tmp_path}/before.csv", *flags])
        lines = capsys.readouterr().out.splitlines()
        return status, [line for line in lines if line.startswith("| 32")]

    return run


@pytest.mark.parametrize(
    ("before", "old", "new", "status", "line"),
    [
        (STORED, ",200,200", ",203,203", 0, None),
        (STORED, ",200,200", ",206,206", 1, "| µs | 200.0 | 206.0 | +3.0%, slower: **regression**"),
        (STORED, ",200,200", ",180,180", 0, "| -10.0%, faster |"),
        (STORED, ",300,300", ",600,600", 0, "| tokamax | µs | 300.0 | 600.0 | +100.0%, slower |"),
        (STORED, "hopper,,passed,,200", "xla,,passed,,900", 1, "+350.0%"),
        (STORED, "hopper,,passed", "hopper,,failed", 1, "| status | passed |"),
        (STORED, ",200,200", ",,", 1, "| passed | no time |"),
        (STORED, "32,bfloat16,moe_jax", "33,bfloat16,moe_jax", 1, "| passed | missing |"),
        (STORED.replace("3350,,0.003", "3350,5e6,0.003"), "5e6", "6e6", 1, "| peak MB | 5.0 | 6.0"),
        (COMPUTE_BOUND, ",200,200", ",230,208", 0, None),
        (COMPUTE_BOUND, ",200,200", ",200,212", 1, "| scaled µs | 200.0 | 212.0 |"),
    ],
    ids=range(11),
)
def test_a_comparison_shows_what_changed_beyond_noise(compare, before, old, new, status, line):
    found, lines = compare(before, before.replace(old, new), "--fail_on_regression")
    assert (found, [line in each for each in lines]) == (status, [True] if line else [])


def test_a_comparisons_flags(compare):
    slower = STORED.replace(",200,200", ",220,220")
    assert compare(STORED, slower)[0] == 0
    assert compare(STORED, slower, "--fail_on_regression", "--noise=15") == (0, [])
    with pytest.raises(ValueError, match=r"no problem in common.* layer on GPU.* layer on CPU"):
        compare(STORED, STORED.replace("GPU", "CPU"))
    with pytest.raises(ValueError, match="takes no --folder"):
        compare(STORED, STORED, "--folder=report")
    with pytest.raises(ValueError, match="need --against"):
        report.main([str(ROOT / "docs/h100.csv"), "--fail_on_regression"])


def test_a_new_file_is_compared_with_one_of_version_1(command, tmp_path, capsys):
    flags = "--preset=olmoe", "--tokens=1", "--baselines=", "--dry_run"
    (tmp_path / "new.json").write_text(json.dumps(command(layer, *flags).rows))
    old = json.loads((tmp_path / "new.json").read_text())
    columns = json.loads((ROOT / "tests/stored/results/layer.json").read_text())[0]
    old = [{name: row[name] for name in columns} | {"results_version": 1} for row in old]
    (tmp_path / "old.json").write_text(json.dumps(old))
    report.main([f"{tmp_path}/new.json", f"--against={tmp_path}/old.json"])
    assert capsys.readouterr().out.startswith("Rows in both: 2. Only in the later: 0.")


def test_the_reports_work_grows_linearly(tmp_path, capsys):
    header, ours, _, peer, _ = STORED.splitlines(keepends=True)

    def calls_for(sizes):
        rows = (row.replace(",32,", f",{n + 1},") for n in range(sizes) for row in (ours, peer))
        (tmp_path / "rows.csv").write_bytes("".join([header, *rows]).encode())
        with cProfile.Profile() as profile:
            report.main([str(tmp_path / "rows.csv")])
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_for(200) < 4.1 * calls_for(50)
