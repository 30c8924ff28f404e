"""Rows of result files that differ only in their size and implementation."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from benchmarks._results.files import SETTINGS, Record
from benchmarks._results.result import OURS, ROUTER
from benchmarks._values import checked, whole

type BySize = dict[int, float]

CLIFF = 1.1  # From one size to the next, time may grow this many times as fast as the size.

# Settings that a title leaves out when they have these values.
_USUAL = {
    **dict.fromkeys(["bias", "router", "seed", "batch_invariant", "module"], "0"),
    **dict.fromkeys(["shared", "lora_rank", "scan"], "0"),
    "blocks": "1",
    **dict.fromkeys(["ep", "tp", "dp", "fsdp", "final_scale", "cuda_graphs", "micro_batches"], "1"),
    "dispatch": "auto",
    "part": "layer",
    "alpha": "1.0",
    "beta": "0.0",
}


class Step(NamedTuple):
    """From one measured size to the next."""

    implementation: str
    sizes: tuple[int, int]
    times: tuple[float, float]

    @property
    def steepness(self) -> float:
        """The time's growth over the size's."""
        return (self.times[1] / self.times[0]) * (self.sizes[0] / self.sizes[1])

    @property
    def is_cliff(self) -> bool:
        return self.steepness > CLIFF


@dataclasses.dataclass(frozen=True)
class Series:
    place: str  # The command and the device.
    settings: tuple[str, ...]
    axis: str  # The name of the size.
    # By implementation, then size.
    rows: dict[str, dict[int, Record]] = dataclasses.field(default_factory=dict)
    # Each implementation's first. Rows from any other have it added to their name.
    backends: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.place}: {', '.join(self.settings)}"

    @property
    def routing(self) -> str:
        return next(self.points())[1].get("routing") or OURS

    @property
    def sizes(self) -> list[int]:
        return sorted({size for by_size in self.rows.values() for size in by_size})

    def points(self) -> Iterator[tuple[tuple[str, int], Record]]:
        """Each row, after its implementation and size."""
        for name, by_size in self.rows.items():
            yield from (((name, size), row) for size, row in sorted(by_size.items()))

    def figures(self, implementation: str, name: str = "microseconds") -> BySize:
        """By size, of the rows that passed."""
        rows = sorted(self.rows.get(implementation, {}).items())
        return {size: row[name] for size, row in rows if _passed(row) and row[name]}

    @property
    def steps(self) -> list[Step]:
        """moe-jax's, on any back end. Scaled times would jump where a row turns compute-bound."""
        return [
            Step(name, (small, large), (before, after))
            for name in self.rows
            if name.startswith(OURS)
            for (small, before), (large, after) in itertools.pairwise(self.figures(name).items())
            if small
        ]

    @property
    def cliffs(self) -> list[Step]:
        return [step for step in self.steps if step.is_cliff]

    @property
    def ratios(self) -> dict[str, BySize]:
        """Each peer's time over moe-jax's."""
        ours = self.figures(OURS)
        ratios = {
            peer: {
                size: time / ours[size] for size, time in self.figures(peer).items() if size in ours
            }
            for peer in self.rows
            if peer != OURS and not peer.startswith(ROUTER)
        }
        return {peer: by_size for peer, by_size in ratios.items() if by_size}

    @property
    def leads(self) -> BySize:
        """By size, the fastest peer's time over moe-jax's. Our other back ends are no peers."""
        peers = [by_size for name, by_size in self.ratios.items() if not name.startswith(OURS)]
        ratios = {size: [each[size] for each in peers if size in each] for size in self.sizes}
        return {size: min(found) for size, found in ratios.items() if found}


def group(records: Iterable[Record], ignored: Collection[str] = ()) -> list[Series]:
    """Of several rows for one point, as in a sweep of tactics, the fastest that passed stands."""
    found: dict[frozenset[str], Series] = {}
    for record in records:
        axis = "m" if record["command"] == "gemm" else "tokens"
        size = checked(f"A {record['command']} row's {axis}", whole(0), record.get(axis))
        settings = [
            f"{name} {record[name]}"
            for name in SETTINGS[record["command"]]
            if name not in (axis, *ignored) and record.get(name, "") not in ("", _USUAL.get(name))
        ]
        place = f"{record['command']} on {record['device']}"
        fresh = Series(place, tuple(settings), axis)
        series = found.setdefault(frozenset([place, *settings]), fresh)
        name, backend = record["implementation"], record["backend"]
        if backend and series.backends.setdefault(name, backend) != backend:
            name = f"{name} on {backend}"
        by_size = series.rows.setdefault(name, {})
        by_size[size] = min(by_size.get(size, record), record, key=_rank)
    return list(found.values())


def _passed(record: Record) -> bool:
    return record["disposition"] == "passed"


def _rank(record: Record) -> tuple[bool, bool, float]:
    is_unverified = record["disposition"] == "not_verified"
    return not _passed(record), not is_unverified, record["microseconds"] or 0
