"""Processes that prepare side by side, and are timed in turn."""

import functools
import itertools
import multiprocessing
import os
import time

import pytest

from benchmarks._running import turns

pytestmark = pytest.mark.slow  # Each process takes seconds to start.


def work(rounds, dies, turn):
    """Sends the span of each stretch of work, on a clock that all processes share."""

    def stretch(kind):
        start = time.monotonic()
        time.sleep(0.5 if kind == "preparing" else 0.05)
        turn.send((kind, start, time.monotonic()))

    for _ in range(rounds):
        stretch("preparing")
        with turn.alone():
            stretch("timing")
            if dies:
                os._exit(3)


def overlap(a, b):
    return a[1] < b[2] and b[1] < a[2]


def test_nothing_runs_beside_a_turn_and_a_death_costs_only_its_own_task():
    tasks = [functools.partial(work, *each) for each in [(3, False), (2, True), (3, False)]]
    messages = list(turns.run(tasks, jobs=2))
    ends = {index: m.exit_code for index, m in messages if isinstance(m, turns.Ended)}
    spans = [m for _, m in messages if not isinstance(m, turns.Ended)]
    assert ends == {0: 0, 1: 3, 2: 0}
    assert [span[0] for span in spans].count("timing") == 7
    together = {(a[0], b[0]) for a, b in itertools.combinations(spans, 2) if overlap(a, b)}
    assert together == {("preparing", "preparing")}
    # Task 2 starts only when there is room, but then it does not wait for task 0 to end.
    order = [index for index, _ in messages]
    assert order.index(2) > messages.index((1, turns.Ended(3)))
    assert order.index(2) < messages.index((0, turns.Ended(0)))


def test_no_process_outlives_a_run_that_is_cut_short():
    before = multiprocessing.active_children()
    messages = turns.run([functools.partial(work, 1000, False)], jobs=1)
    next(messages)
    assert multiprocessing.active_children() != before
    messages.close()
    assert multiprocessing.active_children() == before
