import cProfile
from xml.etree import ElementTree

from benchmarks import report
from benchmarks._results import files, series
from tests.benchmarks.results.samples import STORED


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


def test_the_reports_work_grows_linearly(tmp_path, capsys):
    header, ours, _, peer, _ = STORED.splitlines(keepends=True)

    def calls_for(sizes):
        rows = (row.replace(",32,", f",{n + 1},") for n in range(sizes) for row in (ours, peer))
        (tmp_path / "rows.csv").write_bytes("".join([header, *rows]).encode())
        with cProfile.Profile() as profile:
            report.main([str(tmp_path / "rows.csv")])
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_for(200) < 4.1 * calls_for(50)
