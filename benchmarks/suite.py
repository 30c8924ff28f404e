"""Times a table of layers: the standard ones, training steps, serving, or a sweep of tokens.

  python -m benchmarks.suite --output=results.csv
  python -m benchmarks.suite --table=training --jobs=16 --breakdown
  python -m benchmarks.suite --table=serving --jobs=16 --output=serving.csv
  python -m benchmarks.suite --table=sweep --jobs=16 --output=sweep.csv

It needs a GPU with 80 GB of memory. The default baselines of the standard layers are those of
tokamax, pytorch and humming that suit each, and serving has humming. One that is not installed
gets a `not_run` row.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks import _values as values
from benchmarks._flags import Flag, Options, parse_flags, run_command
from benchmarks._problems import devices
from benchmarks._problems.layer import Entry
from benchmarks._problems.routings import Routing
from benchmarks._problems.standard import (
    BATCHES,
    BLOCKS,
    DECODE,
    SHAPES,
    STANDARD,
    STEPS,
    SWEPT,
    Layer,
)
from benchmarks._running import layer

_COLUMNS = "name", "tokens", "µs", "scaled µs", "of limit"
# Four steps to each doubling.
_FINE_TOKENS = 1, 2, 3, 4, *(n << shift for shift in range(11) for n in (5, 6, 7, 8))
_SWEPT_ROUTINGS = Routing("uniform"), Routing("real")


def _entry(row: Layer, name: str, options: Options) -> Entry:
    return row.entry(name, options.seed, options.tokens)


def _standard_sections(names: Sequence[str], options: Options) -> list[layer.Section]:
    return [
        layer.alone(_entry(each, each.preset, options), layer.baselines(options, each.peers))
        for each in map(STANDARD.__getitem__, names)
    ]


def _training_sections(names: Sequence[str], options: Options) -> list[layer.Section]:
    if layer.baselines(options, ()):
        raise values.UsageError("The training table has no baselines.")

    def section(heading: str, rows: dict[str, Layer], ratio: str, bases: Any) -> layer.Section:
        chosen = [name for name in rows if name in names]
        return layer.Section(
            f"layer:    {heading}",
            [_entry(rows[name], name, options) for name in chosen],
            shown=(*_COLUMNS, ratio, "peak MB", "error"),
            bases={i: chosen.index(bases[n]) for i, n in enumerate(chosen) if bases[n] in chosen},
        )

    return [
        section("a training step of olmoe", STEPS, "steps", dict.fromkeys(STEPS, "step")),
        section(
            "apply_experts with all its gradients, in bfloat16 and computed in fp8_block",
            SHAPES,
            "speed-up",
            {name: name.removesuffix("-fp8") for name in SHAPES},
        ),
    ]


def _serving_sections(names: Sequence[str], options: Options) -> list[layer.Section]:
    def entries(rows: dict[str, Layer]) -> list[Entry]:
        return [_entry(each, name, options) for name, each in rows.items() if name in names]

    last = "of limit", "error", "back end"
    return [
        layer.Section(
            f"layer:    a decode step: the whole module, for each of {BLOCKS} blocks in a row",
            entries(DECODE),
            shown=("name", "format", "tokens", "µs", "launches", "limit µs", *last),
        ),
        layer.Section(
            "layer:    apply_experts, forward",
            entries(BATCHES),
            layer.baselines(options, ("humming",)),
            ("name", "tokens", "implementation", "µs", "scaled µs", *last),
        ),
    ]


def _sweep_sections(names: Sequence[str], options: Options) -> list[layer.Section]:
    def section(name: str) -> layer.Section:
        # A count's routings are neighbours, so that one compiled program serves them all.
        entry = _entry(SWEPT[name], name, options)
        entries = [
            Entry(dataclasses.replace(entry.workload, routing=routing), (tokens,), name)
            for tokens in options.tokens or _FINE_TOKENS
            for routing in _SWEPT_ROUTINGS
        ]
        shown = "tokens", "routing", "implementation", *_COLUMNS[2:], "error"
        return layer.Section(f"layer:    {name}", entries, layer.baselines(options, ()), shown)

    return list(map(section, names))


class Table(NamedTuple):
    rows: dict[str, Layer]
    make_sections: Callable[[Sequence[str], Options], list[layer.Section]]


TABLES = {
    "standard": Table(STANDARD, _standard_sections),
    "training": Table(STEPS | SHAPES, _training_sections),
    "serving": Table(DECODE | BATCHES, _serving_sections),
    "sweep": Table(SWEPT, _sweep_sections),
}
FLAGS = {
    "table": Flag("standard", f"Of {', '.join(TABLES)}.", values.word(TABLES)),
    "layers": Flag(
        None,
        "Which of the table's to run. Default: all. "
        + " ".join(f"In {name}: {', '.join(table.rows)}." for name, table in TABLES.items()),
    ),
    "tokens": Flag(None, "Default: each row's own.", values.sizes()),
    **layer.FLAGS,
}


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS)
    names = [*options.table.rows]
    if options.layers is not None:
        names = values.checked("--layers", values.words(names), options.layers)
    sections = options.table.make_sections(names, options)
    if not (devices.has_gpu() or options.dry_run):
        raise values.UsageError("These layers would take hours with no GPU. Try `moe-jax layer`.")
    return layer.run(options, sections)


if __name__ == "__main__":
    run_command(main)
