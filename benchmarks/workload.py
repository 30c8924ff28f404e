"""A layer to time, and its random operands."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from moe_jax._activations import ActivationLike, resolve_activation

type Route = tuple[jax.Array, jax.Array]

CALLS = 8  # Per timed program, each with its own routing, so that L2 cannot hold the weights.


def _uniform(rng: np.random.Generator, tokens: int, experts: int, top_k: int) -> np.ndarray:
    return np.argsort(rng.random((tokens, experts), np.float32))[:, :top_k]


def _balanced(rng: np.random.Generator, tokens: int, experts: int, top_k: int) -> np.ndarray:
    """Loads that differ by one at most."""
    return rng.permutation(experts)[np.arange(tokens * top_k).reshape(tokens, top_k) % experts]


def _skewed(rng: np.random.Generator, tokens: int, experts: int, top_k: int) -> np.ndarray:
    """Zipf's law: the n-th most popular expert is drawn with a weight of 1/n."""
    popularity_rank = 1 + rng.permutation(experts)
    return np.argsort(rng.exponential(size=(tokens, experts)) * popularity_rank)[:, :top_k]


ROUTINGS: dict[str, Callable[..., np.ndarray]] = {
    "uniform": _uniform,
    "balanced": _balanced,
    "skewed": _skewed,
}


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: jnp.dtype, scale: float = 1.0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype) * scale


@dataclasses.dataclass(frozen=True)
class Workload:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    dtype: jnp.dtype
    activation: ActivationLike
    routing: str
    weight_format: str | None = None  # If set, `dtype` is only the tokens'.
    is_training: bool = False  # Whether the backward pass follows the forward one.
    parallel: moe_jax.Parallel | None = None
    # For one rank's share: tokens choose among `ranks` times as many experts as this rank has.
    ranks: int = 1
    rank: int = 0

    def share(self, ep: int, tp: int, rank: int) -> "Workload":
        """What one of `ep` × `tp` ranks holds and computes; rank = tp_rank · ep + ep_rank."""
        sizes: Any = {"experts": self.experts // ep, "intermediate": self.intermediate // tp}
        return dataclasses.replace(self, **sizes, ranks=ep, rank=rank % ep)

    @property
    def is_whole(self) -> bool:
        """Whether it is a whole layer on one device."""
        return self.parallel is None and self.ranks == 1

    @property
    def is_gated(self) -> bool:
        return resolve_activation(self.activation).is_gated

    @property
    def expert_size(self) -> int:
        """Weights in one expert."""
        return (3 if self.is_gated else 2) * self.hidden * self.intermediate

    @functools.cached_property
    def abstract_experts(self) -> moe_jax.Experts:
        return jax.eval_shape(self.make_experts)

    @property
    def expert_bytes(self) -> float:
        leaves = jax.tree.leaves(self.abstract_experts)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) / self.experts

    @property
    def passes(self) -> int:
        """Matmuls per matrix: for the output, the input's gradient, and its own if it has one."""
        return 1 if not self.is_training else 2 if self.weight_format else 3

    def flops(self, tokens: int) -> int:
        return 2 * self.passes * tokens * self.top_k * self.expert_size // self.ranks

    def active_bytes(self, routes: list[Route]) -> float:
        """The weights of the experts that get a token, averaged over `routes`."""
        active = sum(np.isin(np.arange(self.experts), ids).sum() for ids, _ in routes) / len(routes)
        return self.passes * active * self.expert_bytes

    def make_experts(self) -> moe_jax.Experts:
        if self.parallel is not None:  # The module draws each shard on its own device.
            return moe_jax.MoE(
                self.hidden,
                self.intermediate,
                self.experts,
                self.top_k,
                activation=self.activation,
                param_dtype=self.dtype,
                weight_format=self.weight_format,
                parallel=self.parallel,
            ).experts

        def matrix(seed: int, inputs: int, outputs: int) -> Any:
            w = normal(seed, (self.experts, inputs, outputs), self.dtype, inputs**-0.5)
            return w if self.weight_format is None else moe_jax.quantize(w, self.weight_format)

        return moe_jax.Experts(
            w_gate=matrix(1, self.hidden, self.intermediate) if self.is_gated else None,
            w_up=matrix(2, self.hidden, self.intermediate),
            w_down=matrix(3, self.intermediate, self.hidden),
        )

    def make_tokens(self, tokens: int) -> jax.Array:
        x = normal(4, (tokens, self.hidden), self.dtype)
        if self.parallel is None or (mesh := self.parallel.mesh) is None:
            return x
        spec = jax.P() if tokens % mesh.shape["expert"] else jax.P("expert")
        return jax.device_put(np.asarray(x), jax.NamedSharding(mesh, spec))

    def make_routes(self, tokens: int) -> list[Route]:
        rng = np.random.default_rng(0)

        def make_route() -> Route:
            ids = ROUTINGS[self.routing](rng, tokens, self.experts * self.ranks, self.top_k)
            ids = (ids - self.rank * self.experts).astype(np.int32)
            weights = rng.dirichlet(np.full(self.top_k, 4.0), tokens).astype(np.float32)
            return jax.device_put((ids, weights))

        return [make_route() for _ in range(CALLS)]
