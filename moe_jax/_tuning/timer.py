"""Times compiled programs: on the GPU's own clock, or on the host's where there is no GPU."""

import collections
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

GPU_RUNS = 10
HOST_RUNS = 3


class ProfilerError(RuntimeError):
    """The GPU's clock cannot be read."""


class Kernel(NamedTuple):
    start_ns: float
    end_ns: float
    name: str


class Timing(NamedTuple):
    """Medians over several runs of a program."""

    microseconds: float
    by_kernel: dict[str, float]  # In the order of their first launch. Empty with no GPU.

    def per_call(self, calls: int) -> "Timing":
        by_kernel = {name: time / calls for name, time in self.by_kernel.items()}
        return Timing(self.microseconds / calls, by_kernel)


def measure(program: Callable[[], Any], gpu_runs: int = GPU_RUNS) -> Timing:
    if jax.default_backend() == "gpu":
        return summarize(trace(program, gpu_runs))
    jax.block_until_ready(program())
    return Timing(statistics.median(_host_microseconds(program) for _ in range(HOST_RUNS)), {})


def summarize(runs: Sequence[Sequence[Kernel]]) -> Timing:
    """A kernel is charged from the end of those before it.

    A dependent launch starts early and waits, so the kernels' own spans overlap.
    """
    shares = []
    for run in runs:
        share: dict[str, float] = collections.defaultdict(float)
        now = run[0].start_ns
        for kernel in run:
            share[kernel.name.partition("_mosaic_gpu")[0]] += max(kernel.end_ns - now, 0) / 1e3
            now = max(now, kernel.end_ns)
        shares.append(share)
    by_kernel = {name: statistics.median(share[name] for share in shares) for name in shares[0]}
    return Timing(statistics.median(sum(share.values()) for share in shares), by_kernel)


def _host_microseconds(program: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(program())
    return (time.perf_counter() - start) * 1e6


def trace(program: Callable[[], Any], runs: int) -> list[list[Kernel]]:
    """The kernels of each run, in order of their start.

    The host's clock would add the launch, which is as long as a whole layer at a few tokens.
    """
    for _ in range(2):
        jax.block_until_ready(program())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(runs):
                jax.block_until_ready(program())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    kernels = (
        Kernel(event.start_ns, event.start_ns + event.duration_ns, event.name)
        for plane in profile.planes
        if "GPU" in plane.name
        for line in plane.lines
        if "Stream" in line.name
        for event in line.events
    )
    return split_runs(kernels, runs)


def split_runs(unsorted: Iterable[Kernel], runs: int) -> list[list[Kernel]]:
    kernels = sorted(unsorted)
    per_run, left_over = divmod(len(kernels), runs)
    if left_over or not per_run:
        raise ProfilerError(
            f"The profiler saw {len(kernels)} GPU kernels in {runs} equal runs. "
            "It needs CUPTI to itself, in a version that this JAX takes: JAX 0.12 fails with 13.0. "
            "Detach other profilers, and run `pip install --upgrade nvidia-cuda-cupti`."
        )
    return [kernels[i : i + per_run] for i in range(0, len(kernels), per_run)]
