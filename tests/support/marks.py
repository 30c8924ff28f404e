"""Keeps the default suite and CI short."""

from fnmatch import fnmatchcase

import pytest


def slow_except(cases, *quick):
    """The `cases` of a parameter, all marked slow but for the `quick` ones."""
    assert all(case in cases for case in quick)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def mark_exhaustive_cases(cases):
    """Leaves out of CI those slow cases of a test that its `ci_sample` mark does not name."""
    if (sample := cases[0].get_closest_marker("ci_sample")) is None:
        return
    slow = {case.callspec.id: case for case in cases if case.get_closest_marker("slow")}
    named = set()
    for pattern in sample.args:
        matches = {name for name in slow if fnmatchcase(name, pattern)}
        assert matches, f"{cases[0].originalname} has no slow case that matches {pattern!r}"
        named |= matches
    for name in slow.keys() - named:
        slow[name].add_marker(pytest.mark.exhaustive)
