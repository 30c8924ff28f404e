"""Runs real PEFT on the tiny models of make_every_family.py. Needs torch, transformers and peft:

    python tests/checkpoints/record_peft.py FOLDER

For each model's folder in FOLDER, PEFT loads the adapters in "ours", and writes adapters of its own
to "theirs". The last MoE block's outputs with each go to outputs.npz.
"""

import re
import sys
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
from every_family import MODELS
from make_every_family import fill, output_of, parts_of


def last_output(wrapped: peft.PeftModel, path: str, inputs: dict) -> torch.Tensor:
    return output_of(parts_of(wrapped.get_base_model().get_submodule(path)), inputs)


def adapt_anew(model: torch.nn.Module, path: str) -> peft.PeftModel:
    """As a user of PEFT would: one A serves gate and up, and ranks and scales differ."""
    own = dict(model.get_submodule(path).named_parameters(prefix=path))
    experts = [name for name in own if re.search(r"experts?\.|shared_mlp\.|put_linear\.", name)]
    stacked = [name for name in experts if own[name].ndim == 3 and "attention" not in name]
    config = peft.LoraConfig(
        r=3,
        lora_alpha=2,
        use_rslora=True,
        rank_pattern={"down_proj": 2},
        alpha_pattern={r".*\.gate_up_proj": 1},
        target_parameters=stacked,
        target_modules=[name.removesuffix(".weight") for name in experts if "shared" in name],
        init_lora_weights=False,
    )
    return peft.get_peft_model(model, config)


def run(folder: Path) -> None:
    name = folder.name.replace("+", "/")
    model, inputs, layers = fill(name.partition("/")[0], MODELS[name])
    path = layers[max(layers)][0]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|no parameter was matched)")
        wrapped = peft.PeftModel.from_pretrained(model, folder / "ours")
    ours = last_output(wrapped, path, inputs)
    wrapped = adapt_anew(fill(name.partition("/")[0], MODELS[name])[0], path)
    wrapped.save_pretrained(folder / "theirs", save_embedding_layers=False)
    np.savez(folder / "outputs.npz", ours=ours, theirs=last_output(wrapped, path, inputs))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for each in sorted(Path(sys.argv[1]).iterdir()):
        run(each)
