"""Records what goes into and comes out of each MoE block of a real Granite model, in float32.

Needs torch and transformers, but not JAX:

    python tests/checkpoints/record_granite.py REPO_ID OUTPUT.npz
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def record(repo_id: str) -> dict[str, np.ndarray]:
    """Returns the blocks' inputs `x` and outputs `y`, both [layers, T, H]."""
    text = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(repo_id)(text, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(repo_id, dtype=torch.float32).model
    inputs, outputs = [], []

    def keep(block: torch.nn.Module, arguments: tuple[torch.Tensor], y: torch.Tensor) -> None:
        inputs.append(arguments[0][0].numpy().copy())
        outputs.append(y[0].numpy().copy())

    for layer in model.layers:
        layer.block_sparse_moe.register_forward_hook(keep)
    with torch.no_grad():
        model(input_ids=tokens["input_ids"], use_cache=False)
    return {"x": np.stack(inputs), "y": np.stack(outputs)}


if __name__ == "__main__":
    repo_id, output = sys.argv[1:]
    recorded = record(repo_id)
    np.savez(output, x=recorded["x"], y=recorded["y"])
