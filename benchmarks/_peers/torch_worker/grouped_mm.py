"""The layer on PyTorch's `_grouped_mm`, with compiled glue."""

import functools
from collections.abc import Callable
from typing import Any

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


def build(settings: dict[str, Any], arrays: dict[str, Any]) -> Callable[..., Any]:
    activation = _ACTIVATIONS[settings["activation"]]
    return functools.partial(torch.compile(_layer, dynamic=False), activation)
