"""Keeps the default suite short. CI runs the slow cases too."""

import pytest


def slow_except(cases, *quick):
    """The `cases` of a parameter, all marked slow but for the `quick` ones."""
    assert all(case in cases for case in quick)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
