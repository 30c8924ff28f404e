"""What the layer computes, given its settings and arrays. NNX and Linen only hold those."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from moe_jax._backends.base import Routed
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.indexing import pick, take
from moe_jax._base.invariance import pinned, sum_in_order
from moe_jax._base.meshes import shard_like
from moe_jax._base.narrow_dot import dot_in
from moe_jax._experts.weights import SHARED
from moe_jax._layer import joined
from moe_jax._layer.inputs import Inputs, checked_inputs, only_tokens
from moe_jax._layer.parameters import check_arrays, experts_in
from moe_jax._layer.settings import Settings, layout_of, snapshot
from moe_jax._layer.shared_expert import shared_expert
from moe_jax._ops.apply_experts import apply_and_count
from moe_jax._ops.per_token import invariantly
from moe_jax._ops.route import route_projected
from moe_jax._parallel.layout import Layout
from moe_jax._parallel.tokens import over_tokens
from moe_jax._quant.array import common_dtype
from moe_jax._routing.balancing import Aux, measure
from moe_jax._routing.logits import Projection, logits_of, with_bfloat16_gradients
from pallas_kernels.contract import vary_like


@dataclasses.dataclass(frozen=True)
class Forward:
    settings: Settings
    arrays: Mapping[str, jax.Array]
    implied: Layout | None = None  # Inside the `shard_map` of a layer with no `parallel`.

    def __post_init__(self) -> None:
        check_arrays(self.settings, self.arrays)

    @with_standard_promotion
    def __call__(
        self, x: ArrayLike, inputs: Inputs, return_aux: bool
    ) -> jax.Array | tuple[jax.Array, Aux]:
        checks.flag("return_aux", return_aux)
        x, inputs = checked_inputs(self.settings, x, inputs)
        needs_logits = return_aux or inputs.routes is None
        if self.settings.needs_router_input and needs_logits and inputs.router_input is None:
            raise TypeError(
                "This layer's router reads another input than its experts do, so it needs "
                "router_input=[..., H]. To route by x, pass router_input=x."
            )
        if (layout := self._layout(x)) is not None and not layout.is_on_shard:
            settings = snapshot(self.settings)
            return _call_on_shards(settings, layout, return_aux, x, inputs, self.arrays)
        return self.call_here(x, inputs, return_aux)

    @with_standard_promotion
    def route(self, x: ArrayLike, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        x, inputs = checked_inputs(self.settings, x, inputs)
        if (layout := self._layout(x)) is not None and not layout.is_on_shard:
            return _route_on_shards(snapshot(self.settings), layout, x, inputs, self.arrays)
        return self.route_here(x, inputs)

    def call_here(
        self, x: jax.Array, inputs: Inputs, return_aux: bool
    ) -> jax.Array | tuple[jax.Array, Aux]:
        """On one device, for checked inputs."""
        settings, layout, mask = self.settings, self._layout(x), inputs.mask
        x = self._pinned(x)
        logits = self._logits(x, inputs, is_exact=settings.backend == "reference")
        ids, weights = self._choose(x, logits, inputs) if inputs.routes is None else inputs.routes
        ids = only_tokens(mask, ids, -1)

        if settings.dtype is not None:
            x = x.astype(settings.dtype)
        elif settings.compute_format is None:  # Rounded matrices take on x's dtype.
            x = x.astype(common_dtype(x, self.arrays["w_up"]))
        # With a shared expert, it lets the matmuls that make x's gradients also add them up.
        x = pinned(x) if settings.shared_intermediate_size else self._pinned(x)
        y, dropped = self._experts(Routed(x, ids, weights), mask, layout)
        if settings.use_output_bias:
            y = only_tokens(mask, y + self._like(x)["b_output"].astype(jnp.float32), 0)
        if settings.use_output_norm:
            y = self._normed(y, "output_norm_scale")
        y, axes = self._pinned(y.astype(x.dtype)), () if layout is None else layout.token_axes
        return (y, measure(logits, ids, mask, settings.routing, dropped, axes)) if return_aux else y

    def route_here(self, x: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        ids, weights = self._choose(x, self._logits(x, inputs, is_exact=True), inputs)
        return only_tokens(inputs.mask, ids, -1), only_tokens(inputs.mask, weights, 0)

    def _layout(self, x: jax.Array) -> Layout | None:
        if self.implied is not None:
            return self.implied.on_shard()
        return layout_of(self.settings) or Layout.implied(x, self.arrays)

    def _like(self, x: jax.Array) -> Mapping[str, jax.Array]:
        """The arrays, to be cast. The devices' gradients are added up here, in their own dtype."""
        return vary_like(dict(self.arrays), x)

    def _pinned(self, array: jax.Array) -> jax.Array:
        """For a cast or a product, which XLA might otherwise merge with what follows."""
        return pinned(array) if self.settings.batch_invariant else array

    def _per_token(self, function: Callable[..., jax.Array], x: jax.Array, *names: str) -> Any:
        """`function(x, *these arrays)`, for code whose bits could depend on the batch's shape."""
        arrays = list(map(self._like(x).get, names))
        if not self.settings.batch_invariant:
            return function(x, *arrays)
        return invariantly(lambda rows, arrays: function(rows, *arrays), x, arrays)

    def _logits(self, x: jax.Array, inputs: Inputs, is_exact: bool) -> jax.Array:
        """With `is_exact`, their derivatives have full precision too, and a forward mode."""
        settings, x = self.settings, x if inputs.router_input is None else inputs.router_input
        dtype, scale, cap = settings.router_dtype, settings.logit_scale, settings.logit_cap

        # Any step that is added here must also rule out `_projection`.
        def compute(x: jax.Array, w: jax.Array, bias: jax.Array | None) -> jax.Array:
            logits = logits_of(x, w, dtype)
            logits = logits if is_exact else with_bfloat16_gradients(logits, x, w)
            logits = logits if bias is None else logits + bias.astype(dtype)
            logits = logits if scale == 1 else logits * float(scale)
            return logits if cap is None else float(cap) * jnp.tanh(logits / float(cap))

        if settings.use_router_norm:
            x = self._normed(x, "router_norm_scale")
        return self._per_token(compute, x, "w_router", "b_router")

    def _projection(self, x: jax.Array, inputs: Inputs) -> Projection | None:
        """None if `_logits` does more than a float32 matmul and a bias."""
        settings, x = self.settings, x if inputs.router_input is None else inputs.router_input
        is_plain = settings.logit_scale == 1 and settings.logit_cap is None
        if settings.use_router_norm or not (
            is_plain and jnp.dtype(settings.router_dtype) == jnp.float32
        ):
            return None
        return Projection(x, self._like(x)["w_router"], self._like(x).get("b_router"))

    def _choose(
        self, x: jax.Array, logits: jax.Array, inputs: Inputs
    ) -> tuple[jax.Array, jax.Array]:
        settings, ids = self.settings, inputs.expert_ids
        if inputs.token_ids is not None:
            ids = take(self._like(logits)["routing_table"], inputs.token_ids, fill=-1)
        ids, weights = route_projected(
            self._projection(x, inputs),
            logits,
            settings.top_k,
            settings.routing,
            self.arrays.get("selection_bias"),
            settings.backend,
            ids,
            settings.batch_invariant,
        )
        if settings.use_expert_scale:
            weights *= pick(self._like(logits)["expert_scale"].astype(jnp.float32), ids)
        return ids, weights

    def _experts(
        self, routed: Routed, mask: jax.Array | None, layout: Layout | None
    ) -> tuple[jax.Array, jax.Array]:
        """The sum of the routed and the shared ones, and the number of pairs dropped."""
        if layout is not None or not joined.suits(self.settings, routed, self.arrays):
            return self._experts_apart(routed, mask, layout)
        settings = snapshot(self.settings)
        y = joined.every_expert(
            settings,
            routed,
            self.arrays,
            share_of=lambda x, arrays: Forward(settings, arrays)._share(x),
            apart=lambda routed, arrays: Forward(settings, arrays)._experts_apart(routed)[0],
        )
        return only_tokens(mask, y, 0), jnp.zeros((), jnp.int32)

    def _experts_apart(
        self, routed: Routed, mask: jax.Array | None = None, layout: Layout | None = None
    ) -> tuple[jax.Array, jax.Array]:
        assert routed.weights is not None
        y, dropped = self._routed_experts(routed.x, routed.ids, routed.weights)
        if self.settings.shared_intermediate_size:
            y += only_tokens(mask, self._pinned(self._gated_shared_expert(routed.x, layout)), 0)
        return y, dropped

    def _routed_experts(
        self, x: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Their weighted sum, maybe in float32, and the number of pairs dropped."""
        settings, experts = self.settings, self.settings.num_experts
        if settings.latent_size:
            x = self._pinned(self._projected(x, "w_latent_in").astype(x.dtype))
        y, dropped = apply_and_count(
            x,
            ids,
            weights,
            experts_in(settings, self._like(x)),
            settings.activation,
            settings.routing.weight_input,
            settings.backend,
            layout_of(settings),
            settings.dtype,
            settings.compute_format,
            settings.batch_invariant,
        )
        y = self._pinned(y)
        if settings.num_identity_experts:  # To the others, their ids mean no expert.
            is_identity = (ids >= experts) & (ids < experts + settings.num_identity_experts)
            shares = jnp.where(is_identity, weights, 0)
            share = sum_in_order(shares, -1) if settings.batch_invariant else shares.sum(-1)
            y += self._pinned(x * share[..., None])
        if settings.use_latent_norm:
            y = self._normed(y, "latent_norm_scale")
        if settings.latent_size:
            y = self._projected(y.astype(x.dtype), "w_latent_out")
        return y, dropped

    def _projected(self, x: jax.Array, name: str) -> jax.Array:
        """In bfloat16 if that is the layer's dtype, and otherwise in float32."""
        dtype, is_reference = self.settings.dtype, self.settings.backend == "reference"

        def project(x: jax.Array, w: jax.Array) -> jax.Array:
            if not is_reference:
                work = dtype or jnp.result_type(x, w)
                return dot_in(work, x, w, work if work == jnp.bfloat16 else jnp.float32)
            w = w.astype(dtype or w.dtype)
            return jnp.dot(x, w, precision="highest", preferred_element_type=jnp.float32)

        return self._per_token(project, x, name)

    def _normed(self, x: jax.Array, name: str) -> jax.Array:
        """An RMS norm, in float32."""
        epsilon = float(self.settings.norm_epsilon)

        def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
            wide, scale = x.astype(jnp.float32), scale.astype(jnp.float32)
            factor = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon)
            return wide * factor * jnp.broadcast_to(scale, wide.shape)

        return self._per_token(norm, x, name)

    def _gated_shared_expert(self, x: jax.Array, layout: Layout | None) -> jax.Array:
        settings = self.settings
        y = shared_expert(settings, layout, x, experts_in(settings, self._like(x), SHARED))
        if settings.use_shared_gate:
            y = self._pinned(y * self._shared_gate(x))
        scale = float(settings.shared_scale)
        return y if scale == 1 else y.astype(jnp.float32) * scale

    def _shared_gate(self, x: jax.Array) -> jax.Array:
        is_exact = self.settings.backend == "reference"

        def gate(x: jax.Array, w: jax.Array) -> jax.Array:
            logits = logits_of(x, w)
            return jax.nn.sigmoid(logits if is_exact else with_bfloat16_gradients(logits, x, w))

        return self._per_token(gate, x, "shared_w_router")

    def _share(self, x: jax.Array) -> jax.Array | None:
        """What the shared expert's output is multiplied by, [..., 1], unless that is one."""
        scale = float(self.settings.shared_scale)
        if self.settings.use_shared_gate:
            return self._shared_gate(x) * scale
        return None if scale == 1 else jnp.full((*x.shape[:-1], 1), scale, jnp.float32)


def _on_shard(settings: Settings, layout: Layout, arrays: Mapping[str, jax.Array]) -> Any:
    return Forward(settings, arrays, layout if settings.parallel is None else None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _call_on_shards(
    settings: Settings,
    layout: Layout,
    return_aux: bool,
    x: jax.Array,
    inputs: Inputs,
    arrays: Mapping[str, jax.Array],
) -> jax.Array | tuple[jax.Array, Aux]:
    def run(x: jax.Array, is_token: jax.Array, inputs: Inputs, arrays: Any) -> tuple[Any, Any]:
        inputs = inputs._replace(mask=is_token) if inputs.mask is None else inputs
        y, aux = _on_shard(settings, layout, arrays).call_here(x, inputs, return_aux=True)
        if not return_aux:
            return (y, {}), {}
        totals = dict(vars(aux))
        return (y, {name: totals.pop(name) for name in ("router_logits", "expert_ids")}), totals

    (y, per_token), totals = over_tokens(layout, run, x, inputs, arrays)
    y = shard_like(y, x, last_axis=True)
    return (y, Aux(**per_token, **totals)) if return_aux else y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _route_on_shards(
    settings: Settings,
    layout: Layout,
    x: jax.Array,
    inputs: Inputs,
    arrays: Mapping[str, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    def run(x: jax.Array, _: jax.Array, inputs: Inputs, arrays: Any) -> tuple[Any, Any]:
        return _on_shard(settings, layout, arrays).route_here(x, inputs), ()

    return over_tokens(layout, run, x, inputs, arrays)[0]
