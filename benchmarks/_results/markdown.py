"""The report: a Markdown table for each series, and its plots."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks._results.changes import Comparison
from benchmarks._results.files import Record
from benchmarks._results.result import OURS
from benchmarks._results.series import BySize, Series
from benchmarks._values import UsageError

_MAX_BARS, _MAX_LINES = 100, 50  # More would be no overview.
_SIZES_OF_A_SWEEP = 8
# What a row may say beside its time: the heading, the unit and the format of each.
_COSTS = {
    "weight_bytes": ("weights MB", 1e6, ",.0f"),
    "peak_bytes": ("peak MB", 1e6, ",.0f"),
    "format_error": ("against bf16", 1, ".1e"),
}


def _as_text(text: str) -> str:
    """So that Markdown shows a user's words as they are."""
    # An underscore inside a word is no markup.
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _cell(size: int, rows: dict[int, Record], times: BySize, ratios: BySize) -> str:
    if size in times:
        return f"{times[size]:,.1f}" + (f" ({ratios[size]:.2f}×)" if size in ratios else "")
    if (row := rows.get(size)) and row["disposition"] == "not_verified" and row["microseconds"]:
        return f"{row['microseconds']:,.1f}, not_verified"
    return row["disposition"] if row else ""


def _table(series: Series) -> Iterator[str]:
    limits, ours = series.figures(OURS, "limit_microseconds"), series.figures(OURS)
    headings = [series.axis, *(f"{_as_text(name)}, µs" for name in series.rows)]
    launches = series.figures(OURS, "launches")
    headings += ["limit, µs", "of limit"] * bool(limits) + ["launches"] * bool(limits and launches)
    timed = len(headings)
    costs = [
        (found, *form) for name, form in _COSTS.items() if (found := series.figures(OURS, name))
    ]
    headings += [heading for _, heading, _, _ in costs]
    yield f"| {' | '.join(headings)} |"
    yield "|" + "--:|" * len(headings)
    ratios = series.ratios
    columns = [(rows, series.figures(n), ratios.get(n, {})) for n, rows in series.rows.items()]
    for size in series.sizes:
        cells = [str(size), *(_cell(size, *column) for column in columns)]
        if size in limits and size in ours:
            cells += f"{limits[size]:,.1f}", f"{limits[size] / ours[size]:.0%}"
            cells += [f"{launches[size]:.3g}"] if size in launches else []
        cells += [""] * (timed - len(cells))
        cells += (
            format(of[size] / unit, spec) if size in of else "" for of, _, unit, spec in costs
        )
        yield f"| {' | '.join(cells)} |"


def section(series: Series, plot: str | None = None) -> str:
    versions = {row["versions"] for by_size in series.rows.values() for row in by_size.values()}
    parts = [f"## {_as_text(series.title)}", "\n".join(_table(series))]
    backend = f", on {series.backends[OURS]}" if OURS in series.backends else ""
    parts.append(_as_text(f"With {'; '.join(sorted(versions))}{backend}."))
    return "\n\n".join([*parts, *[f"![Plots of this table]({plot})"] * bool(plot)]) + "\n"


def comparison(found: Comparison) -> str:
    lines = list[str]()
    for series, changes in found.changes:
        names = {row.get("name") for _, row in series.points()}
        title = f"{', '.join(sorted(filter(None, names)))} {series.title}"
        header = f"| {series.axis} | implementation | figure | before | after | change |"
        lines += f"## {_as_text(title)}", "", header, "|--:|---|---|--:|--:|---|"
        for size, name, *cells, verdict, is_regression in changes:
            verdict += ": **regression**" * is_regression
            lines.append(f"| {' | '.join([str(size), _as_text(name), *cells, verdict])} |")
        lines.append("")
    counts = {
        "Rows in both": found.compared,
        "Only in the later": found.added,
        "Changes beyond noise": sum(len(changes) for _, changes in found.changes),
        "Regressions": found.regressions,
    }
    return "\n".join([*lines, " ".join(f"{name}: {count}." for name, count in counts.items())])


def cliffs(found: Sequence[Series]) -> str:
    lines = list[str]()
    for series in (each for each in found if each.cliffs):
        header = f"| implementation | {series.axis} | µs | growth beyond the {series.axis} |"
        lines += f"## {_as_text(series.title)}", "", header, "|---|--:|--:|--:|"
        for step in series.cliffs:
            sizes, times = "{} to {}".format(*step.sizes), "{:,.1f} to {:,.1f}".format(*step.times)
            cells = _as_text(step.implementation), sizes, times, f"{step.steepness - 1:.1%}"
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    steps = [step for series in found for step in series.steps]
    count = sum(step.is_cliff for step in steps)
    return "\n".join([*lines, f"Steps between neighbouring sizes: {len(steps)}. Cliffs: {count}."])


def write(found: Sequence[Series], folder: Path, plot_format: str, overwrite: bool) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("Plots need matplotlib: pip install 'moe-jax[report]'.")
    from benchmarks._results import plots

    if (folder / "report.md").exists() and not overwrite:
        raise UsageError(f"{folder} has a report.md. Name another folder, or add --overwrite.")
    folder.mkdir(parents=True, exist_ok=True)
    sections = []
    if 1 < sum(len(series.leads) for series in found) <= _MAX_BARS:
        plots.draw_overview(found, folder / f"overview.{plot_format}")
        sections.append(f"![Each point beside its fastest baseline](overview.{plot_format})\n")
    swept = [series for series in found if len(series.figures(OURS)) >= _SIZES_OF_A_SWEEP]
    if 1 < len(swept) <= _MAX_LINES:
        plots.draw_sweep(swept, folder / f"sweep.{plot_format}")
        sections.append(f"![The swept layers, with their cliffs](sweep.{plot_format})\n")
    for index, series in enumerate(found, start=1):
        plot = f"report-{index}.{plot_format}" if any(map(series.figures, series.rows)) else None
        if plot:
            plots.draw(series, folder / plot)
        sections.append(section(series, plot))
    (folder / "report.md").write_text("\n".join(sections), encoding="utf-8")
