"""PyTorch's side of `compare`: the logits of the base model, the export and the adapted model."""

import sys
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


def load(folder: Path) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def main(base: Path, output: Path, result: Path, tokens: list[int]) -> None:
    def logits_of(model: torch.nn.Module) -> np.ndarray:
        with torch.no_grad():
            return model(input_ids=torch.tensor([tokens])).logits[0].numpy()

    merged = logits_of(load(output / "merged"))
    untuned = logits_of(model := load(base))
    adapted = logits_of(PeftModel.from_pretrained(model, output / "adapters"))
    np.save(result, [untuned, merged, adapted])


if __name__ == "__main__":
    base, output, result = map(Path, sys.argv[1:4])
    main(base, output, result, [int(token) for token in sys.argv[4:]])
