"""Writes a tiny checkpoint of every family that transformers has, and its blocks' outputs.

transformers builds each whole model without memory, and saves the MoE blocks' tensors. Every
setting that bears on the block differs from its default. Needs torch and transformers, but not JAX:

    python tests/checkpoints/make_every_family.py FOLDER [MODEL_TYPE ...]
"""

import dataclasses
import json
import re
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from every_family import (
    AROUND,
    EXPERTS,
    HIDDEN,
    MODELS,
    OTHER_PARTS,
    SETTINGS,
    TOP_K,
    VOCABULARY,
    WIDTH,
)

BESIDE = "router", "experts", "shared_mlp"  # Parts of a block that some layers hold themselves.


def settings_for(kind: type, own: dict) -> dict:
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    settings = {key: value for key, value in SETTINGS.items() if key in defaults}
    if "intermediate_size" in defaults:
        is_for_dense_layers = settings.keys() & {"moe_intermediate_size", "expert_ffn_hidden_size"}
        settings["intermediate_size"] = 12 if is_for_dense_layers else WIDTH
    if "norm_topk_prob" in defaults:
        settings["norm_topk_prob"] = not defaults["norm_topk_prob"]
    if "ffn_config" in own:
        sizes = {"ffn_hidden_size": WIDTH, "moe_num_experts": EXPERTS, "moe_top_k": TOP_K}
        own = own | {"ffn_config": sizes | own["ffn_config"]}
    return settings | own


def configure(kind: type, own: dict) -> transformers.PreTrainedConfig:
    for nest in "thinker_config", "text_config":
        if nest in kind.sub_configs:
            inner = configure(type(getattr(kind(), nest)), own)
            return kind(**{nest: inner}, **AROUND.get(kind.model_type, {}))
    return kind(**settings_for(kind, own))


def build(model_type: str, own: dict) -> transformers.PreTrainedModel:
    config = configure(
        transformers.CONFIG_MAPPING[model_type], OTHER_PARTS.get(model_type, {}) | own
    )
    heads = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
        transformers.MODEL_MAPPING,
    )
    kind = next(head[type(config)] for head in heads if type(config) in head)
    with torch.device("meta"):
        return kind._from_config(config, experts_implementation="eager").eval()


def parts_of(layer: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The modules of a decoder layer that make up its MoE block, if it has one."""
    parts = {
        name: module
        for name, module in layer.named_children()
        if name in BESIDE or hasattr(module, "experts") or type(module).__name__ == "JetMoeMoE"
    }
    return {name: module for name, module in parts.items() if "attention" not in name}


def randomize(module: torch.nn.Module) -> None:
    """With values that bfloat16 holds, large enough to reach the clamps."""
    module.to_empty(device="cpu").float()
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort()[:, :TOP_K])
        elif re.search("correction_bias|expert_bias", name):
            tensor.copy_(torch.rand(tensor.shape).bfloat16() / 4)
        else:
            tensor.copy_((0.4 * torch.randn(tensor.shape)).bfloat16())


def output_of(parts: dict[str, torch.nn.Module], inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    x = inputs["x"]
    if "router" in parts:
        _, weights, ids = parts["router"](inputs["router_input"].flatten(0, 1))
        return parts["experts"](x.flatten(0, 1), ids, weights).reshape(x.shape)

    def call(module: torch.nn.Module) -> torch.Tensor:
        y = module(x, inputs["token_ids"]) if getattr(module, "is_hash", False) else module(x)
        return (y[0] if isinstance(y, tuple) else y).reshape(x.shape)

    return sum(map(call, parts.values()))


def fill(model_type: str, own: dict) -> tuple[transformers.PreTrainedModel, dict, dict]:
    """The model with weights in its MoE blocks, their inputs, and each layer's path and parts."""
    torch.manual_seed(0)
    model = build(model_type, own)
    inputs = {name: torch.randn(2, 16, HIDDEN) for name in ("x", "router_input")}
    inputs["token_ids"] = torch.randint(VOCABULARY, (2, 16))
    layers = {}
    for path, layer in model.named_modules():
        number = re.search(r"\b(?:layers|blocks)\.(\d+)$", path)
        if number and not re.search("visi|visu|encoder", path) and (parts := parts_of(layer)):
            for module in parts.values():
                randomize(module)
            layers[int(number[1])] = path, parts
    return model, inputs, layers


def write(folder: Path, model_type: str, own: dict) -> None:
    model, inputs, layers = fill(model_type, own)
    tensors, outputs = {}, {}
    for number, (path, parts) in layers.items():
        for name, module in parts.items():
            tensors |= module.state_dict(prefix=f"{path}.{name}.")
        outputs[number] = output_of(parts, inputs)
    for layout in "original", "fused":
        narrow = {name: t.bfloat16() if t.is_floating_point() else t for name, t in tensors.items()}
        model.save_pretrained(
            folder / layout, state_dict=narrow, save_original_format=layout == "original"
        )
    y = torch.stack(list(outputs.values()))
    np.savez(folder / "expected.npz", layers=list(outputs), y=y, **inputs)


def types_with_experts() -> list[str]:
    """The model types whose own settings count experts."""
    root = Path(transformers.__file__).parent / "models"
    counts_experts = re.compile(r"^    (\w+_)?(num|n)_(\w+_)?experts:", re.MULTILINE)
    return sorted(
        found[1]
        for path in root.glob("*/configuration_*.py")
        for text in re.split(r"^class ", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
        if counts_experts.search(text) and (found := re.search(r'model_type = "(.+)"', text))
    )


def main(folder: Path, names: list[str]) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in names or MODELS:
        write(folder / name.replace("/", "+"), name.partition("/")[0], MODELS[name])
    (folder / "types.json").write_text(json.dumps(types_with_experts()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
