"""Tasks that prepare side by side, each in its own process, and then have the machine in turn."""

import collections
import contextlib
import dataclasses
import enum
import functools
import multiprocessing
import pickle
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from moe_jax._benchmarking import instruments


class Ended(NamedTuple):
    """A task's last message."""

    exit_code: int | None


class _Word(enum.Enum):
    PAUSED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Turn:
    """What a task is given."""

    _pipe: Connection

    def send(self, message: Any) -> None:
        self._pipe.send(message)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Every other task stands still meanwhile."""
        self._pause()
        try:
            yield
        finally:
            self._pause()  # Or its next preparation would run beside the others' turns.

    def _pause(self) -> None:
        self._pipe.send(_Word.PAUSED)
        self._pipe.recv()


type Task = Callable[[Turn], None]


def run(tasks: Sequence[Task], jobs: int) -> Generator[tuple[int, Any]]:
    """Each message that a task sends, after that task's index. The tasks are pickled.

    Up to `jobs` tasks run until each asks for a turn. They then get their turns, and all go on.
    """
    waiting, running = collections.deque(enumerate(tasks)), list[_Process]()
    try:
        while waiting or running:
            for each in running:
                each.resume()
            while waiting and len(running) < jobs:
                running.append(_Process.start(*waiting.popleft()))
            for each in running:
                yield from each.until_paused()
            for each in running:
                each.resume()
                yield from each.until_paused()
            running = [each for each in running if not each.pipe.closed]
    finally:
        for each in running:
            each.process.kill()
            each.process.join()


class _Process(NamedTuple):
    task: int
    process: BaseProcess
    pipe: Connection  # Closed once the process has ended.

    @classmethod
    def start(cls, index: int, task: Task) -> "_Process":
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        call = pickle.dumps(functools.partial(_serve, task))
        process = spawn.Process(target=instruments.call_pickled, args=(call, theirs))
        with theirs:  # Once only the process holds that end, its death closes the pipe.
            process.start()
        return cls(index, process, ours)

    def resume(self) -> None:
        with contextlib.suppress(OSError):  # It has ended, or `until_paused` will find so.
            self.pipe.send(None)

    def until_paused(self) -> Iterator[tuple[int, Any]]:
        while not self.pipe.closed:
            try:
                message = self.pipe.recv()
            except (EOFError, ConnectionResetError):
                self.pipe.close()
                self.process.join()  # It must have left the device before another's turn.
                message = Ended(self.process.exitcode)
            if message is _Word.PAUSED:
                return
            yield self.task, message


def _serve(task: Task, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # `run` hears it too, and ends this process.
    with contextlib.suppress(EOFError, ConnectionError):  # `run`'s process was killed.
        task(Turn(pipe))
