"""Several modules in a row, as a model runs them: unrolled, or under `lax.scan`."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp

import moe_jax
from benchmarks._problems.block import Block

# For a scan, one module whose arrays have a leading axis.
type Layers = moe_jax.MoE | list[moe_jax.MoE]


@dataclasses.dataclass(frozen=True)
class Stack(Block):
    """Each block has its own weights, and waits for the one before. Counts of work are for one.

    All read the same tokens. Fed each other's outputs, they would soon see only zeros, and a norm
    or a residual sum between them would add a launch that is not the layer's.
    """

    def make_weights(self, seed: Any) -> Layers:
        indices = range(self.module.blocks)
        stacked = jax.lax.map(self.make_layer, seed + jnp.array(indices))
        return stacked if self.module.scan else [_layer_at(index, stacked) for index in indices]

    def step(self, cotangent: None, x: jax.Array, layers: Layers) -> list[jax.Array]:
        """The outputs. A scan keeps only the last, since storing the others would take a launch."""

        @jax.jit
        def after(earlier: jax.Array, x: jax.Array, layer: moe_jax.MoE) -> jax.Array:
            return self._one_batch(layer, jax.lax.optimization_barrier((x, earlier))[0], None)

        if not isinstance(layers, list):
            return [jax.lax.scan(lambda y, layer: (after(y, x, layer), None), x, layers)[0]]
        outputs = [x]
        for layer in layers:
            outputs.append(after(outputs[-1], x, layer))
        return outputs[1:]

    def check(
        self, actual: list[jax.Array], cotangent: None, x: jax.Array, layers: Layers
    ) -> tuple[jax.Array, jax.Array]:
        """Of the last block."""
        return super().check(actual[-1], None, x, _layer_at(-1, layers))

    def outputs_beside_bfloat16(
        self, seed: Any, x: jax.Array, layers: Layers
    ) -> tuple[jax.Array, jax.Array]:
        """Of the first block, which has this seed."""
        return super().outputs_beside_bfloat16(seed, x, _layer_at(0, layers))


def _layer_at(index: int, layers: Layers) -> moe_jax.MoE:
    pick = operator.itemgetter(index)
    return pick(layers) if isinstance(layers, list) else jax.tree.map(pick, layers)
