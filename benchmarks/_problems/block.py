"""A workload as the whole `MoE` module: its random parameters, its step and its reference."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import moe_jax
from benchmarks._problems.layer import Module, Workload
from benchmarks._problems.problem import FORMATS
from moe_jax._benchmarking import instruments

_BIAS_SCALE = _ADAPTER_SCALE = 0.5
_KEPT_ROWS = 16  # Of each micro-batch's output and input gradient, for the check.


class Array(NamedTuple):
    """One of the module's parameters."""

    size: int
    nbytes: int
    is_quantized: bool
    is_trained: bool
    is_in_expert: bool
    is_routed: bool
    passes: int  # The matmuls that it takes part in.


@dataclasses.dataclass(frozen=True)
class Block:
    """Tokens are [T, H], or [micro-batches, T, H] where there are several."""

    workload: Workload
    backend: str = "auto"

    @property
    def module(self) -> Module:
        assert self.workload.module is not None
        return self.workload.module

    @property
    def trained(self) -> type[nnx.Variable]:
        return nnx.LoRAParam if self.module.lora_rank else nnx.Param

    @functools.cached_property
    def shapes(self) -> moe_jax.MoE:
        return jax.eval_shape(self.make_layer, 0)

    @property
    def experts(self) -> moe_jax.Experts:
        """Their shapes, with any adapters."""
        return jax.eval_shape(lambda layer: layer.experts, self.shapes)

    @property
    def width(self) -> int:
        """That the routed experts work at."""
        return self.shapes.latent_size or self.workload.hidden

    @functools.cached_property
    def arrays(self) -> list[Array]:
        members = vars(self.shapes).items()
        return [self._array(n, m) for n, m in members if isinstance(m, nnx.Variable | nnx.Module)]

    def make_layer(self, seed: Any) -> moe_jax.MoE:
        """A seed gives the same weights in every format, before they are rounded."""
        workload, module = self.workload, self.module
        settings: dict[str, Any] = {
            "routing": moe_jax.RoutingRule(normalize=False),  # The default, but for top_k=1 too.
            **module.settings,
            "activation": workload.activation,
            "use_bias": workload.has_bias,
            "shared_intermediate_size": module.shared,
            "dtype": workload.dtype if module.param_dtype else None,
            "param_dtype": module.param_dtype or workload.dtype,
            "weight_format": workload.weight_format,
            "shared_weight_format": FORMATS.get(module.shared_format),
            "backend": self.backend,
            "parallel": workload.parallel,
            "kernel_init": self._matrix,
            "router_init": self._matrix,
            "bias_init": functools.partial(self._normal, scale=_BIAS_SCALE),
            **workload.numerics,
        }
        sizes = workload.hidden, workload.intermediate, workload.experts, workload.top_k
        rngs = nnx.Rngs(jax.random.key(seed))
        layer = moe_jax.MoE(*sizes, **settings, rngs=rngs)
        if not module.lora_rank:
            return layer

        def moved(start: jax.Array) -> jax.Array:
            change = _ADAPTER_SCALE * self._matrix(rngs.params(), start.shape, start.dtype)
            return self._narrowed(start + change)

        # B starts at zero, which would leave the adapters' term and A's gradient unchecked.
        layer = moe_jax.add_lora(layer, rank=module.lora_rank, rngs=rngs)
        nnx.update(layer, jax.tree.map(moved, nnx.state(layer, nnx.LoRAParam)))
        return layer

    def make_weights(self, seed: Any) -> Any:
        """What `step` takes."""
        return self.make_layer(seed)

    def make_tokens(self, seed: Any, tokens: int, count: int) -> list[jax.Array]:
        """That many sets of them."""
        batches = [self.module.micro_batches] * (self.module.micro_batches > 1)
        shape = count, *batches, tokens, self.workload.hidden
        return list(map(self.workload.spread, instruments.normal(seed, shape, self.workload.dtype)))

    def step(self, cotangent: Any, x: jax.Array, layer: Any, /) -> Any:
        """What is timed."""
        if self.module.micro_batches == 1:
            return self._one_batch(layer, x, cotangent)
        graph, *state = nnx.split(layer, self.trained, ...)

        def one_batch(state: Any, *batch: jax.Array) -> Any:
            return self._micro_batch(nnx.merge(graph, *state), *batch)

        return moe_jax.accumulate(one_batch)(state, x, cotangent)

    def check(
        self, actual: Any, cotangent: Any, x: jax.Array, layer: Any, /
    ) -> tuple[jax.Array, jax.Array]:
        """The error of `step`'s result, and how many tokens the two routers send to other experts.

        Rounding settles a near tie either way, so the reference takes the layer's own choice.
        """
        exact = _as_reference(layer)

        def run(x: jax.Array, cotangent: jax.Array | None) -> tuple[Any, jax.Array]:
            ids, wide = self._choice(layer, x), x.astype(jnp.float32)
            disputes = (jnp.sort(ids) != jnp.sort(self._choice(exact, wide))).any(-1).sum()
            one = self._one_batch if self.module.micro_batches == 1 else self._micro_batch
            return one(exact, wide, cotangent, ids), disputes

        if self.module.micro_batches == 1:
            expected, disputes = run(x, cotangent)
        else:
            results, disputes = jax.lax.map(lambda batch: run(*batch), (x, cotangent))
            expected = jax.tree.map(lambda each: each.sum(0, jnp.float32), results)
        return instruments.largest_error(actual, expected), disputes.sum()

    def outputs_beside_bfloat16(
        self, seed: Any, x: jax.Array, layer: Any, /
    ) -> tuple[jax.Array, jax.Array]:
        """The reference's outputs in the layer's format, and from its weights before rounding."""
        module = dataclasses.replace(self.module, shared_format="")
        plain = dataclasses.replace(
            self.workload, dtype_name="bfloat16", compute_format="", module=module
        )
        x = x.reshape(-1, x.shape[-1])
        wide, ids = x.astype(jnp.float32), self._choice(layer, x)
        layers = map(_as_reference, (layer, Block(plain).make_layer(seed)))
        rounded, unrounded = (each(wide, expert_ids=ids, **_inputs(each, wide)) for each in layers)
        return rounded, unrounded

    def flops(self, tokens: int) -> float:
        return sum(2.0 * tokens * self._chance(a) * a.passes * a.size for a in self.arrays)

    def active_bytes(self, tokens: int) -> float:
        return sum(array.passes * self.bytes_read(array, tokens) for array in self.arrays)

    def bytes_read(self, array: Array, tokens: int) -> float:
        """By one matmul, from the experts that uniform routing is expected to use."""
        nbytes = array.nbytes if array.is_quantized else array.size * self.workload.dtype.itemsize
        return (1 - (1 - self._chance(array)) ** tokens) * nbytes

    def _array(self, name: str, member: Any) -> Array:
        value, is_training = member.get_value(), self.workload.is_training
        own_name, is_trained = name.removeprefix("shared_"), isinstance(member, self.trained)
        is_in_expert = own_name.endswith(("_gate", "_up", "_down"))
        is_matrix = own_name.startswith(("w_", "lora_"))
        return Array(
            size=math.prod(value.shape),
            nbytes=instruments.bytes_in(value),
            is_quantized=isinstance(value, moe_jax.QuantizedArray),
            is_trained=is_trained and is_training,
            is_in_expert=is_in_expert,
            is_routed=is_in_expert and own_name == name,
            passes=is_matrix * (2 + is_trained if is_training else 1),
        )

    def _chance(self, array: Array) -> float:
        """That a token meets one matrix of this array."""
        choices = self.workload.experts + self.shapes.num_identity_experts
        return self.workload.top_k / choices if array.is_routed else 1

    def _one_batch(
        self, layer: moe_jax.MoE, x: jax.Array, cotangent: Any, ids: jax.Array | None = None
    ) -> Any:
        """The output. In training: that, x's gradient, both losses and the other gradients."""
        if not self.workload.is_training:
            return layer(x, expert_ids=ids, **_inputs(layer, x))
        graph, trained, *rest = nnx.split(layer, self.trained, ...)

        def forward(x: jax.Array, trained: Any) -> tuple[jax.Array, jax.Array]:
            merged = nnx.merge(graph, trained, *rest)
            y, aux = merged(x, expert_ids=ids, return_aux=True, **_inputs(merged, x))
            return y, jnp.stack([aux.load_balance_loss, aux.z_loss])

        (y, losses), pull_back = jax.vjp(forward, x, trained)
        # The losses are means. This weight makes them count in the router's gradient as y does.
        dx, gradients = pull_back((cotangent.astype(y.dtype), jnp.full_like(losses, len(x))))
        return y, dx, losses, jax.tree.leaves(gradients)

    def _micro_batch(
        self, layer: moe_jax.MoE, x: jax.Array, cotangent: Any, ids: jax.Array | None = None
    ) -> Any:
        """A model does not add up y and x's gradient, so only their first rows are kept."""
        y, dx, losses, gradients = self._one_batch(layer, x, cotangent, ids)
        whole = jax.lax.optimization_barrier([y, dx])  # XLA must still compute every row.
        return [array[:_KEPT_ROWS] for array in whole], losses, gradients

    def _choice(self, layer: moe_jax.MoE, x: jax.Array) -> jax.Array:
        return layer.route(x, token_ids=_inputs(layer, x).get("token_ids"))[0]

    def _matrix(self, key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
        return self._normal(key, shape, dtype, shape[-2] ** -0.5)

    def _normal(self, key: jax.Array, shape: Any, dtype: Any, scale: float) -> jax.Array:
        return self._narrowed(jax.random.normal(key, shape, jnp.float32) * scale).astype(dtype)

    def _narrowed(self, values: jax.Array) -> jax.Array:
        """To what the matmuls' dtype holds, so that the reference has the same weights."""
        bits = jnp.finfo(self.workload.dtype)
        return jax.lax.reduce_precision(values, bits.nexp, bits.nmant)


def _inputs(layer: moe_jax.MoE, x: jax.Array) -> dict[str, Any]:
    """What some models' routers need besides x."""
    inputs: dict[str, Any] = {"router_input": x} if layer.needs_router_input else {}
    if rows := layer.routing_table_size:
        inputs["token_ids"] = jnp.arange(len(x)) % rows
    return inputs


def _as_reference(layer: moe_jax.MoE) -> moe_jax.MoE:
    exact = nnx.clone(layer)
    exact.backend, exact.dtype = "reference", None
    return exact
