"""Runs a PyTorch baseline in a process of its own, whose CUDA libraries may differ from JAX's."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.baselines import Fused
from benchmarks.result import NotSupportedError
from benchmarks.workload import Route, Workload
from moe_jax._measure import timer

MODULES = {"pytorch": "grouped_mm", "humming": "humming_gemm"}  # In `torch_peers`.
# This package's folder goes last, or the other packages in it would hide PyTorch's own.
_START = (
    f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); "
    "from benchmarks.torch_peers.worker import main; main()"
)
_SECONDS = 900


def run(
    name: str,
    python: str | None,
    workload: Workload,
    x: jax.Array,
    routes: list[Route],
    matrices: Mapping[str, Any],
    cuda_graphs: bool,
) -> tuple[Any, timer.Timing]:
    """The last routing's result, shaped as for a JAX baseline, and the times of one call."""
    if x.dtype.name != "bfloat16":
        raise NotSupportedError("it takes only bfloat16")
    ids, weights = zip(*routes, strict=True)
    arrays = {"x": x, "ids": np.stack(ids), **matrices}
    arrays["weights"] = np.stack(weights) if workload.has_final_scale else None
    settings: dict[str, Any] = {
        "module": MODULES[name],
        "activation": workload.activation_name,
        "train": workload.is_training,
        "device": "cuda" if jax.default_backend() == "gpu" else "cpu",
        "cuda_graphs": cuda_graphs,
        "runs": timer.GPU_RUNS if jax.default_backend() == "gpu" else timer.HOST_RUNS,
    }
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        for part in "operands", "results":
            (folder / part).mkdir()
        for key, array in arrays.items():
            if array is not None:
                np.save(folder / "operands" / key, _bits(array))
        command = [python or sys.executable, "-P", "-c", _START, place, json.dumps(settings)]
        process = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
        if process.returncode:
            lines = process.stderr.strip().splitlines()
            raise RuntimeError(lines[-1] if lines else f"it ended with status {process.returncode}")
        files = (folder / "results").iterdir()
        results = {file.stem: _from_bits(np.load(file), x.dtype) for file in files}
        spans = json.loads((folder / "kernels.json").read_text())
    kernels = [timer.Kernel(*span) for span in spans]
    timing = timer.summarize(timer.split_runs(kernels, settings["runs"])).per_call(len(routes))
    if not workload.is_training:
        return results["y"], timing
    gradients = Fused(*map(results.get, Fused._fields))
    return (results["y"], results["x"], results.get("weights"), gradients), timing


def _bits(array: Any) -> np.ndarray:
    """NumPy's files have no bfloat16, so it travels as int16."""
    array = np.asarray(array)
    return array.view(np.int16) if array.dtype.itemsize == 2 else array


def _from_bits(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array.view(dtype) if array.dtype == np.int16 else array
