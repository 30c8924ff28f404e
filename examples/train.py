"""Trains a small MoE transformer to continue repeating sequences, in about a minute on a CPU.

  python -m examples.train

The loss falls, and the busiest expert's load comes down towards the mean.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from absl import app, flags
from flax import nnx

import moe_jax

_STEPS = flags.DEFINE_integer("steps", 600, "Training steps.", lower_bound=1)
SYMBOLS, LENGTH, PERIOD, BATCH, WIDTH = 32, 24, 4, 32, 64


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, parallel: moe_jax.Parallel | None = None) -> None:
        self.attention_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.moe_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.moe = moe_jax.MoE(
            WIDTH, 64, num_experts=8, top_k=2, use_selection_bias=True, parallel=parallel, rngs=rngs
        )

    def __call__(self, x: jax.Array) -> tuple[jax.Array, moe_jax.Aux]:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        y, aux = self.moe(self.moe_norm(x), return_aux=True)
        return x + y, aux


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, parallel: moe_jax.Parallel | None = None) -> None:
        self.symbols = nnx.Embed(SYMBOLS, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs, parallel) for _ in range(2)])
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)

    def __call__(self, symbols: jax.Array) -> tuple[jax.Array, list[moe_jax.Aux]]:
        x, auxes = self.symbols(symbols) + self.positions(jnp.arange(LENGTH)), []
        for block in self.blocks:
            x, aux = block(x)
            auxes.append(aux)
        return self.symbols.attend(self.norm(x)), auxes


@nnx.jit
def train_step(
    model: Transformer, optimizer: nnx.Optimizer, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss, and the busiest expert's load as a multiple of the mean."""
    pattern = jax.random.randint(key, (BATCH, PERIOD), 0, SYMBOLS)
    text = pattern[:, jnp.arange(LENGTH + 1) % PERIOD]

    def objective(model: Transformer) -> tuple[jax.Array, tuple[jax.Array, list[moe_jax.Aux]]]:
        logits, auxes = model(text[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:])
        loss = losses[:, PERIOD - 1 :].mean()  # Nothing can predict the first period.
        penalty = sum(1e-2 * aux.load_balance_loss + 1e-3 * aux.z_loss for aux in auxes)
        return loss + penalty, (loss, auxes)

    gradients, (loss, auxes) = nnx.grad(objective, has_aux=True)(model)
    optimizer.update(model, gradients)
    for block, aux in zip(model.blocks, auxes, strict=True):
        bias = block.moe.selection_bias
        assert bias is not None
        bias[...] = moe_jax.update_selection_bias(bias[...], aux.tokens_per_expert)
    loads = jnp.stack([aux.tokens_per_expert for aux in auxes])
    return loss, loads.max() / loads.mean()


def train(steps: int) -> Iterator[tuple[jax.Array, jax.Array]]:
    model = Transformer(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
    for key in jax.random.split(jax.random.key(1), steps):
        yield train_step(model, optimizer, key)


def main(_: list[str]) -> None:
    print("step    loss  busiest expert")
    for step, (loss, load) in enumerate(train(_STEPS.value)):
        if step % 50 == 0 or step == _STEPS.value - 1:
            print(f"{step:4}  {loss:6.3f}  {load:.2f} × the mean", flush=True)


if __name__ == "__main__":
    app.run(main)
