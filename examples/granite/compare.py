"""Checks in float32 that transformers and PEFT get our logits from what `finetune` wrote."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from examples.granite.download import download
from examples.granite.model import Granite
from examples.granite.text import OPTICKS

TOKENS, TOLERANCE = 64, 1e-4


def our_logits(tokens: list[int], folder: Path, adapters: Path | None = None) -> np.ndarray:
    model = Granite(folder, jnp.float32)
    if adapters is not None:
        for number, block in enumerate(model.blocks):  # In turn, or the model would be held twice.
            layers = {number: block.moe}
            layers = moe_jax.load_adapters(adapters, layers, like=folder, ignore_others=True)
            block.moe = layers[number]
    return np.asarray(model(jnp.array(tokens), model.empty_caches(len(tokens)))[0])


def their_logits(python: str, tokens: list[int], base: Path, output: Path) -> np.ndarray:
    with tempfile.TemporaryDirectory() as scratch:
        script, path = Path(__file__).with_name("in_pytorch.py"), Path(scratch, "logits.npy")
        subprocess.run([python, script, base, output, path, *map(str, tokens)], check=True)
        return np.load(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the folder that finetune wrote")
    parser.add_argument(
        "--python",
        default=os.environ.get("MOE_JAX_TORCH_PYTHON", sys.executable),
        help="an interpreter that has torch, transformers and peft",
    )
    options = parser.parse_args()
    merged, adapters = options.output / "merged", options.output / "adapters"
    if not (merged.is_dir() and adapters.is_dir()):
        parser.error(f"{options.output} must hold the folders merged and adapters")
    jax.config.update("jax_default_matmul_precision", "highest")  # A GPU would use TF32.

    base, tokenizer = download()
    tokens = tokenizer.encode(OPTICKS.read_text(encoding="utf-8")).ids[-TOKENS:]
    untuned, of_merged, of_adapters = their_logits(options.python, tokens, base, options.output)
    agree = True
    for name, theirs, folders in [
        ("transformers on the export", of_merged, [merged]),
        ("PEFT on the adapters", of_adapters, [base, adapters]),
    ]:
        error, change = (
            np.linalg.norm(other - theirs) / np.linalg.norm(theirs)
            for other in (our_logits(tokens, *folders), untuned)
        )
        print(f"{name}: its logits are {error:.1e} from ours, and {change:.1e} from the base's")
        agree &= error < TOLERANCE
    if not agree:
        sys.exit(f"The logits differ by more than {TOLERANCE:.0e}.")


if __name__ == "__main__":
    main()
