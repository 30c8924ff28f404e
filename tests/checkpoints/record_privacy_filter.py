"""Records each MoE block's inputs and outputs in OpenAI's real privacy filter, in float32.

Needs torch and transformers, but not JAX:

    python tests/checkpoints/record_privacy_filter.py REPO_ID OUTPUT.npz
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

if __name__ == "__main__":
    repo_id, output = sys.argv[1:]
    model = AutoModel.from_pretrained(repo_id, dtype=torch.float32)
    text = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
    inputs, outputs = [], []

    def keep(block: torch.nn.Module, arguments: tuple, results: tuple) -> None:
        inputs.append(arguments[0][0].numpy().copy())
        outputs.append(results[0][0].numpy().copy())

    for layer in model.layers:
        layer.mlp.register_forward_hook(keep)
    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(repo_id)(text, return_tensors="pt")["input_ids"])
    np.savez(output, x=np.stack(inputs), y=np.stack(outputs))
