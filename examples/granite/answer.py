"""Answers a prompt with Granite 3.1 1B-A400M, choosing the likeliest token each time."""

import argparse

import jax

from examples.granite.download import download
from examples.granite.formats import FORMATS
from examples.granite.model import Granite

SYSTEM_PROMPT = "You are a helpful assistant."


def chat(prompt: str) -> str:
    """The conversation, marked up as the model saw conversations in training."""
    return (
        f"<|start_of_role|>system<|end_of_role|>{SYSTEM_PROMPT}<|end_of_text|>\n"
        f"<|start_of_role|>user<|end_of_role|>{prompt}<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--weight_format", choices=FORMATS, help="quantises the experts")
    parser.add_argument("--max_tokens", type=int, default=128, help="the longest answer")
    options = parser.parse_args()
    if options.max_tokens < 1:
        parser.error(f"--max_tokens must be at least 1, but got {options.max_tokens}")
    if options.dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")  # A GPU would use TF32.

    folder, tokenizer = download()
    model = Granite(folder, options.dtype, FORMATS.get(options.weight_format))
    pending = []
    for token in model.generate(tokenizer.encode(chat(options.prompt)).ids, options.max_tokens):
        pending.append(token)
        text = tokenizer.decode(pending)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # A token can end mid-character.
            print(text, end="", flush=True)
            pending.clear()
    print()


if __name__ == "__main__":
    main()
