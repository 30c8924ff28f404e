"""Records a real Granite model in float32: each MoE block's inputs and outputs, and an answer.

Needs torch and transformers, but not JAX:

    python tests/checkpoints/record_granite.py REPO_ID SYSTEM_PROMPT PROMPT OUTPUT.npz
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def record_answer(model, tokenizer, system_prompt: str, prompt: str) -> dict[str, np.ndarray]:
    """Returns the tokens of the `conversation`, and those of the greedy `answer`."""
    turns = [{"role": "system", "content": system_prompt}, {"role": "user", "content": prompt}]
    tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    conversation = tokens["input_ids"][0].numpy()
    everything = model.generate(**tokens, max_new_tokens=64, do_sample=False)[0].numpy()
    return {"conversation": conversation, "answer": everything[len(conversation) :]}


def record_blocks(model, tokenizer) -> dict[str, np.ndarray]:
    """Returns the blocks' inputs `x` and outputs `y`, both [layers, T, H]."""
    text = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
    tokens = tokenizer(text, return_tensors="pt")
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
    repo_id, system_prompt, prompt, output = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(repo_id)
    model = AutoModelForCausalLM.from_pretrained(repo_id, dtype=torch.float32)
    answer = record_answer(model, tokenizer, system_prompt, prompt)
    np.savez(output, **answer, **record_blocks(model.model, tokenizer))
