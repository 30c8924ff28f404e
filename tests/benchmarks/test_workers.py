"""What a process of `--jobs` does between its rows. A thread stands in for the processes."""

import concurrent.futures
import gc
import os
import weakref
from unittest import mock

import jax.numpy as jnp
import pytest

from benchmarks import layer
from benchmarks._running import workers


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """With no automatic collections, which would hide a missing one."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", lambda *_: pool)
    gc.disable()
    with pool, mock.patch.dict(os.environ):
        yield
    gc.enable()


class InACycle:
    def __init__(self, is_made_early):
        self.itself, self.is_made_early = self, is_made_early

    def prepare(self):
        self.operand = jnp.ones(8) if self.is_made_early else None

    def results(self):
        if not self.is_made_early:
            self.operand = jnp.ones(8)
        return [weakref.ref(self.operand)]


@pytest.mark.parametrize("is_made_early", [False, True])
def test_a_step_leaves_no_operand_behind(is_made_early):
    with workers.Workers(lambda plans: map(InACycle, plans), [is_made_early] * 3, 1) as pool:
        assert [operand() for (operand,) in pool.results()] == [None] * 3


def test_a_sweep_collects_only_when_it_draws_weights_and_when_it_ends(command):
    flags = "--experts=2", "--top_k=1", "--hidden=64", "--intermediate=64", "--baselines="
    with mock.patch.object(gc, "collect") as collect:
        result = command(layer, *flags, "--tokens=1,2,3,4,5,6", "--jobs=2")
    assert result.column("disposition") == ["passed"] * 6
    assert collect.call_count == 3  # Each of the two jobs draws its own.
