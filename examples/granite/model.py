"""The Granite MoE language model in Flax NNX. It works on one sequence at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from safetensors import safe_open

import moe_jax

type Config = dict[str, Any]
type Reader = Callable[[str], jax.Array]  # From a module's name to its weight.
type Cache = jax.Array  # One layer's keys and values: [2, positions, heads, head size].


class RMSNorm(nnx.Module):
    def __init__(self, config: Config, scale: jax.Array) -> None:
        self.epsilon = config["rms_norm_eps"]
        self.scale = nnx.Param(scale)

    def __call__(self, x: jax.Array) -> jax.Array:
        mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
        return (x * lax.rsqrt(mean_square + self.epsilon)).astype(x.dtype) * self.scale[...]


class Attention(nnx.Module):
    def __init__(self, config: Config, read: Reader) -> None:
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        self.scale = config["attention_multiplier"]
        self.theta = config.get("rope_parameters", config)["rope_theta"]
        self.w_query, self.w_key, self.w_value, self.w_output = (
            nnx.Param(read(f"self_attn.{letter}_proj").T) for letter in "qkvo"
        )

    def __call__(self, x: jax.Array, cache: Cache, start: int) -> tuple[jax.Array, Cache]:
        positions = start + jnp.arange(len(x))
        query, key, value = (
            (x @ w[...]).reshape(len(x), -1, self.head_size)
            for w in (self.w_query, self.w_key, self.w_value)
        )
        query, key = self._rotate(query, positions), self._rotate(key, positions)
        cache = lax.dynamic_update_slice_in_dim(cache, jnp.stack([key, value]), start, axis=1)
        is_visible = jnp.arange(cache.shape[1]) <= positions[:, None]
        keys, values = cache
        y = jax.nn.dot_product_attention(query, keys, values, mask=is_visible, scale=self.scale)
        return y.reshape(x.shape) @ self.w_output[...], cache

    def _rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        frequencies = self.theta ** -(jnp.arange(0, self.head_size, 2) / self.head_size)
        angles = positions[:, None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: Config, read: Reader, moe: moe_jax.MoE) -> None:
        self.residual_scale = config["residual_multiplier"]
        self.attention_norm = RMSNorm(config, read("input_layernorm"))
        self.attention = Attention(config, read)
        self.moe_norm = RMSNorm(config, read("post_attention_layernorm"))
        self.moe = moe

    @jax.jit  # Here rather than around the model, so that all blocks share one compilation.
    def __call__(self, x: jax.Array, cache: Cache, start: int) -> tuple[jax.Array, Cache]:
        attended, cache = self.attention(self.attention_norm(x), cache, start)
        x += self.residual_scale * attended
        return x + self.residual_scale * self.moe(self.moe_norm(x)), cache


class Granite(nnx.Module):
    """Loads the model from a folder. `weight_format` applies to the experts alone."""

    def __init__(
        self,
        folder: Path,
        dtype: DTypeLike = jnp.bfloat16,
        weight_format: str | moe_jax.WeightFormat | None = None,
    ) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self.embedding_scale = config["embedding_multiplier"]
        self.logit_divisor = config["logits_scaling"]
        self.cache_heads = config["num_key_value_heads"]
        self.end_token = config["eos_token_id"]

        def read(name: str) -> jax.Array:
            with safe_open(folder / "model.safetensors", framework="numpy") as file:
                return jnp.asarray(file.get_tensor(f"model.{name}.weight"), dtype)

        def block(index: int) -> Block:
            moe = moe_jax.load_layer(folder, index, dtype=dtype)
            if weight_format is not None:
                moe = moe_jax.quantize(moe, weight_format)
            return Block(config, lambda name: read(f"layers.{index}.{name}"), moe)

        self.embedding = nnx.Param(read("embed_tokens"))
        self.blocks = nnx.List([block(index) for index in range(config["num_hidden_layers"])])
        self.norm = RMSNorm(config, read("norm"))

    def __call__(
        self, tokens: jax.Array, caches: Sequence[Cache], start: int = 0
    ) -> tuple[jax.Array, list[Cache]]:
        """The float32 logits that follow each token, the first of which is at position `start`."""
        x = self.embedding[...][tokens] * self.embedding_scale
        updated = list(caches)
        for index, block in enumerate(self.blocks):
            x, updated[index] = block(x, caches[index], start)
        # The embedding doubles as the output matrix.
        logits = jnp.inner(self.norm(x), self.embedding[...], preferred_element_type=jnp.float32)
        return logits / self.logit_divisor, updated

    def empty_caches(self, positions: int) -> list[Cache]:
        shape = 2, positions, self.cache_heads, self.blocks[0].attention.head_size
        return [jnp.zeros(shape, self.embedding.dtype)] * len(self.blocks)

    def generate(self, prompt: Sequence[int], max_tokens: int) -> Iterator[int]:
        """Yields the likeliest next token, until the model ends its turn."""
        caches = self.empty_caches(len(prompt) + max_tokens)
        tokens, start = jnp.array(prompt), 0
        for _ in range(max_tokens):
            logits, caches = self(tokens, caches, start)
            tokens, start = logits[-1:].argmax(-1), start + len(tokens)
            if tokens.item() == self.end_token:
                return
            yield tokens.item()
