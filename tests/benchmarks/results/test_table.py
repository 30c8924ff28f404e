import pytest

from benchmarks._results.result import Result
from tests.benchmarks.results.samples import OURS, start


def test_a_rows_figures(capsys):
    start().add({"tokens": 8192}, OURS)
    expected = "1/2 8192 moe_jax 1,500.0 1,600.0 5,461,333 550 537 73.3% - 3.0e-03 passed"
    assert capsys.readouterr().out.splitlines()[-1].split() == expected.split()


@pytest.mark.parametrize("is_terminal", ["0", "1"])
def test_text_and_figures_are_printed_whole(monkeypatch, capsys, is_terminal):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    text = "[bold]mine[/red] :smile: " + "word " * 60 + "end"
    with start() as output:
        output.heading(text)
        output.add(
            {"tokens": 10**9}, Result("peer", "failed", text, microseconds=1e15, details=text)
        )
    printed = capsys.readouterr().out
    assert printed.count(text) == 3
    assert "1,000,000,000,000,000.0" in printed
    assert ("━" in printed) == ("\x1b" in printed) == (is_terminal == "1")
