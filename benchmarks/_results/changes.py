"""What differs beyond noise between two sets of results."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from benchmarks._results import series
from benchmarks._results.files import Record
from benchmarks._results.result import OURS, ROUTER
from benchmarks._values import UsageError

# The method's noise, in percent. A card's clock makes compute-bound times vary more.
_COMPUTE_BOUND_NOISE, _OTHER_NOISE = 5, 2
_MEMORY_NOISE = 2
_TIMED = {"passed", "not_verified"}
_NOT_IN_KEY = "label", "name"  # They only describe a problem, and runs are labelled to differ.


class Change(NamedTuple):
    size: int
    implementation: str
    figure: str
    before: str
    after: str
    verdict: str
    is_regression: bool


class Comparison(NamedTuple):
    changes: list[tuple[series.Series, list[Change]]]  # Of the earlier results' series.
    compared: int  # Rows that both have.
    added: int

    @property
    def regressions(self) -> int:
        return sum(change.is_regression for _, found in self.changes for change in found)


def compare(before: Iterable[Record], after: Iterable[Record], noise: float | None) -> Comparison:
    """`noise` is in percent. With None it is the method's."""
    old, new = (series.group(records, ignored=_NOT_IN_KEY) for records in (before, after))
    later = {(each.title, *point): row for each in new for point, row in each.points()}
    changes, compared = [], 0
    for each in old:
        found = list[Change]()
        for (name, size), row in each.points():
            match = later.pop((each.title, name, size), None)
            compared += match is not None
            is_peer = OURS in each.rows and not name.startswith((OURS, ROUTER))
            found += (
                Change(size, name, figure, first, second, verdict, is_worse and not is_peer)
                for figure, first, second, verdict, is_worse in _differences(row, match, noise)
            )
        changes += [(each, found)] * bool(found)
    if not compared:
        raise UsageError(
            "The two have no problem in common, at the same size. "
            f"The earlier starts with {_first_problem(old)}. "
            f"The later starts with {_first_problem(new)}."
        )
    return Comparison(changes, compared, len(later))


def _first_problem(found: Sequence[series.Series]) -> str:
    return f"{found[0].title}, {found[0].axis} {found[0].sizes[0]}" if found else "no row"


def _differences(
    old: Record, new: Record | None, noise: float | None
) -> Iterator[tuple[str, str, str, str, bool]]:
    """The figure, its two values, a verdict, and whether it is for the worse."""
    was, now = _status(old), _status(new)
    if was != now:
        has_lost_its_time = was in _TIMED and now not in _TIMED
        is_worse = has_lost_its_time or was == "passed" or now in ("incorrect", "failed")
        verdict = "worse" if is_worse else "better" if now == "passed" else "changed"
        yield "status", was, now, verdict, is_worse
    if new is None or not {was, now} <= _TIMED:
        return
    is_compute_bound = _is_compute_bound(old)
    is_scaled = is_compute_bound and old["scaled_microseconds"] and new["scaled_microseconds"]
    usual = _COMPUTE_BOUND_NOISE if is_compute_bound else _OTHER_NOISE
    time = ("scaled µs", "scaled_microseconds") if is_scaled else ("µs", "microseconds")
    for label, name, unit, percent, words in (
        (*time, 1, usual if noise is None else noise, ("faster", "slower")),
        ("peak MB", "peak_bytes", 1e6, _MEMORY_NOISE, ("smaller", "larger")),
    ):
        if old[name] and new[name] and abs(change := new[name] / old[name] - 1) > percent / 100:
            first, second = (f"{row[name] / unit:,.1f}" for row in (old, new))
            yield label, first, second, f"{change:+.1%}, {words[change > 0]}", change > 0


def _status(row: Record | None) -> str:
    if row is None:
        return "missing"
    return (
        "no time"
        if row["disposition"] in _TIMED and not row["microseconds"]
        else row["disposition"]
    )


def _is_compute_bound(row: Record) -> bool:
    figures = [row[name] for name in ("flops", "bytes", "limit_tflops_per_s", "limit_gb_per_s")]
    flops, nbytes, tflops_per_s, gb_per_s = figures
    return all(figures) and flops / tflops_per_s > 1e3 * nbytes / gb_per_s
