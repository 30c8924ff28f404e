"""Rows of result files that differ only in their size and implementation."""

import dataclasses
from collections.abc import Iterable

from benchmarks._results.files import SETTINGS, Record
from benchmarks._results.result import OURS, ROUTER
from benchmarks._values import checked, whole

type BySize = dict[int, float]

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

    @property
    def title(self) -> str:
        return f"{self.place}: {', '.join(self.settings)}"

    @property
    def sizes(self) -> list[int]:
        return sorted({size for by_size in self.rows.values() for size in by_size})

    def figures(self, implementation: str, name: str = "microseconds") -> BySize:
        """By size, of the rows that passed."""
        rows = sorted(self.rows.get(implementation, {}).items())
        return {size: row[name] for size, row in rows if _passed(row) and row[name]}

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


def group(records: Iterable[Record]) -> list[Series]:
    """Of several rows for one point, as in a sweep of tactics, the fastest that passed stands."""
    found: dict[frozenset[str], Series] = {}
    for record in records:
        axis = "m" if record["command"] == "gemm" else "tokens"
        size = checked(f"A {record['command']} row's {axis}", whole(0), record.get(axis))
        settings = [
            f"{name} {record[name]}"
            for name in SETTINGS[record["command"]]
            if name != axis and record.get(name, "") not in ("", _USUAL.get(name))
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
