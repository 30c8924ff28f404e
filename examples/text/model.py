"""A small MoE language model over bytes. It has float32 parameters and computes in bfloat16."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

import moe_jax

HEAD_WIDTH, BYTES, TAPS = 64, 256, 4
Norm = functools.partial(nnx.RMSNorm, dtype=jnp.bfloat16)
Linear = functools.partial(nnx.Linear, use_bias=False, dtype=jnp.bfloat16)


def rotated(x: jax.Array) -> jax.Array:
    """Rotary position embeddings, for [batch, positions, heads, HEAD_WIDTH]."""
    speeds = 1e-4 ** jnp.linspace(0, 1, HEAD_WIDTH // 2, endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * speeds
    (left, right), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concat([left * cos - right * sin, left * sin + right * cos], axis=-1).astype(x.dtype)


def smeared(x: jax.Array, taps: jax.Array) -> jax.Array:
    """Mixes each position of [batch, positions, width] with a few before it.

    One layer of attention can then learn to copy. Without this, rounding alone can shift the final
    loss by up to 2%.
    """
    padded = jnp.pad(x, ((0, 0), (len(taps) - 1, 0), (0, 0)))
    terms = (padded[:, i : i + x.shape[1]] * tap for i, tap in enumerate(taps))
    return functools.reduce(jnp.add, terms).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, width: int, compute_format: str | None, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.moe_norm = Norm(width, rngs=rngs), Norm(width, rngs=rngs)
        self.attention_in = Linear(width, 3 * width, rngs=rngs)
        self.taps = nnx.Param(rngs.normal((TAPS, 3 * width)) / TAPS**0.5)
        self.attention_out = Linear(width, width, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.moe = moe_jax.MoE(
            width, width, 16, 2, dtype=jnp.bfloat16, compute_format=compute_format, rngs=rngs
        )

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the new float32 `x`, and the router's losses."""
        heads = smeared(self.attention_in(self.attention_norm(x)), self.taps[...])
        query, key, value = jnp.unstack(heads.reshape(*x.shape[:2], 3, -1, HEAD_WIDTH), axis=2)
        mixed = jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
        x += self.attention_out(mixed.reshape(x.shape))
        y, aux = self.moe(self.moe_norm(x), return_aux=True)
        return x + y, 1e-2 * aux.load_balance_loss + 1e-3 * aux.z_loss


class LanguageModel(nnx.Module):
    def __init__(self, width: int, layers: int, compute_format: str | None, seed: int) -> None:
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(BYTES, width, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        stacked = nnx.vmap(lambda key: Block(width, compute_format, nnx.Rngs(key)))
        self.blocks = stacked(jax.random.split(rngs(), layers))
        self.norm = Norm(width, rngs=rngs)
        self.head = Linear(width, BYTES, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, text: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the logits of each next byte, and the sum of the routers' losses."""
        # Not a lookup, whose gradient a GPU adds up in no fixed order.
        x = jax.nn.one_hot(text, BYTES) @ self.embed.embedding[...]
        x, penalties = jax.lax.scan(jax.checkpoint(lambda x, block: block(x)), x, self.blocks)
        return self.head(self.norm(x)).astype(jnp.float32), penalties.sum()
