"""What the layer computes, given its settings and arrays. NNX and Linen only hold those."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from moe_jax._backends import reference, xla
from moe_jax._backends.base import Backend, Recipe
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.staging import Staged, Target
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.meshes import shard_like
from moe_jax._experts.activations import resolve_activation
from moe_jax._experts.weights import SHARED, Experts, cast_experts
from moe_jax._layer.parameters import check_arrays, experts_in
from moe_jax._layer.settings import Settings, layout_of, snapshot
from moe_jax._ops.apply_experts import apply_and_count
from moe_jax._ops.route import route
from moe_jax._parallel.layout import Layout
from moe_jax._parallel.shard import gather_and_cast, summed_over
from moe_jax._parallel.tokens import over_tokens
from moe_jax._quant.array import common_dtype
from moe_jax._routing.balancing import Aux, measure
from moe_jax._routing.logits import logits_of
from pallas_kernels.contract import vary_like

type Routes = tuple[ArrayLike, ArrayLike]


@dataclasses.dataclass(frozen=True)
class Forward:
    settings: Settings
    arrays: Mapping[str, jax.Array]
    implied: Layout | None = None  # Inside the `shard_map` of a layer with no `parallel`.

    def __post_init__(self) -> None:
        check_arrays(self.settings, self.arrays)

    @with_standard_promotion
    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None, routes: Routes | None, return_aux: bool
    ) -> jax.Array | tuple[jax.Array, Aux]:
        settings = self.settings
        checks.flag("return_aux", return_aux)
        x, mask = self._masked(x, mask)
        given = None if routes is None else _checked_routes(routes, x)
        layout = self._layout(x)
        if layout is not None and not layout.is_on_shard:
            return _call_on_shards(
                snapshot(settings), layout, return_aux, x, mask, given, self.arrays
            )
        logits = self._logits(x)
        ids, weights = self._choose(logits) if given is None else given
        ids = _only_tokens(mask, ids, -1)

        x = x.astype(
            common_dtype(x, self.arrays["w_up"]) if settings.dtype is None else settings.dtype
        )
        y, dropped = apply_and_count(
            x,
            ids,
            weights,
            experts_in(self._like(x)),
            settings.activation,
            settings.routing.weight_input,
            settings.backend,
            layout_of(settings),
            settings.dtype,
        )
        if settings.shared_intermediate_size:
            y = (y + _only_tokens(mask, self._shared_expert(x, layout), 0)).astype(y.dtype)
        axes = () if layout is None else layout.token_axes
        return (y, measure(logits, ids, mask, settings.routing, dropped, axes)) if return_aux else y

    @with_standard_promotion
    def route(self, x: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
        x, mask = self._masked(x, mask)
        if (layout := self._layout(x)) is not None and not layout.is_on_shard:
            return _route_on_shards(snapshot(self.settings), layout, x, mask, self.arrays)
        ids, weights = self._choose(self._logits(x))
        return _only_tokens(mask, ids, -1), _only_tokens(mask, weights, 0)

    def _layout(self, x: jax.Array) -> Layout | None:
        if self.implied is not None:
            return self.implied.on_shard()
        return layout_of(self.settings) or Layout.implied(x, self.arrays)

    def _masked(self, x: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array | None]:
        """Checks both, and zeroes masked tokens so that a NaN in them reaches nothing."""
        x = checks.floats("x", x)
        checks.last_axis("x", x, self.settings.hidden_size, "hidden_size")
        if mask is None:
            return x, None
        mask = checks.array("mask", mask)
        if jnp.issubdtype(mask.dtype, jnp.inexact):
            raise TypeError(
                "mask must hold booleans or integers, true for real tokens, "
                f"but its dtype is {mask.dtype}."
            )
        checks.shape("mask", mask, x.shape[:-1], "x.shape[:-1]")
        mask = mask.astype(bool)
        return _only_tokens(mask, x, 0), mask

    def _logits(self, x: jax.Array) -> jax.Array:
        dtype, arrays = self.settings.router_dtype, self._like(x)
        logits = logits_of(x, arrays["w_router"], dtype)
        if "b_router" in arrays:
            logits += arrays["b_router"].astype(dtype)
        return logits

    def _like(self, x: jax.Array) -> Mapping[str, jax.Array]:
        """The arrays, to be cast. The devices' gradients are added up here, in their own dtype."""
        return vary_like(dict(self.arrays), x)

    def _choose(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        settings, bias = self.settings, self.arrays.get("selection_bias")
        return route(logits, settings.top_k, settings.routing, bias, backend=settings.backend)

    def _shared_expert(self, x: jax.Array, layout: Layout | None) -> jax.Array:
        """In float32. Its matmuls are dense, so XLA's own are the fast ones."""
        settings, arrays = self.settings, self._like(x)
        is_reference = settings.backend == "reference"
        backend = BACKENDS["reference" if is_reference else "xla"]
        mlp = reference.mlp if is_reference else xla.mlp

        def part(x: jax.Array, expert: Experts, narrow: jnp.dtype | None = None) -> jax.Array:
            return mlp(x, expert, Recipe(resolve_activation(settings.activation), narrow=narrow))

        expert = experts_in(arrays, SHARED)
        if layout is None:
            # Staged, so that if lowering splits the tokens, gradients add up before the cast.
            def cast_and_run(_: Backend, rows: jax.Array, expert: Experts) -> jax.Array:
                return part(rows, cast_experts(vary_like(expert, rows), settings.dtype))

            staged = Staged(Target.of(backend.name, x), lambda: backend, cast_and_run)
            y = staged(x.reshape(-1, x.shape[-1]), expert).reshape(x.shape)
        else:
            expert = gather_and_cast(layout, expert, x, settings.dtype, SHARED)
            axes = layout.splits(SHARED + "w_up")[1]
            y = summed_over(axes, part, x, expert) if axes else part(x, expert)
        if settings.use_shared_gate:
            y *= jax.nn.sigmoid(logits_of(x, arrays["shared_w_router"]))
        return y


def _on_shard(settings: Settings, layout: Layout, arrays: Mapping[str, jax.Array]) -> Any:
    return Forward(settings, arrays, layout if settings.parallel is None else None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _call_on_shards(
    settings: Settings,
    layout: Layout,
    return_aux: bool,
    x: jax.Array,
    mask: jax.Array | None,
    routes: Routes | None,
    arrays: Mapping[str, jax.Array],
) -> jax.Array | tuple[jax.Array, Aux]:
    def run(x: jax.Array, is_token: jax.Array, extras: Any, arrays: Any) -> tuple[Any, Any]:
        mask, routes = extras
        forward = _on_shard(settings, layout, arrays)
        y, aux = forward(x, is_token if mask is None else mask, routes, return_aux=True)
        if not return_aux:
            return (y, {}), {}
        totals = dict(vars(aux))
        return (y, {name: totals.pop(name) for name in ("router_logits", "expert_ids")}), totals

    (y, per_token), totals = over_tokens(layout, run, x, (mask, routes), arrays)
    y = shard_like(y, x, last_axis=True)
    return (y, Aux(**per_token, **totals)) if return_aux else y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _route_on_shards(
    settings: Settings, layout: Layout, x: jax.Array, mask: Any, arrays: Mapping[str, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    def run(x: jax.Array, _: jax.Array, mask: Any, arrays: Any) -> tuple[Any, Any]:
        return _on_shard(settings, layout, arrays).route(x, mask), ()

    return over_tokens(layout, run, x, mask, arrays)[0]


def _only_tokens(mask: jax.Array | None, array: jax.Array, padding: int) -> jax.Array:
    return array if mask is None else jnp.where(mask[..., None], array, padding)


def _checked_routes(routes: Routes, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    if not isinstance(routes, tuple | list) or len(routes) != 2:
        raise TypeError(
            "routes must be a pair (ids, weights), as `route` returns, "
            f"but got a value of type {type(routes).__name__}."
        )
    ids = checks.ids("routes' ids", routes[0], x)
    if routes[1] is None:
        raise TypeError(
            "routes' weights are None, which would weigh every expert by 1 and leave the router "
            "with no gradient. Pass weights, such as those from `route`, or jnp.ones(ids.shape)."
        )
    weights = checks.float32s("routes' weights", routes[1])
    checks.shape("routes' weights", weights, ids.shape, "ids.shape")
    return ids, weights


class Layer(Settings):
    """The methods of both modules."""

    @overload
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        return_aux: Literal[False] = False,
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        return_aux: Literal[True],
    ) -> tuple[jax.Array, Aux]: ...

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        return_aux: bool = False,
    ) -> jax.Array | tuple[jax.Array, Aux]:
        """Maps [..., H] to [..., H].

        Args:
          x: The tokens.
          mask: [...], true for real tokens. The others give zeros and count for nothing.
          routes: (ids, weights), both [..., k], to use in place of the router's.
          return_aux: Whether to return an `Aux` too, with losses and counts.
        """
        return Forward(self, self._arrays())(x, mask, routes, return_aux)

    def route(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """The router's (ids, weights), both [..., k]. Masked tokens get id -1 and weight 0."""
        return Forward(self, self._arrays()).route(x, mask)

    @property
    def experts(self) -> Experts:
        """The routed experts, as `apply_experts` takes them."""
        layout = layout_of(self) if jax.sharding.get_abstract_mesh().manual_axes else None
        if layout and layout.deals_experts:
            raise ValueError(
                "This layer's tensor axis deals out whole experts, which apply_experts would take "
                "for slices inside a shard_map. Call the layer itself."
            )
        return experts_in(self._arrays())

    def _arrays(self) -> dict[str, Any]:
        """The parameters that this layer has, by name."""
        raise NotImplementedError
