"""Turns result files into Markdown tables and plots.

  python -m benchmarks.report results.csv more.json --folder=report

It prints the tables. With --folder, it writes them there as report.md, with a plot for each.
"""

import importlib
import importlib.util
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from benchmarks import command, files
from benchmarks.command import Flags, UsageError
from benchmarks.series import OURS, Series, group

_MAX_BARS = 100  # More would be no overview.


def _define_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    flags.DEFINE_string("folder", None, "Where to write report.md and the plots.", **own)
    flags.DEFINE_enum("format", "png", ["png", "svg"], "Of the plots.", **own)
    flags.DEFINE_bool("overwrite", False, "Replace a report that is already there.", **own)


def _as_text(text: str) -> str:
    """So that Markdown shows a user's words as they are."""
    # An underscore inside a word is no markup.
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _cell(series: Series, name: str, size: int) -> str:
    if (time := series.figures(name).get(size)) is None:
        row = series.rows[name].get(size)
        if row and row["disposition"] == "not_verified" and row["microseconds"]:
            return f"{row['microseconds']:,.1f}, not_verified"
        return _as_text(row["disposition"]) if row else ""
    ratio = series.ratios.get(name, {}).get(size)
    return f"{time:,.1f}" + ("" if ratio is None else f" ({ratio:.2f}×)")


def _table(series: Series) -> Iterator[str]:
    limits = series.figures(OURS, "limit_microseconds")
    headings = [series.axis, *(f"{_as_text(name)}, µs" for name in series.rows)]
    headings += ["limit, µs", "of limit"] * bool(limits)
    yield f"| {' | '.join(headings)} |"
    yield "|" + "--:|" * len(headings)
    ours = series.figures(OURS)
    for size in series.sizes:
        cells = [str(size), *(_cell(series, name, size) for name in series.rows)]
        if size in limits and size in ours:
            cells += f"{limits[size]:,.1f}", f"{limits[size] / ours[size]:.0%}"
        yield f"| {' | '.join(cells + [''] * (len(headings) - len(cells)))} |"


def _section(series: Series, plot: str | None = None) -> str:
    versions = {row["versions"] for by_size in series.rows.values() for row in by_size.values()}
    parts = [f"## {_as_text(series.title)}", "\n".join(_table(series))]
    backend = f", on {series.backends[OURS]}" if OURS in series.backends else ""
    parts.append(_as_text(f"With {'; '.join(sorted(versions))}{backend}."))
    return "\n\n".join([*parts, *[f"![Plots of this table]({plot})"] * bool(plot)]) + "\n"


def _write(folder: Path, found: Sequence[Series], options: Flags) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("Plots need matplotlib: pip install 'moe-jax[report]'.")
    if (folder / "report.md").exists() and not options.overwrite:
        raise UsageError(f"{folder} has a report.md. Name another folder, or add --overwrite.")
    folder.mkdir(parents=True, exist_ok=True)
    plots, sections = importlib.import_module("benchmarks.plots"), []
    if 1 < sum(len(series.leads) for series in found) <= _MAX_BARS:
        plots.draw_overview(found, folder / f"overview.{options.format}")
        sections.append(f"![Each point beside its fastest baseline](overview.{options.format})\n")
    for index, series in enumerate(found, start=1):
        plot = f"report-{index}.{options.format}" if any(map(series.figures, series.rows)) else None
        if plot:
            plots.draw(series, folder / plot)
        sections.append(_section(series, plot))
    (folder / "report.md").write_text("\n".join(sections), encoding="utf-8")


def main(argv: Sequence[str]) -> int:
    options, names = command.parse(argv, __doc__, _define_flags, files=True)
    if not names:
        raise UsageError("Name one or more result files.")
    found = group(record for name in names for record in files.read(Path(name).expanduser()))
    if not found:
        raise UsageError("These files have no rows.")
    if options.folder is not None:
        _write(Path(options.folder).expanduser(), found, options)
    print("\n".join(map(_section, found)), end="")
    return 0


if __name__ == "__main__":
    command.run(main)
