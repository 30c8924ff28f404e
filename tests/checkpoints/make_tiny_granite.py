"""Writes tiny_granite/: a random GraniteMoE as transformers saves it, and its blocks' outputs.

Needs torch and transformers 5, but not JAX:

    python tests/checkpoints/make_tiny_granite.py
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

FOLDER = Path(__file__).with_name("tiny_granite")
ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh", "gelu_new")
# As in the real model, H = 2I: the gate-and-up matrix is square, so that no shape check can
# notice a missing transpose and only the outputs tell.
HIDDEN, INTERMEDIATE = 16, 8


def build(hidden_act: str) -> GraniteMoeForCausalLM:
    """The same weights on every call, and exact in bfloat16."""
    torch.manual_seed(0)
    config = GraniteMoeConfig(
        vocab_size=4,
        hidden_size=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_local_experts=5,
        num_experts_per_tok=3,
        hidden_act=hidden_act,
        initializer_range=0.4,  # Large enough to reach the curved part of the activation.
    )
    return GraniteMoeForCausalLM(config).to(torch.bfloat16).eval()


def write_whole_model() -> None:
    """For examples/granite, with the real model's kinds of attention and scaling."""
    torch.manual_seed(0)
    config = GraniteMoeConfig(
        vocab_size=32,
        hidden_size=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=5,
        num_experts_per_tok=3,
        initializer_range=0.4,
        tie_word_embeddings=True,
        attention_multiplier=0.3,
        embedding_multiplier=1.5,
        residual_multiplier=0.7,
        logits_scaling=3.0,
        rope_parameters={"rope_type": "default", "rope_theta": 50.0},
    )
    model = GraniteMoeForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.normal_()
    model.save_pretrained(FOLDER / "whole")
    prompt = torch.tensor([[5, 9, 20, 3, 17]])
    tokens = model.generate(prompt, max_new_tokens=12, do_sample=False)
    logits = model(tokens).logits
    np.savez(FOLDER / "whole/expected.npz", prompt=prompt[0], tokens=tokens[0], logits=logits[0])


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    write_whole_model()
    build("silu").save_pretrained(FOLDER / "original")
    build("silu").save_pretrained(FOLDER / "fused", save_original_format=False)
    build("silu").save_pretrained(FOLDER / "sharded", max_shard_size="4KB")
    build("silu").model.save_pretrained(FOLDER / "headless")
    for unused in FOLDER.glob("*/generation_config.json"):
        unused.unlink()

    x = torch.randn(2, 7, HIDDEN)
    expected = {"x": x.numpy()}
    with torch.no_grad():
        for hidden_act in ACTIVATIONS:
            layers = build(hidden_act).float().model.layers
            expected[hidden_act] = np.stack([layer.block_sparse_moe(x) for layer in layers])
    np.savez(FOLDER / "expected.npz", allow_pickle=False, **expected)


if __name__ == "__main__":
    main()
