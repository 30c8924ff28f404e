"""The layer on PyTorch's `_grouped_mm`, with compiled glue. `pytorch.py` runs this file.

It imports neither JAX nor moe-jax, so that any Python with PyTorch can run it.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional


def _gelu(x: Any) -> Any:
    return functional.gelu(x, approximate="tanh")


def _clamped_swiglu(gate: Any, up: Any) -> Any:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "geglu": lambda gate, up: _gelu(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
    "relu": functional.relu,
    "relu2": lambda up: functional.relu(up).square(),
    "gelu": _gelu,
    "silu": functional.silu,
    "identity": lambda up: up,
}


def _layer(activation: Callable[..., Any], ids: Any, arrays: dict[str, Any]) -> Any:
    x, w_down = arrays["x"], arrays["w_down"]
    experts, order = ids.flatten().sort(stable=True)
    every_expert = torch.arange(len(w_down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    # The gathers are in float32, so that their gradients are summed in it.
    rows = x.float()[order // ids.shape[1]].to(x.dtype)
    projected = torch._grouped_mm(rows, arrays["w_in"], offs=ends).float()
    if "b_in" in arrays:
        projected = projected + arrays["b_in"].float()[experts]
    hidden = activation(*projected.split(w_down.shape[1], dim=1)).to(x.dtype)
    rows = torch._grouped_mm(hidden, w_down, offs=ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=ids.device))
    picks = rows[places.view(ids.shape)].float()
    if "b_down" in arrays:
        picks = picks + arrays["b_down"].float()[ids]
    if "weights" in arrays:
        picks = picks * arrays["weights"][..., None]
    return picks.sum(1).to(x.dtype)


def _program(arrays: dict[str, Any], settings: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Runs every routing, and returns the last one's output and any gradients."""
    layer, activation = torch.compile(_layer, dynamic=False), _ACTIVATIONS[settings["activation"]]
    calls = []
    for index, ids in enumerate(arrays.pop("ids")):
        own = {name: a[index].clone() if name == "weights" else a for name, a in arrays.items()}
        calls.append(
            (ids.clone(), {n: a.requires_grad_(settings["train"]) for n, a in own.items()})
        )

    def step(ids: Any, own: dict[str, Any]) -> dict[str, Any]:
        y = layer(activation, ids, own)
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


def main(folder: Path, settings: dict[str, Any]) -> None:
    def load(array: np.ndarray) -> Any:
        tensor = torch.from_numpy(array).to(settings["device"])
        return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor

    def save(tensor: Any) -> np.ndarray:
        return (
            (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
        )

    with np.load(folder / "operands.npz") as file:
        program = _program({name: load(file[name]) for name in file}, settings)
    if settings["device"] == "cuda":
        results, spans = _on_gpu(program, settings["runs"], settings["cuda_graphs"])
    else:
        results, spans = _on_host(program, settings["runs"])
    arrays: Any = {name: save(tensor) for name, tensor in results.items()}
    np.savez(folder / "results.npz", **arrays)
    (folder / "kernels.json").write_text(json.dumps(spans))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
