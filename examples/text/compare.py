"""Plots the losses that examples.text.train wrote, and compares each run's end with the first's.

python -m examples.text.compare bfloat16.csv fp8_block.csv bfloat16_seed_1.csv
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

_PLOT = flags.DEFINE_string("plot", "losses.png", "The picture to write.")
LAST_STEPS, SMOOTHING = 200, 50


def summary(runs: Mapping[str, np.ndarray]) -> list[str]:
    means = {name: losses[-LAST_STEPS:].mean() for name, losses in runs.items()}
    first = next(iter(means.values()))
    return [f"{name:20} {mean:.4f}  {mean / first - 1:+.2%}" for name, mean in means.items()]


def plot(runs: Mapping[str, np.ndarray]) -> Figure:
    figure = Figure((10, 3.6), layout="constrained")
    whole, relative = figure.subplots(1, 2)
    baseline, first = next(iter(runs.items()))
    width = min(SMOOTHING, len(first))
    window, steps = np.ones(width) / width, np.arange(width - 1, len(first))
    for name, losses in runs.items():
        own, base = (np.convolve(each, window, "valid") for each in (losses, first))
        whole.plot(steps, own, label=name, linewidth=1)
        relative.plot(steps, 100 * (own / base - 1), linewidth=1)
    whole.set(xlabel="step", ylabel=f"nats per byte, mean of {width} steps")
    relative.set(xlabel="step", ylabel=f"% above {baseline}")
    relative.grid()
    whole.legend()
    return figure


def main(arguments: list[str]) -> None:
    tables = {path: np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2) for path in arguments[1:]}
    runs = {Path(path).stem: table[:, 1] for path, table in tables.items()}
    if len({len(losses) for losses in runs.values()}) != 1:
        raise app.UsageError("Name one or more CSV files, all with the same number of steps.")
    print(f"Mean loss over the last {LAST_STEPS} steps:", *summary(runs), sep="\n")
    plot(runs).savefig(_PLOT.value, dpi=120)


if __name__ == "__main__":
    app.run(main)
