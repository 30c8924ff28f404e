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

from benchmarks._flags import Options
from benchmarks._peers.in_jax import Fused
from benchmarks._problems import devices
from benchmarks._problems.layer import Route, Workload
from benchmarks._results.result import NotSupportedError
from moe_jax._benchmarking import instruments

MODULES = {"pytorch": "grouped_mm", "humming": "humming_gemm"}
# Run as a folder, it imports nothing called `benchmarks`, and hides none of PyTorch's packages.
_WORKER = Path(__file__).with_name("torch_worker")
_SECONDS = 900


def run(
    name: str,
    options: Options,
    workload: Workload,
    x: jax.Array,
    routes: list[Route],
    matrices: Mapping[str, Any],
) -> tuple[Any, instruments.Timing]:
    """The last routing's result, shaped as for a JAX baseline, and the times of one call."""
    if x.dtype.name != "bfloat16":
        raise NotSupportedError("it takes only bfloat16")
    ids, weights = zip(*routes, strict=True)
    arrays = {"x": x, "ids": np.stack(ids), **matrices}
    arrays["weights"] = np.stack(weights) if workload.has_final_scale else None
    settings = {
        "module": MODULES[name],
        "activation": workload.activation_name,
        "format": workload.dtype_name,
        "train": workload.is_training,
        "device": "cuda" if devices.has_gpu() else "cpu",
        "cuda_graphs": options.cuda_graphs,
    }
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        for part in "operands", "results":
            (folder / part).mkdir()
        for key, array in arrays.items():
            if array is not None:
                np.save(folder / "operands" / key, _bits(array))

        def kernels_of(runs: int) -> Any:
            arguments = str(_WORKER), place, json.dumps(settings | {"runs": runs})
            command = [options.torch_python or sys.executable, *arguments]
            process = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
            if status := process.returncode:
                lines = process.stderr.strip().splitlines()
                raise RuntimeError(lines[-1] if lines else f"it ended with status {status}")
            return json.loads((folder / "kernels.json").read_text())

        timing = instruments.time_elsewhere(kernels_of, len(routes))
        files = (folder / "results").iterdir()
        results = {file.stem: _from_bits(np.load(file), x.dtype) for file in files}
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
