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
from moe_jax._base.invariance import pinned, sum_in_order
from moe_jax._experts.weights import Experts, adapter_of, whole_sizes
from moe_jax._parallel.config import capacity_of, check_batch_invariant, explanation, has_exchange
from moe_jax._parallel.dispatch import STRATEGIES, choose_strategy
from moe_jax._parallel.dispatch.exchange import Exchange
from moe_jax._parallel.layout import Layout
from moe_jax._parallel.tokens import over_tokens
from moe_jax._parallel.weights import gather, uncast
from moe_jax._quant.array import Matrix, QuantizedArray
from moe_jax._quant.format import WeightFormat, scheme_of
from moe_jax._quant.rounding import RowRounding
from pallas_kernels.contract import vary_like, varying_axes


class OneDevice(Protocol):
    @property
    def compute_format(self) -> WeightFormat | None: ...

    @property
    def batch_invariant(self) -> bool: ...

    def __call__(
        self,
        routed: Routed,
        experts: Experts,
        live_share: float = 1.0,
        most_pairs: int | None = None,
        narrow: jnp.dtype | None = None,
        dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """The pipeline. `Recipe` says what the last four mean."""


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def apply_in_parallel(
    layout: Layout, pipeline: OneDevice, routed: Routed, experts: Experts, dtype: DTypeLike | None
) -> tuple[jax.Array, jax.Array]:
    """The result with the experts cast to `dtype`, and how many pairs all devices dropped."""
    if pipeline.batch_invariant:
        check_batch_invariant(layout.parallel)
    if pipeline.compute_format is not None:
        count = whole_sizes(experts.w_up, layout.manual_shards)["E"]
        is_cut = layout.open(layout.tensor_axes) != layout.tensor_axes
        layout = layout.rounding_to(pipeline.compute_format, count, may_deal=not is_cut)

    def run(
        x: jax.Array, is_token: jax.Array, routes: Any, arrays: Any
    ) -> tuple[jax.Array, jax.Array]:
        ids, weights = routes
        own = Routed(x, jnp.where(is_token[:, None], ids, -1), weights)
        # A compute format rounds the parameters themselves, so they travel as they are.
        travel_as = dtype if pipeline.compute_format is None else None
        whole = gather(layout, dataclasses.replace(experts, **arrays), x, travel_as)
        return _apply_on_shard(layout, pipeline, dtype, own, whole)

    arrays = {name: w for name, w in vars(experts).items() if w is not None}
    return over_tokens(layout, run, routed.x, routed[1:], arrays)


def summed_over(
    axes: tuple[str, ...],
    part: Callable[..., jax.Array],
    x: jax.Array,
    experts: Experts,
    in_order: bool = False,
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
    return _sum(part(wide, experts, None if x.dtype == jnp.float32 else x.dtype), axes, in_order)


def _sum(part: jax.Array, axes: tuple[str, ...], in_order: bool) -> jax.Array:
    """`lax.psum`, whose order depends on where an element lies in the array, unless `in_order`."""
    if not in_order or (devices := lax.axis_size(axes)) <= 2:
        return lax.psum(part, axes)
    # Each device adds up a share of the elements. The `psum` then adds only zeros to those.
    shares = jnp.pad(part.ravel(), (0, -part.size % devices)).reshape(devices, -1)
    own = sum_in_order(lax.all_to_all(shares, axes, 0, 0, tiled=True), 0)
    is_own = jnp.arange(devices)[:, None] == lax.axis_index(axes)
    return lax.psum(jnp.where(is_own, own[None], 0), axes).ravel()[: part.size].reshape(part.shape)


# Without `check_vma`, JAX adds up x's gradients only as they leave the `shard_map`, in x's dtype.
_with_mean_gradient = jax.custom_vjp(lambda _, x: x, nondiff_argnums=(0,))
_with_mean_gradient.defvjp(lambda _, x: (x, None), lambda axes, _, dx: (lax.pmean(dx, axes),))


def _over_tensor_axis(
    layout: Layout,
    pipeline: OneDevice,
    dtype: DTypeLike | None,
    routed: Routed,
    experts: Experts,
    live_share: float,
    most_pairs: int | None,
) -> jax.Array:
    """The parts are added up beside the experts, so that rows travel back in their own dtype."""
    axes, ids, experts = layout.tensor_axes, routed.ids, uncast(experts)
    in_order = pipeline.batch_invariant

    def run(routed: Routed, experts: Experts, share: float, narrow: Any = None) -> jax.Array:
        y = pipeline(routed, experts, share, most_pairs, narrow, dtype)
        return pinned(y) if in_order else y

    if layout.size(axes) == 1:
        return lax.psum(run(routed, experts, live_share), axes)
    if layout.deals_experts:
        first = lax.axis_index(axes) * experts.num_experts
        own = routed._replace(ids=jnp.where(ids >= 0, ids - first, -1))
        y = run(own, experts, live_share / layout.size(axes))
        return _sum(y.astype(jnp.float32), axes, in_order).astype(y.dtype)

    def part(x: jax.Array, experts: Experts, narrow: jnp.dtype | None) -> jax.Array:
        return run(routed._replace(x=x), experts, live_share, narrow)

    return summed_over(axes, part, routed.x, experts, in_order).astype(routed.x.dtype)


def _apply_on_shard(
    layout: Layout, pipeline: OneDevice, dtype: DTypeLike | None, routed: Routed, experts: Experts
) -> tuple[jax.Array, jax.Array]:
    parallel, ranks, tensor = layout.parallel, layout.size(layout.expert_axes), layout.tensor_axes
    per_rank = experts.num_experts * (layout.size(tensor) if layout.deals_experts else 1)
    dropped = jnp.zeros((), jnp.int32)
    if (capacity := capacity_of(parallel, routed.ids.size, ranks * per_rank)) is not None:
        is_late = _places_in_line(routed.ids, ranks * per_rank) >= capacity
        routed = routed._replace(ids=jnp.where(is_late, -1, routed.ids))
        dropped = lax.psum(is_late.sum(dtype=jnp.int32), layout.token_axes)

    work = functools.partial(_over_tensor_axis, layout, pipeline, dtype)
    if not has_exchange(parallel, ranks):
        return work(routed, experts, 1.0, None).astype(routed.x.dtype), dropped
    routed = vary_like(routed, (routed, lax.axis_index(layout.expert_axes)))
    rounding = _rounding_of(experts, pipeline.compute_format)
    exchange = Exchange(
        layout.expert_axes, per_rank, work, rounding, capacity, pipeline.batch_invariant
    )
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


def _rounding_of(experts: Experts, compute_format: WeightFormat | None) -> RowRounding | None:
    """How all the experts round their input to fp8, if they agree on it."""

    def rounding(w: Matrix) -> RowRounding | None:
        if isinstance(w, QuantizedArray) and w.input_scale is None:
            return scheme_of(w.format).round_rows
        return None

    if adapter_of(experts, "w_gate") or adapter_of(experts, "w_up"):  # They read it unrounded.
        return None
    if compute_format is not None:
        return scheme_of(compute_format).round_rows
    found = {rounding(w) for w in (experts.w_gate, experts.w_up) if w is not None}
    return found.pop() if len(found) == 1 else None
