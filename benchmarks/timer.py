"""Times compiled programs: on the GPU's own clock, or on the host's where there is no GPU."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

GPU_RUNS = 10
HOST_RUNS = 3


class Kernel(NamedTuple):
    start_ns: float
    end_ns: float
    name: str


def microseconds(program: Callable[[], Any]) -> float:
    """The median time of one run of `program`, after warming up."""
    if jax.default_backend() != "gpu":
        jax.block_until_ready(program())
        return statistics.median(_host_microseconds(program) for _ in range(HOST_RUNS))
    spans = [max(kernel.end_ns for kernel in run) - run[0].start_ns for run in trace(program)]
    return statistics.median(spans) / 1e3


def _host_microseconds(program: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(program())
    return (time.perf_counter() - start) * 1e6


def trace(program: Callable[[], Any]) -> list[list[Kernel]]:
    """The kernels of each of `GPU_RUNS` runs, in order of their start.

    The host's clock would add the launch, which is as long as a whole layer at a few tokens.
    """
    for _ in range(2):
        jax.block_until_ready(program())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(GPU_RUNS):
                jax.block_until_ready(program())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    kernels = sorted(
        Kernel(event.start_ns, event.start_ns + event.duration_ns, event.name)
        for plane in profile.planes
        if "GPU" in plane.name
        for line in plane.lines
        if "Stream" in line.name
        for event in line.events
    )
    per_run, left_over = divmod(len(kernels), GPU_RUNS)
    if left_over or not per_run:
        raise RuntimeError(
            f"The profiler saw {len(kernels)} GPU kernels in {GPU_RUNS} equal runs. "
            "Is CUPTI installed, and is no other profiler attached?"
        )
    return [kernels[i : i + per_run] for i in range(0, len(kernels), per_run)]
