"""`apply_experts` over a mesh: the one-device pipeline, with collectives around it."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from moe_jax._backends.base import Backend, Routed
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.staging import Staged, Target
from moe_jax._base.gradients import with_gradient_of
from moe_jax._experts.weights import MATRICES, Experts, cast_experts
from moe_jax._parallel.config import capacity_of, explanation, has_exchange
from moe_jax._parallel.dispatch import STRATEGIES, choose_strategy
from moe_jax._parallel.dispatch.exchange import Exchange
from moe_jax._parallel.layout import Layout, each_split
from moe_jax._parallel.tokens import over_tokens
from moe_jax._quant.array import Matrix, QuantizedArray, is_quantized
from moe_jax._quant.format import scheme_of
from moe_jax._quant.rounding import RowRounding
from pallas_kernels.contract import vary_like, varying_axes


class OneDevice(Protocol):
    def __call__(
        self,
        routed: Routed,
        experts: Experts,
        live_share: float = 1.0,
        most_pairs: int | None = None,
        narrow: jnp.dtype | None = None,
    ) -> jax.Array:
        """The pipeline. `Recipe` says what the last three mean."""


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def apply_in_parallel(
    layout: Layout, pipeline: OneDevice, routed: Routed, experts: Experts, dtype: DTypeLike | None
) -> tuple[jax.Array, jax.Array]:
    """The result with the experts cast to `dtype`, and how many pairs all devices dropped."""

    def run(
        x: jax.Array, is_token: jax.Array, routes: Any, arrays: Any
    ) -> tuple[jax.Array, jax.Array]:
        ids, weights = routes
        own = Routed(x, jnp.where(is_token[:, None], ids, -1), weights)
        whole = gather_and_cast(layout, dataclasses.replace(experts, **arrays), x, dtype)
        return _apply_on_shard(layout, pipeline, own, whole)

    arrays = {name: w for name, w in vars(experts).items() if w is not None}
    return over_tokens(layout, run, routed.x, routed[1:], arrays)


def gather_and_cast(
    layout: Layout, experts: Experts, x: jax.Array, dtype: DTypeLike | None, prefix: str = ""
) -> Experts:
    """Weights travel after the cast, and their gradients are added up before it."""

    def only_fsdp(axes: tuple[str, ...]) -> tuple[str, ...]:
        return axes if axes == layout.axes("fsdp_axis") else ()

    def gather_axis(array: jax.Array, dimension: int, axes: str) -> jax.Array:
        return lax.all_gather(array, axes, axis=dimension, tiled=True)

    def gather(experts: Experts) -> Experts:
        matrices = {name: w for name in MATRICES if (w := getattr(experts, name)) is not None}
        specs = {name: layout.specs(prefix + name, w, only_fsdp) for name, w in matrices.items()}
        return dataclasses.replace(experts, **each_split(gather_axis, matrices, specs))

    if dtype is None or is_quantized(experts.w_up):
        return cast_experts(vary_like(gather(experts), x), dtype)
    experts = vary_like(experts, x)
    travelled, stand_in = gather(cast_experts(experts, dtype)), cast_experts(gather(experts), dtype)
    return jax.tree.map(with_gradient_of, lax.stop_gradient(travelled), stand_in)


def summed_over(
    axes: tuple[str, ...], part: Callable[..., jax.Array], x: jax.Array, experts: Experts
) -> jax.Array:
    """The float32 sum of `part(x, experts, narrow)` over devices that each hold a slice of I.

    Parts may cancel, so neither they nor those of x's gradient are rounded before their sum.
    """
    index = lax.axis_index(axes)
    if experts.b_down is not None:  # The sum must count it once.
        experts = dataclasses.replace(experts, b_down=jnp.where(index == 0, experts.b_down, 0))
    wide = vary_like(x.astype(jnp.float32), index)
    if not varying_axes(index):
        wide = _with_mean_gradient(axes, wide)
    return lax.psum(part(wide, experts, None if x.dtype == jnp.float32 else x.dtype), axes)


# Without `check_vma`, JAX adds up x's gradients only as they leave the `shard_map`, in x's dtype.
_with_mean_gradient = jax.custom_vjp(lambda _, x: x, nondiff_argnums=(0,))
_with_mean_gradient.defvjp(lambda _, x: (x, None), lambda axes, _, dx: (lax.pmean(dx, axes),))


def _over_tensor_axis(
    layout: Layout,
    pipeline: OneDevice,
    routed: Routed,
    experts: Experts,
    live_share: float,
    most_pairs: int | None,
) -> jax.Array:
    """The parts are added up beside the experts, so that rows travel back in their own dtype."""
    axes, ids = layout.tensor_axes, routed.ids
    if layout.size(axes) == 1:
        return lax.psum(pipeline(routed, experts, live_share, most_pairs), axes)
    if layout.deals_experts:
        first = lax.axis_index(axes) * experts.num_experts
        own = routed._replace(ids=jnp.where(ids >= 0, ids - first, -1))
        y = pipeline(own, experts, live_share / layout.size(axes), most_pairs)
        return lax.psum(y.astype(jnp.float32), axes).astype(y.dtype)

    def part(x: jax.Array, experts: Experts, narrow: jnp.dtype | None) -> jax.Array:
        return pipeline(routed._replace(x=x), experts, live_share, most_pairs, narrow)

    return summed_over(axes, part, routed.x, experts).astype(routed.x.dtype)


def _apply_on_shard(
    layout: Layout, pipeline: OneDevice, routed: Routed, experts: Experts
) -> tuple[jax.Array, jax.Array]:
    parallel, ranks, tensor = layout.parallel, layout.size(layout.expert_axes), layout.tensor_axes
    per_rank = experts.num_experts * (layout.size(tensor) if layout.deals_experts else 1)
    dropped = jnp.zeros((), jnp.int32)
    if (capacity := capacity_of(parallel, routed.ids.size, ranks * per_rank)) is not None:
        is_late = _places_in_line(routed.ids, ranks * per_rank) >= capacity
        routed = routed._replace(ids=jnp.where(is_late, -1, routed.ids))
        dropped = lax.psum(is_late.sum(dtype=jnp.int32), layout.token_axes)

    work = functools.partial(_over_tensor_axis, layout, pipeline)
    if not has_exchange(parallel, ranks):
        return work(routed, experts, 1.0, None).astype(routed.x.dtype), dropped
    routed = vary_like(routed, (routed, lax.axis_index(layout.expert_axes)))
    exchange = Exchange(layout.expert_axes, per_rank, work, _rounding_of(experts), capacity)
    traffic = exchange.traffic(routed)
    logging.getLogger("moe_jax").info(explanation(parallel, traffic))
    strategy = STRATEGIES[choose_strategy(parallel.dispatch, traffic)[0]]
    strategy.check(layout.expert_groups())

    def run(_: Backend, rows: Routed, experts: Experts) -> jax.Array:
        elements = len(rows.x) // traffic.tokens  # Each had a capacity of its own.
        folded = dataclasses.replace(exchange, capacity=capacity and capacity * elements)
        return strategy.run(folded, rows, experts)

    # `vmap` must fold its axis in out here, or it would map the strategies' backward passes.
    staged = Staged(Target.of("xla", mesh=layout.mesh), lambda: BACKENDS["xla"], run)
    y = staged(routed, vary_like(experts, routed))
    if varying_axes(y) & set(tensor):  # The tokens were equal along it, but not typed so.
        y = lax.psum(jnp.where(lax.axis_index(tensor) == 0, y, 0), tensor)
    return y.astype(routed.x.dtype), dropped


def _places_in_line(ids: jax.Array, experts: int) -> jax.Array:
    """How many earlier pairs chose the same expert; -1 for a pair with none."""
    keys, pairs = ids.ravel(), jnp.arange(ids.size, dtype=jnp.int32)
    sorted_keys, order = lax.sort_key_val(keys, pairs)
    starts = lax.cummax(jnp.where(sorted_keys != jnp.roll(sorted_keys, 1), pairs, 0))
    places = jnp.zeros_like(keys).at[order].set(pairs - starts).reshape(ids.shape)
    return jnp.where((ids >= 0) & (ids < experts), places, -1)


def _rounding_of(experts: Experts) -> RowRounding | None:
    """How all the experts round their input to fp8, if they agree on it."""

    def rounding(w: Matrix) -> RowRounding | None:
        if isinstance(w, QuantizedArray) and w.input_scale is None:
            return scheme_of(w.format).round_rows
        return None

    found = {rounding(w) for w in (experts.w_gate, experts.w_up) if w is not None}
    return found.pop() if len(found) == 1 else None
