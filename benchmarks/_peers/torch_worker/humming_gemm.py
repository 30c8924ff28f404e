"""The layer on Humming's indexed matmuls and its activation kernel, with compiled glue."""

from collections.abc import Callable
from typing import Any

import torch
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

_GELU = "0.5f * a * (1.0f + tanhf(0.7978845608f * (a + 0.044715f * a * a * a)))"
_SILU = "__fdividef(a, 1.0f + __expf(-a))"
_CLAMPED_GATE = "__fdividef(fminf(a, 7.0f), 1.0f + __expf(-1.702f * fminf(a, 7.0f)))"
# Humming compiles these CUDA expressions. With two arguments, a is the gate.
_ACTIVATIONS = {
    "swiglu": ("binary_split", f"{_SILU} * b"),
    "geglu": ("binary_split", f"{_GELU} * b"),
    "clamped_swiglu": ("binary_split", f"{_CLAMPED_GATE} * (fminf(fmaxf(b, -7.0f), 7.0f) + 1.0f)"),
    "relu": ("unary", "fmaxf(a, 0.0f)"),
    "relu2": ("unary", "fmaxf(a, 0.0f) * a"),
    "gelu": ("unary", _GELU),
    "silu": ("unary", _SILU),
    "identity": ("unary", "a"),
}
_E4M3 = {"dtype": "float8e4m3"}  # With no groups: a scale for each row, or for each output.
_INT4 = {"weight_config": {"dtype": "uint4", "group_size": 128}}
_MXFP4 = {
    "weight_config": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "pad_n_to_multiple": 256,
    "pad_k_to_multiple": 128,
}
_FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {"weight_config": _E4M3, "input_config": _E4M3},
    "fp8_block": {
        "weight_config": _E4M3 | {"group_size": 128, "group_size_n": 128},
        "input_config": _E4M3 | {"group_size": 128},
    },
    "int4": _INT4,
    "int4+fp8": _INT4 | {"input_config": _E4M3},
    "mxfp4": _MXFP4,
    "mxfp4+fp8": _MXFP4 | {"input_config": _E4M3},
}


def _projection(arrays: dict[str, Any], name: str, format_name: str) -> Any:
    codes, scales, bias = (arrays.pop(f"{part}_{name}", None) for part in ("codes", "scales", "b"))
    experts, outputs, row_bytes = codes.shape
    with torch.device(codes.device):
        layer = HummingLayer(
            shape_n=outputs,
            shape_k=row_bytes if format_name.startswith("fp8") else 2 * row_bytes,
            num_experts=experts,
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
            **_FORMATS[format_name],
        )
    is_e8m0 = scales.dtype == torch.uint8
    tensors = {
        "weight": codes.contiguous().view(torch.int32),
        "weight_scale": scales.view(torch.float8_e8m0fnu) if is_e8m0 else scales,
    }
    layer.load_from_tensors(tensors if bias is None else tensors | {"bias": bias})
    layer.transform()
    return layer


@torch.compile(dynamic=False)
def _tile_tables(ids: Any, experts: int, heights: list[int]) -> dict[int, dict[str, Any]]:
    """For each tile height: the pairs sorted by expert and padded, and each tile's expert."""
    pairs, tables = ids.numel(), {}
    chosen, order = ids.flatten().sort(stable=True)
    edges = torch.searchsorted(
        chosen, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)
    )
    starts, sizes = edges[:-1], edges[1:] - edges[:-1]
    for height in heights:
        tile_counts = (sizes + height - 1) // height
        tile_ends = tile_counts.cumsum(0)
        tile = torch.arange(min(pairs, pairs // height + experts), device=ids.device)
        expert = torch.searchsorted(tile_ends, tile, right=True).clamp(max=experts - 1)
        first = (tile - (tile_ends - tile_counts)[expert]) * height
        offsets = first[:, None] + torch.arange(height, device=ids.device)
        members = order[(starts[expert, None] + offsets).clamp(max=pairs - 1)]
        tables[height] = {
            "sorted_ids": torch.where(offsets < sizes[expert, None], members, pairs)
            .int()
            .flatten(),
            "expert_ids": expert.int(),
            "num_tokens_padded": (tile_ends[-1] * height).int(),
        }
    return tables


@torch.compile(dynamic=False)
def _combine(picks: Any, weights: Any) -> Any:
    terms = picks.float() if weights is None else picks.float() * weights[..., None]
    return terms.sum(1).to(picks.dtype)


def build(settings: dict[str, Any], arrays: dict[str, Any]) -> Callable[..., Any]:
    """Takes the matrices out of `arrays`."""
    up, down = (_projection(arrays, name, settings["format"]) for name in ("in", "down"))
    (kind, expression), pairs = _ACTIVATIONS[settings["activation"]], arrays["ids"][0].numel()
    tactics = [
        get_heuristics_config(each.humming_config, pairs, gemm_type="indexed")
        for each in (up, down)
    ]
    heights = [tactic["block_shape"][0] for tactic in tactics]

    def layer(ids: Any, own: dict[str, Any]) -> Any:
        tables = _tile_tables(ids, up.num_experts, sorted(set(heights)))
        up_options, down_options = (
            tables[height] | {"compute_config": {"gemm_type": "indexed"}, "tuning_config": tactic}
            for height, tactic in zip(heights, tactics, strict=True)
        )
        projected = up(own["x"], top_k=ids.shape[1], **up_options)
        hidden, group_scales, row_scales = may_process_input(
            down.humming_config, projected, activation_type=kind, activation_impl=expression
        )
        scales = row_scales if group_scales is None else group_scales
        picks = down(hidden, input_scale=scales, **down_options)
        return _combine(picks.view(*ids.shape, -1), own.get("weights"))

    return layer
