import functools

import pytest

from benchmarks import dispatch
from moe_jax._benchmarking import instruments


@pytest.fixture
def run(command):
    flags = "--ep=2", "--hidden=8", "--tokens=4", "--routing=static", "--dispatch=ring"
    return functools.partial(command, dispatch, *flags)


def test_a_sweep_goes_on_past_rows_that_cannot_run(run):
    result = run("--experts=3,4", "--tokens=100000000,2:4:2", "--hidden=64000")
    assert result.status == 1
    assert result.column("tokens", "ring") == [100_000_000, 2, 4] * 2
    dispositions = result.column("disposition", "ring")
    assert dispositions == ["invalid_problem"] * 3 + ["failed", "passed", "passed"]
    *_, for_two, for_four = result.column("bytes", "ring")
    assert for_four == 2 * for_two


def test_rows_that_go_astray_are_incorrect(run, monkeypatch):
    honest = instruments.Strategy.there_and_back

    def to_other_experts(strategy, x, ids, *others):
        return honest(strategy, x, (ids + 8) % 16, *others)

    monkeypatch.setattr(instruments.Strategy, "there_and_back", to_other_experts)
    result = run()
    assert (result.status, result.row("ring")["disposition"]) == (1, "incorrect")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--experts=3,5", "multiple of the 2 ranks"),
        ("--top_k=17", "--top_k must be a whole number from 1 to 16"),
        ("--dispatch=x", "one of all_to_all"),
        ("--tokens=1:100000", "the limit is 10,000"),
    ],
)
def test_bad_flags_name_their_cause(run, flag, message):
    with pytest.raises(ValueError, match=message):
        run(flag)
