"""The report's plots. Needs matplotlib."""

import math
import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks._results.result import OURS
from benchmarks._results.series import Series, Step


def draw(series: Series, path: Path) -> None:
    """Its times, roofline and ratios, side by side."""
    panels = [_times]
    if series.figures(OURS, "limit_gb_per_s"):
        panels.append(_roofline)
    if series.ratios:
        panels.append(_ratios)
    figure = Figure(figsize=(4.5 * len(panels), 4.2), layout="constrained")
    # A user's label may hold dollar signs.
    figure.suptitle(textwrap.fill(series.title, 55 * len(panels)), fontsize=10, parse_math=False)
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(series, axes)
        _finish(axes)
    _save(figure, path)


def draw_overview(found: Sequence[Series], path: Path) -> None:
    """A bar for each point that a peer ran too. Those that pass 1 are moe-jax's wins."""
    # A series' number is that of its own plot, which has the whole title.
    settings = [series.settings for series in found]
    names = [
        f"{index}. {_short_name(series.settings, settings)}: {series.axis} {size}"
        for index, series in enumerate(found, start=1)
        for size in series.leads
    ]
    leads = [lead for series in found for lead in series.leads.values()]
    figure = Figure(figsize=(9, 0.9 + 0.24 * len(leads)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(range(len(leads)), leads), fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(leads)), names, fontsize=8, parse_math=False)
    axes.axvline(1, color="k", linestyle="--", linewidth=1)
    axes.margins(x=0.08)
    axes.set(xlabel=f"fastest baseline's time ÷ {OURS}'s", ylim=(len(leads) - 0.4, -0.6))
    _save(figure, path)


def draw_sweep(found: Sequence[Series], path: Path) -> None:
    """moe-jax's times in one figure: a panel for each layer, with a line for each routing."""
    layers: dict[tuple[str, ...], list[Series]] = {}
    for series in found:
        shared = (each for each in series.settings if not each.startswith("routing"))
        layers.setdefault((f"run {series.place}", *shared), []).append(series)
    columns = math.ceil(math.sqrt(len(layers)))
    rows = math.ceil(len(layers) / columns)
    figure = Figure(figsize=(3.6 * columns, 2.8 * rows), layout="constrained")
    for place, (settings, routings) in enumerate(layers.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        for series in routings:
            times = series.figures(OURS)
            axes.plot(list(times), list(times.values()), ".-", markersize=3, label=series.routing)
        _mark_cliffs([step for series in routings for step in series.cliffs], axes)
        axes.set(xscale="log", yscale="log", xlabel=routings[0].axis, ylabel="µs")
        axes.set_title(_short_name(settings, layers), fontsize=9, parse_math=False)
        _finish(axes)
    _save(figure, path)


def _short_name(settings: Sequence[str], others: Collection[Sequence[str]]) -> str:
    """The words that set it apart from the others, or with none, the sizes."""
    own = [each for each in settings if any(each not in other for other in others)]
    words = [value for each in own if not (value := each.partition(" ")[2]).isdecimal()]
    return textwrap.shorten(", ".join(words or own), 50, placeholder=" …")


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.hashsalt": ""}):  # So that equal results give equal files.
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _finish(axes: Any) -> None:
    for axis in axes.xaxis, axes.yaxis:
        _label_plainly(axis)
    axes.grid(alpha=0.3)
    for text in axes.legend(fontsize=8).get_texts():
        text.set_parse_math(False)  # A routing's name is the user's.


def _label_plainly(axis: Any) -> None:
    """As 0.5 and 1,000 rather than as powers, with 2 and 5 too where there is room."""
    low, high = axis.get_view_interval()
    steps = range(1, 10) if high < 5 * low else (1, 2, 5) if high < 100 * low else (1,)
    axis.set_major_locator(ticker.LogLocator(subs=steps))
    axis.set_major_formatter("{x:,.10g}")
    axis.set_minor_formatter(ticker.NullFormatter())


def _line(axes: Any, series: Series, name: str, xs: Any, ys: Any) -> None:
    color = f"C{list(series.rows).index(name)}"
    axes.plot(list(xs), list(ys), marker="o", markersize=4, label=name, color=color)


def _mark_cliffs(cliffs: Sequence[Step], axes: Any) -> None:
    for index, step in enumerate(cliffs):
        label = None if index else "cliff"
        axes.plot(step.sizes, step.times, color="red", linewidth=6, alpha=0.4, label=label)


def _times(series: Series, axes: Any) -> None:
    for name in series.rows:
        if times := series.figures(name):
            _line(axes, series, name, times, times.values())
    _mark_cliffs(series.cliffs, axes)
    if limits := series.figures(OURS, "limit_microseconds"):
        axes.plot(list(limits), list(limits.values()), "k--_", linewidth=1, label="limit")
    axes.set(xscale="log", yscale="log", xlabel=series.axis, ylabel="µs")


def _roofline(series: Series, axes: Any) -> None:
    for name in OURS, *series.ratios:
        flops, nbytes, rates = (series.figures(name, n) for n in ("flops", "bytes", "tflops_per_s"))
        sizes = [size for size in rates if size in flops and size in nbytes]
        _line(axes, series, name, (flops[s] / nbytes[s] for s in sizes), (rates[s] for s in sizes))
    peak = max(series.figures(OURS, "limit_tflops_per_s").values(), default=1)
    slope = max(series.figures(OURS, "limit_gb_per_s").values()) / 1e3
    seen = [peak / slope, *(x for line in axes.lines for x in line.get_xdata())]
    xs = np.array([min(seen) / 2, peak / slope, max(seen) * 2])
    axes.plot(xs, np.minimum(xs * slope, peak), "k--", linewidth=1, label="limit")
    axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte", ylabel="TFLOP/s")


def _ratios(series: Series, axes: Any) -> None:
    for name, ratios in series.ratios.items():
        _line(axes, series, name, ratios, ratios.values())
    axes.axhline(1, color="k", linestyle="--", linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel=series.axis, ylabel=f"time ÷ {OURS}'s")
