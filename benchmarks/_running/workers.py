"""Rows that several processes compile at once, and that then take turns on the device."""

import collections
import concurrent.futures
import contextlib
import gc
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp

from benchmarks._results.result import OURS, Result
from moe_jax._benchmarking import instruments


class Step(Protocol):
    """The rows of one problem."""

    def prepare(self) -> None:
        """Compiles what it can, and takes little of the device's memory."""

    def results(self) -> Iterable[Result]: ...


def start_the_profiler() -> None:
    """That is slow the first time, so processes do it side by side."""
    with contextlib.suppress(Exception):  # The first row will meet the same error, and report it.
        instruments.time_program(jnp.ones(1).copy)


class Workers:
    """No row is timed until all are compiled, so nothing else runs beside it, even on the host."""

    def __init__(
        self, make: Callable[[Any], Iterable[Step]], plans: Sequence[Any], jobs: int
    ) -> None:
        """`make` is pickled, and gives a step for each of some `plans` in their own process."""
        jobs, spawn = min(jobs, len(plans)), multiprocessing.get_context("spawn")
        # Neighbours stay together, since they may share weights and programs.
        edges = (len(plans) * index // jobs for index in range(jobs + 1))
        self._make, self._shares = make, [plans[i:j] for i, j in itertools.pairwise(edges)]
        # A compiled program stays in its process, so each has a queue of its own.
        self._pools = [
            concurrent.futures.ProcessPoolExecutor(1, spawn, instruments.find_benchmarks)
            for _ in range(jobs)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)

    def results(self) -> Iterator[list[Result]]:
        """Each step's rows, in the order of the plans."""
        parts = list(zip(self._pools, self._shares, strict=True))
        preparations = [pool.submit(_prepare, self._make, share) for pool, share in parts]
        concurrent.futures.wait(preparations)
        for (pool, share), preparation in zip(parts, preparations, strict=True):
            for _ in share:
                try:
                    preparation.result()
                    yield pool.submit(_next_results).result()
                except Exception as error:  # A process that died costs only its own rows.
                    yield [Result(OURS).stopped_by(error)]


_waiting = collections.deque[Step]()


def _prepare(make: Callable[[Any], Iterable[Step]], plans: Sequence[Any]) -> None:
    _waiting.extend(make(plans))
    for step in _waiting:
        with contextlib.suppress(Exception):  # Its row will meet the same error, and report it.
            step.prepare()
    start_the_profiler()


def _next_results() -> list[Result]:
    held = instruments.bytes_in(jax.live_arrays())
    rows = list(_waiting.popleft().results())
    # The next rows need the memory. But a collection visits every compiled program, which takes
    # seconds in a long sweep, so a step that has freed its own operands is spared it.
    if instruments.bytes_in(jax.live_arrays()) >= held or not _waiting:
        gc.collect()
    return rows
