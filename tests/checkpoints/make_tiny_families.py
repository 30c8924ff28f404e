"""Writes tiny_families/: a random model of each family as transformers saves it, with outputs.

Needs torch and transformers 5, but not JAX:

    python tests/checkpoints/make_tiny_families.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path(__file__).with_name("tiny_families")
# H = 2I makes the fused gate-and-up matrix square, and H = I the down matrix, so that no shape
# check can notice a missing transpose and only the outputs tell.
COMMON = {
    "vocab_size": 4,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
NARROW_EXPERTS = {"intermediate_size": 12, "moe_intermediate_size": 8}
QWEN = NARROW_EXPERTS | {"num_experts": 4}
GLM = NARROW_EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1}
DEEPSEEK = GLM | {
    "kv_lora_rank": 4,
    "q_lora_rank": 4,
    "qk_rope_head_dim": 2,
    "qk_nope_head_dim": 2,
    "v_head_dim": 2,
}
LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 12, "head_dim": 8}
VISION = {
    "hidden_size": 4,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
    "vision_output_dim": 4,
    "projector_input_dim": 4,
    "projector_output_dim": 4,
}
# By folder: the model type and its settings.
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2_moe": (
        "qwen2_moe",
        QWEN | {"shared_expert_intermediate_size": 20, "mlp_only_layers": [0]},
    ),
    "qwen3_moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True, "decoder_sparse_step": 2}),
    "olmoe": ("olmoe", {"num_experts": 4}),
    "deepseek_v3": (
        "deepseek_v3",
        DEEPSEEK | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "n_shared_experts": 2},
    ),
    "kimi_k2": ("deepseek_v3", DEEPSEEK | {"n_group": 1, "topk_group": 1}),
    "glm4_moe": ("glm4_moe", GLM | {"norm_topk_prob": False, "routed_scaling_factor": 1.5}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 4, "intermediate_size": 16, "head_dim": 8, "swiglu_limit": 2.0},
    ),
    "llama4_text": ("llama4_text", LLAMA4),
    "llama4": ("llama4", LLAMA4 | {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1}),
}


def build(model_type: str, settings: dict) -> transformers.PreTrainedModel:
    """A bfloat16 model in which every weight is random, biases too."""
    torch.manual_seed(0)
    if model_type == "llama4":
        config = transformers.Llama4Config(text_config=COMMON | settings, vision_config=VISION)
        model = transformers.Llama4ForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model = model.to(torch.bfloat16).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(std=1.6 / weight.shape[-1] ** 0.5)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias = 0.3 * torch.randn(module.num_experts)
    return model


def moe_blocks(model: torch.nn.Module) -> dict[int, torch.nn.Module]:
    return {
        int(name.split(".")[-2]): module
        for name, module in model.named_modules()
        if hasattr(module, "experts")
    }


def output_of(block: torch.nn.Module, x: torch.Tensor) -> np.ndarray:
    y = block.float()(x)
    return (y[0] if isinstance(y, tuple) else y).reshape(x.shape).numpy()


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, (model_type, settings) in MODELS.items():
        for layout in ("original", "fused"):
            folder = FOLDER / name / layout
            model = build(model_type, settings)
            model.save_pretrained(folder, save_original_format=layout == "original")
            (folder / "generation_config.json").unlink(missing_ok=True)
            if name == "kimi_k2":  # DeepSeek-V3's classes, under a name of its own.
                config = json.loads((folder / "config.json").read_bytes()) | {"model_type": name}
                (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        x = torch.randn(2, 16, COMMON["hidden_size"])
        blocks = moe_blocks(model)
        y = np.stack([output_of(block, x) for block in blocks.values()])
        np.savez(FOLDER / name / "expected.npz", x=x.numpy(), layers=list(blocks), y=y)


if __name__ == "__main__":
    main()
