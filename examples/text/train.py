"""Trains a small MoE language model on real text, and writes each step's loss to a CSV file.

  python -m examples.text.train --format=fp8_block --output=fp8_block.csv

The default text is the dictionary in Debian's package dict-gcide. It has 40 MB, and the default
run reads 33 MB of it, so every loss is on text that the model has not seen. The order of the text
is the same for every seed and format.
"""

import functools
import gzip
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags
from flax import nnx

from examples.text.model import LanguageModel

_TEXT = flags.DEFINE_string("text", "/usr/share/dictd/gcide.dict.dz", "A file, plain or gzipped.")
_FORMAT = flags.DEFINE_string("format", "bfloat16", "bfloat16, or the experts' compute_format.")
_SEED = flags.DEFINE_integer("seed", 0, "For the initial parameters.")
_STEPS = flags.DEFINE_integer("steps", 2000, "Training steps.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch", 64, "Passages in each step.", lower_bound=1)
_OUTPUT = flags.DEFINE_string("output", "losses.csv", "The file to write.")
WIDTH, LAYERS, LENGTH = 384, 4, 256


def read_batches(path: Path, steps: int, batch: int) -> np.ndarray:
    """Bytes [steps, batch, LENGTH + 1]: passages that do not overlap, in a fixed random order."""
    if not path.is_file():
        raise app.UsageError(f"There is no {path}. Install dict-gcide, or pass --text.")
    content = path.read_bytes()
    text = np.frombuffer(gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content, "u1")
    if len(text) < (needed := steps * batch * (LENGTH + 1)):
        raise app.UsageError(
            f"{path} has {len(text):,} bytes, but this run needs {needed:,}. "
            "Lower --steps or --batch."
        )
    passages = text[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    chosen = np.random.default_rng(0).permutation(len(passages))[: steps * batch]
    return passages[chosen].reshape(steps, batch, -1)


def objective(model: LanguageModel, text: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits, penalty = model(text[:, :-1])
    loss = optax.softmax_cross_entropy(logits, jax.nn.one_hot(text[:, 1:], logits.shape[-1])).mean()
    return loss + penalty, loss


def train(model: LanguageModel, batches: np.ndarray) -> Iterator[jax.Array]:
    """Yields each step's loss, in nats for each byte. It uses `model` up."""
    warmup = len(batches) // 20
    rate = optax.warmup_cosine_decay_schedule(0.0, 1.5e-3, warmup, len(batches))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, text: jax.Array) -> tuple[Any, Any, jax.Array]:
        gradient = jax.grad(lambda params: objective(nnx.merge(graph, params), text), has_aux=True)
        gradients, loss = gradient(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    graph, params = nnx.split(model)
    state = jax.jit(optimizer.init)(params)
    for text in batches:
        params, state, loss = step(params, state, text.astype(np.int32))
        yield loss


def main(_: list[str]) -> None:
    batches = read_batches(Path(_TEXT.value), _STEPS.value, _BATCH.value)
    compute_format = None if _FORMAT.value == "bfloat16" else _FORMAT.value
    model = nnx.jit(lambda: LanguageModel(WIDTH, LAYERS, compute_format, _SEED.value))()
    losses, start = enumerate(train(model, batches)), time.monotonic()
    with open(_OUTPUT.value, "w", buffering=1) as file:
        file.write("step,loss\n")
        # Reading a loss waits for its step, so the steps run ahead in blocks.
        for block in itertools.batched(losses, 200):
            file.writelines(f"{step},{loss:.5f}\n" for step, loss in block)
            step, loss = block[-1]
            print(f"step {step:5}  loss {loss:.4f}  {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    app.run(main)
