"""Times one PyTorch baseline. `in_pytorch.py` runs this folder in a process of its own."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch


def _program(arrays: dict[str, Any], settings: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Runs every routing, and returns the last one's output and any gradients."""
    peer = importlib.import_module(settings["module"])
    layer, calls = peer.build(settings, arrays), []
    for index, ids in enumerate(arrays.pop("ids")):
        own = {name: a[index].clone() if name == "weights" else a for name, a in arrays.items()}
        calls.append(
            (ids.clone(), {n: a.requires_grad_(settings["train"]) for n, a in own.items()})
        )

    def step(ids: Any, own: dict[str, Any]) -> dict[str, Any]:
        y = layer(ids, own)
        if not settings["train"]:
            return {"y": y}
        gradients = torch.autograd.grad(y, list(own.values()), own["x"].detach())
        return {"y": y.detach(), **dict(zip(own, gradients, strict=True))}

    def program() -> dict[str, Any]:
        for call in calls[:-1]:
            step(*call)
        return step(*calls[-1])

    return program


def _on_gpu(program: Callable[[], Any], runs: int, cuda_graphs: bool) -> tuple[Any, list[Any]]:
    with torch.cuda.stream(torch.cuda.Stream()):  # A capture must be warmed up on a side stream.
        for _ in range(2):
            results = program()
    torch.cuda.synchronize()
    if cuda_graphs:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = program()
        program = graph.replay
        program()
        torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(runs):
            program()
            torch.cuda.synchronize()
    kernels = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    return results, [(e.time_range.start * 1e3, e.time_range.end * 1e3, e.name) for e in kernels]


def _on_host(program: Callable[[], Any], runs: int) -> tuple[Any, list[Any]]:
    results, spans = program(), []
    for _ in range(runs):
        start = time.perf_counter_ns()
        program()
        spans.append((start, time.perf_counter_ns(), "host"))
    return results, spans


def main() -> None:
    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    # Inductor's cache would reuse code for another CPU's vector width, which overruns its buffers.
    torch.compiler.config.cache_key_tag += torch.backends.cpu.get_cpu_capability()

    def load(array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array).to(settings["device"])
        return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor

    def save(tensor: Any) -> np.ndarray:
        return (
            (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
        )

    files = sorted((folder / "operands").iterdir())
    program = _program({file.stem: load(np.load(file, mmap_mode="c")) for file in files}, settings)
    if settings["device"] == "cuda":
        results, spans = _on_gpu(program, settings["runs"], settings["cuda_graphs"])
    else:
        results, spans = _on_host(program, settings["runs"])
    for name, tensor in results.items():
        np.save(folder / "results" / name, save(tensor))
    (folder / "kernels.json").write_text(json.dumps(spans))


if __name__ == "__main__":
    main()
