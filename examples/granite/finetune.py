"""Fine-tunes the experts of Granite 3.1 1B-A400M on a text with LoRA, and exports the result."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import moe_jax
from examples.granite.download import REPO_ID, download
from examples.granite.formats import FORMATS
from examples.granite.model import Granite
from examples.granite.text import OPTICKS, read_text


def loss_on(model: Granite, window: jax.Array) -> jax.Array:
    logits, _ = model(window[:-1], model.empty_caches(len(window) - 1))
    return optax.softmax_cross_entropy_with_integer_labels(logits, window[1:]).mean()


def mean_loss(model: Granite, windows: jax.Array) -> float:
    return float(np.mean([loss_on(model, window) for window in windows]))


def train(model: Granite, windows: jax.Array, steps: int, learning_rate: float) -> None:
    """One window a step. The blocks are compiled singly, so that all share one compilation."""
    graph, adapters, *frozen = nnx.split(model, nnx.LoRAParam, ...)
    optimizer = optax.adam(optax.linear_schedule(learning_rate, 0, steps))
    moments = optimizer.init(adapters)

    @jax.value_and_grad
    def loss_and_gradients(adapters: nnx.State, window: jax.Array) -> jax.Array:
        return loss_on(nnx.merge(graph, adapters, *frozen), window)

    @jax.jit
    def update(adapters: nnx.State, moments: optax.OptState, gradients: nnx.State) -> tuple:
        changes, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(adapters, changes), moments

    order = np.resize(np.random.default_rng(0).permutation(len(windows)), steps)
    for step, index in enumerate(order, 1):
        loss, gradients = loss_and_gradients(adapters, windows[index])
        adapters, moments = update(adapters, moments, gradients)
        print(f"Step {step}: loss {loss:.3f}", flush=True)
    nnx.update(model, adapters)


def export(model: Granite, base: Path, output: Path) -> None:
    """Writes the adapters, then merges them into the model and writes that."""
    layers = {number: block.moe for number, block in enumerate(model.blocks)}
    moe_jax.save_adapters(output / "adapters", layers, like=REPO_ID)
    for number, block in enumerate(model.blocks):
        # The checkpoint holds bfloat16. The held-out loss will show what that rounding costs.
        layers[number] = block.moe = moe_jax.merge_lora(block.moe, dtype=jnp.bfloat16)
    moe_jax.save_layers(output / "merged", layers, like=base)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder, for merged/ and adapters/")
    parser.add_argument("--text", type=Path, default=OPTICKS)
    parser.add_argument("--weight_format", choices=FORMATS, help="quantises the frozen experts")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--window", type=int, default=128, help="the tokens of one step")
    parser.add_argument("--held_out", type=int, default=4, help="windows at the end of the text")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    options = parser.parse_args()
    for name in "steps", "window", "held_out", "rank", "learning_rate":
        if not getattr(options, name) > 0:
            parser.error(f"--{name} must be positive, but got {getattr(options, name)}")
    if options.output.exists():
        parser.error(f"{options.output} exists already")
    text = read_text(parser, options.text)

    base, tokenizer = download()
    tokens, length = tokenizer.encode(text).ids, options.window + 1
    if len(tokens) < (least := (options.held_out + 1) * length):
        parser.error(f"{options.text} has {len(tokens)} tokens, but needs at least {least}")
    windows = jnp.array(tokens[len(tokens) % length :]).reshape(-1, length)
    training, held_out = jnp.split(windows, [len(windows) - options.held_out])

    model, rngs = Granite(base, weight_format=FORMATS.get(options.weight_format)), nnx.Rngs(0)
    for block in model.blocks:
        block.moe = moe_jax.add_lora(block.moe, options.rank, 2 * options.rank, rngs=rngs)
    print(f"Held-out loss before: {mean_loss(model, held_out):.3f}", flush=True)
    train(model, training, options.steps, options.learning_rate)
    print(f"Held-out loss after: {mean_loss(model, held_out):.3f}", flush=True)
    export(model, base, options.output)
    print(f"Held-out loss of the export: {mean_loss(model, held_out):.3f}")


if __name__ == "__main__":
    main()
