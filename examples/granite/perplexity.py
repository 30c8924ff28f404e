"""Prints a table of Granite 3.1 1B-A400M's perplexity, with its experts in each weight format."""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from examples.granite.download import download
from examples.granite.formats import FORMATS
from examples.granite.model import Granite
from examples.granite.text import OPTICKS, read_text

WINDOW = 1024  # The text is cut into windows of this many predictions, each read afresh.


class Score(NamedTuple):
    losses: np.ndarray  # Each true token's negative log-likelihood.
    guesses: np.ndarray  # The likeliest token in its place.
    expert_bytes: int


def score(model: Granite, tokens: list[int]) -> Score:
    losses, guesses = [], []
    for start in range(0, len(tokens) - WINDOW, WINDOW):
        window = jnp.array(tokens[start : start + WINDOW + 1])
        logits, _ = model(window[:-1], model.empty_caches(WINDOW))
        losses.append(-np.asarray(jax.nn.log_softmax(logits)[jnp.arange(WINDOW), window[1:]]))
        guesses.append(logits.argmax(-1))
    arrays = jax.tree.leaves([block.moe.experts for block in model.blocks])
    return Score(np.concatenate(losses), np.concatenate(guesses), sum(a.nbytes for a in arrays))


def row(name: str, own: Score, baseline: Score) -> str:
    # Compared token by token, the text's own ups and downs cancel out of the standard error.
    extra_loss = own.losses - baseline.losses
    change = np.expm1(extra_loss.mean())
    standard_error = (1 + change) * extra_loss.std() / np.sqrt(len(extra_loss))
    return (
        f"| {name} | {own.expert_bytes / 1e6:.0f} | {np.exp(own.losses.mean()):.2f} "
        f"| {change:+.1%} ± {standard_error:.1%} | {np.mean(own.guesses == baseline.guesses):.1%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=OPTICKS)
    parser.add_argument("--weight_formats", nargs="*", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    text = read_text(parser, options.text)

    folder, tokenizer = download()
    tokens = tokenizer.encode(text).ids
    if len(tokens) <= WINDOW:
        parser.error(f"{options.text} has {len(tokens)} tokens, but needs more than {WINDOW}")
    baseline = score(Granite(folder), tokens)
    print(
        f"{len(baseline.losses)} tokens of {options.text.name}, on {jax.devices()[0].device_kind}"
    )
    print("\n| experts | MB | perplexity | change | same top token |\n|---|--:|--:|--:|--:|")
    print(row("bfloat16", baseline, baseline), flush=True)
    for name in options.weight_formats:
        own = score(Granite(folder, weight_format=FORMATS[name]), tokens)
        print(row(name, own, baseline), flush=True)


if __name__ == "__main__":
    main()
