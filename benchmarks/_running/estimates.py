"""Prints what modules would need on a card that is not here. Nothing runs."""

import itertools
from collections.abc import Sequence

import rich.console
import rich.table

from benchmarks._problems.cards import CARDS
from benchmarks._problems.estimate import Estimate, estimate
from benchmarks._problems.layer import Entry
from benchmarks._values import UsageError

_USABLE = 0.9  # Of a card's memory. CUDA needs some, and not all the rest is in one piece.
_PARTS = {"weights": "weights", "gradients": "gradients", "optimizer": "optimiser"}
_PARTS |= {"scratch": "scratch", "kept": "kept", "total": "total"}
_ONLY_IN_TRAINING = "gradients", "optimizer", "kept"


def run(card_name: str, entries: Sequence[Entry], blocks: int) -> int:
    """Returns the exit status. Entries that differ only in format and mesh share a table."""
    card, tables, faults = CARDS[card_name], dict[str, rich.table.Table](), []
    is_training = entries[0].workload.is_training
    parts = {n: text for n, text in _PARTS.items() if is_training or n not in _ONLY_IN_TRAINING}
    names = "mesh", "format", "tokens", *(f"{t} GB" for t in parts.values()), "fits", "limit µs"
    for entry in entries:
        heading = entry.heading(with_dtype=False).partition("\n")[0]
        try:
            entry.check_sizes()
            found = [estimate(entry, tokens, card, blocks) for tokens in entry.tokens]
        except ValueError as error:
            faults.append(f"{entry.mesh_name}, {entry.workload.format_name}: {error}")
            continue
        table = tables.setdefault(heading, _table(names))
        for tokens, each in zip(entry.tokens, found, strict=True):
            sizes = (f"{getattr(each, name) / 1e9:,.2f}" for name in parts)
            verdict, limit = _verdict(each, card.nbytes), f"{each.limit_microseconds:,.1f}"
            table.add_row(
                entry.mesh_name, entry.workload.format_name, str(tokens), *sizes, verdict, limit
            )
    if not tables:
        raise UsageError(faults[0])
    console = rich.console.Console(width=10_000, markup=False, emoji=False, highlight=False)
    console.print(
        f"ESTIMATE: from shapes, for {card_name} with {card.nbytes / 1e9:.0f} GB. Nothing ran.",
        f"memory:   on each device, for {blocks} MoE block{'s' * (blocks > 1)} and no other layers",
        "limit:    the shortest time that one block could take, with no time for communication",
        sep="\n",
    )
    for item in itertools.chain(*((f"\n{text}\n", table) for text, table in tables.items())):
        console.print(item)
    for fault in faults:
        console.print(f"invalid_problem: {fault}")
    return 0


def _table(names: Sequence[str]) -> rich.table.Table:
    columns = (
        rich.table.Column(n, justify="left" if i < 2 else "right") for i, n in enumerate(names)
    )
    return rich.table.Table(*columns, box=None, pad_edge=False)


def _verdict(found: Estimate, nbytes: float) -> str:
    if found.total <= _USABLE * nbytes:
        return "yes"
    return "with remat" if found.total_with_remat <= _USABLE * nbytes else "no"
