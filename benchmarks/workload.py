"""A layer to time, and its random operands."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import moe_jax
from benchmarks.routings import Routing
from moe_jax import _activations
from moe_jax._activations import ActivationLike, resolve_activation
from moe_jax._measure.rotation import bytes_in
from moe_jax._measure.trial import CALLS, normal, routing_weights
from moe_jax._quant.schemes import SCHEMES

type Route = tuple[jax.Array, jax.Array | None]

ACTIVATIONS: dict[str, ActivationLike] = {name: name for name in _activations.ACTIVATIONS}
ACTIVATIONS["clamped_swiglu"] = moe_jax.ClampedSwiGLU()
FORMATS = {name: moe_jax.WeightFormat(name) for name in SCHEMES} | {
    "int4_per_output": moe_jax.WeightFormat("int4", group_size=None),
    "fp8_static": moe_jax.WeightFormat("fp8", input_scale=True),
}
# Each name that is taken, TensorRT-LLM's included, and the dtype or weight format that it means.
DTYPES = {
    **dict.fromkeys(["bf16", "bfloat16"], "bfloat16"),
    **dict.fromkeys(["fp16", "float16", "half"], "float16"),
    **dict.fromkeys(["fp32", "float32", "float"], "float32"),
    **{name: name for name in FORMATS},
    "fp4": "nvfp4",
    "wfp4afp8": "mxfp4_fp8",
}


def resolve_dtype(name: str) -> tuple[jnp.dtype, str | None]:
    """The tokens' dtype, and the weight format if there is one."""
    name = DTYPES[name]
    return (jnp.dtype("bfloat16"), name) if name in FORMATS else (jnp.dtype(name), None)


def in_format(w: jax.Array, name: str | None) -> Any:
    """Static input scales are 1, as a new layer's are."""
    if name is None:
        return w
    codes = moe_jax.quantize(w, dataclasses.replace(FORMATS[name], input_scale=False))
    scale = jnp.ones(len(w), jnp.float32) if FORMATS[name].input_scale else None
    return dataclasses.replace(codes, input_scale=scale, format=FORMATS[name])


@dataclasses.dataclass(frozen=True)
class Workload:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    dtype: jnp.dtype
    activation_name: str
    routing: Routing
    weight_format: str | None = None  # If set, `dtype` is only the tokens'.
    is_training: bool = False  # Whether the backward pass follows the forward one.
    has_bias: bool = False
    has_final_scale: bool = True  # Whether there are routing weights.
    seed: int = 0
    parallel: moe_jax.Parallel | None = None
    # For one rank's share: tokens choose among `ranks` times as many experts as this rank has.
    ranks: int = 1
    rank: int = 0

    @classmethod
    def of(cls, *sizes: Any, dtype: str, **settings: Any) -> "Workload":
        """`dtype` is one of `DTYPES`."""
        settings["dtype"], settings["weight_format"] = resolve_dtype(dtype)
        return cls(*sizes, **settings)

    def share(self, ep: int, tp: int, rank: int) -> "Workload":
        """What one of `ep` × `tp` ranks holds and computes; rank = tp_rank · ep + ep_rank."""
        sizes: Any = {"experts": self.experts // ep, "intermediate": self.intermediate // tp}
        return dataclasses.replace(self, **sizes, ranks=ep, rank=rank % ep)

    @property
    def activation(self) -> ActivationLike:
        return ACTIVATIONS[self.activation_name]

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
        return bytes_in(self.abstract_experts) / self.experts

    @property
    def passes(self) -> int:
        """Matmuls per matrix: for the output, the input's gradient, and its own if it has one."""
        return 1 if not self.is_training else 2 if self.weight_format else 3

    def flops(self, tokens: int, routes: list[Route] | None = None) -> float:
        """Averaged over `routes`. Without them, a rank gets an even share of the tokens."""
        rows = tokens * self.top_k / self.ranks
        if routes is not None:
            rows = sum(self._loads(ids).sum() for ids, _ in routes) / len(routes)
        return float(2 * self.passes * rows * self.expert_size)

    def active_bytes(self, routes: list[Route]) -> float:
        """The weights of the experts that get a token, averaged over `routes`."""
        used = sum(int(np.count_nonzero(self._loads(ids))) for ids, _ in routes) / len(routes)
        return self.passes * used * self.expert_bytes

    def _loads(self, ids: Any) -> np.ndarray:
        ids = np.asarray(ids)
        return np.bincount(ids[(ids >= 0) & (ids < self.experts)], minlength=self.experts)

    def make_experts(self) -> moe_jax.Experts:
        if self.parallel is not None:  # The module draws each shard on its own device.
            return moe_jax.MoE(
                self.hidden,
                self.intermediate,
                self.experts,
                self.top_k,
                activation=self.activation,
                use_bias=self.has_bias,
                param_dtype=self.dtype,
                weight_format=FORMATS.get(self.weight_format or ""),
                parallel=self.parallel,
                rngs=nnx.Rngs(self.seed),
            ).experts

        def matrix(seed: int, inputs: int, outputs: int) -> Any:
            w = self._normal(seed, (self.experts, inputs, outputs), inputs**-0.5)
            return in_format(w, self.weight_format)

        def bias(seed: int, outputs: int) -> jax.Array | None:
            return self._normal(seed, (self.experts, outputs), 0.5) if self.has_bias else None

        return moe_jax.Experts(
            w_gate=matrix(1, self.hidden, self.intermediate) if self.is_gated else None,
            w_up=matrix(2, self.hidden, self.intermediate),
            w_down=matrix(3, self.intermediate, self.hidden),
            b_gate=bias(5, self.intermediate) if self.is_gated else None,
            b_up=bias(6, self.intermediate),
            b_down=bias(7, self.hidden),
        )

    def make_tokens(self, tokens: int) -> jax.Array:
        x = self._normal(4, (tokens, self.hidden))
        if self.parallel is None or (mesh := self.parallel.mesh) is None:
            return x
        spec = jax.P() if tokens % mesh.shape["expert"] else jax.P("expert")
        return jax.device_put(np.asarray(x), jax.NamedSharding(mesh, spec))

    def make_routes(self, tokens: int) -> list[Route]:
        rng = np.random.default_rng(self.seed)

        def make_route() -> Route:
            ids = self.routing.draw(rng, tokens, self.experts * self.ranks, self.top_k)
            ids = (ids - self.rank * self.experts).astype(np.int32)
            weights = routing_weights(rng, tokens, self.top_k)
            return jax.device_put((ids, weights if self.has_final_scale else None))

        return [make_route() for _ in range(CALLS)]

    def _normal(self, stream: int, shape: tuple[int, ...], scale: float = 1.0) -> jax.Array:
        return normal(8 * self.seed + stream, shape, self.dtype, scale)
