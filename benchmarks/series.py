"""Rows of result files that differ only in their size and implementation."""

import dataclasses
import functools
from collections.abc import Iterable

from benchmarks import files
from benchmarks.command import UsageError
from benchmarks.files import Record

OURS = "moe_jax"
# Settings that a title leaves out when they have these values.
_USUAL = {
    **dict.fromkeys(["bias", "router", "seed"], "0"),
    **dict.fromkeys(["ep", "tp", "final_scale", "cuda_graphs"], "1"),
    "dispatch": "auto",
    "part": "layer",
    "alpha": "1.0",
    "beta": "0.0",
}


@dataclasses.dataclass(frozen=True)
class Series:
    place: str  # The command and the device.
    settings: tuple[str, ...]
    axis: str  # The name of the size.
    # By implementation, then size.
    rows: dict[str, dict[int, Record]] = dataclasses.field(default_factory=dict)
    # Each implementation's first. Rows from any other have it added to their name.
    backends: dict[str, str] = dataclasses.field(default_factory=dict)
    _figures: dict[tuple[str, str], dict[int, float]] = dataclasses.field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.place}: {', '.join(self.settings)}"

    @property
    def sizes(self) -> list[int]:
        return sorted({size for by_size in self.rows.values() for size in by_size})

    def figures(self, implementation: str, name: str = "microseconds") -> dict[int, float]:
        """By size, of the rows that passed."""
        if (key := (implementation, name)) not in self._figures:  # Each cell of a table asks.
            rows = sorted(self.rows.get(implementation, {}).items())
            self._figures[key] = {n: row[name] for n, row in rows if _passed(row) and row[name]}
        return self._figures[key]

    @functools.cached_property
    def ratios(self) -> dict[str, dict[int, float]]:
        """Each peer's time over moe-jax's."""
        ours = self.figures(OURS)
        ratios = {
            peer: {
                size: time / ours[size] for size, time in self.figures(peer).items() if size in ours
            }
            for peer in self.rows
            if peer != OURS and not peer.startswith("router alone")
        }
        return {peer: by_size for peer, by_size in ratios.items() if by_size}

    @property
    def leads(self) -> dict[int, float]:
        """By size, the fastest peer's time over moe-jax's. Our other back ends are no peers."""
        peers = [by_size for name, by_size in self.ratios.items() if not name.startswith(OURS)]
        ratios = {size: [each[size] for each in peers if size in each] for size in self.sizes}
        return {size: min(found) for size, found in ratios.items() if found}


def group(records: Iterable[Record]) -> list[Series]:
    """Of several rows for one point, as in a sweep of tactics, the fastest that passed stands."""
    found: dict[frozenset[str], Series] = {}
    for record in records:
        axis = "m" if record["command"] == "gemm" else "tokens"
        if not record.get(axis, "").isdecimal():
            raise UsageError(f"A {record['command']} row has {record.get(axis)!r} for {axis}.")
        settings = [
            f"{name} {record[name]}"
            for name in files.SETTINGS[record["command"]]
            if name != axis and record.get(name, "") not in ("", _USUAL.get(name))
        ]
        place = f"{record['command']} on {record['device']}"
        fresh = Series(place, tuple(settings), axis)
        series = found.setdefault(frozenset([place, *settings]), fresh)
        name, backend = record["implementation"], record["backend"]
        if backend and series.backends.setdefault(name, backend) != backend:
            name = f"{name} on {backend}"
        by_size, size = series.rows.setdefault(name, {}), int(record[axis])
        by_size[size] = min(by_size.get(size, record), record, key=_rank)
    return list(found.values())


def _passed(record: Record) -> bool:
    return record["disposition"] == "passed"


def _rank(record: Record) -> tuple[bool, bool, float]:
    is_unverified = record["disposition"] == "not_verified"
    return not _passed(record), not is_unverified, record["microseconds"] or 0
