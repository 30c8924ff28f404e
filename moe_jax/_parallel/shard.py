"""`apply_experts` over a mesh: the one-device pipeline, with collectives around it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from moe_jax._backends.base import Routed
from moe_jax._experts.weights import AXES, MATRICES, Experts, cast_experts, whole_sizes
from moe_jax._parallel.dispatch import STRATEGIES, choose_strategy
from moe_jax._parallel.dispatch.exchange import Exchange
from moe_jax._parallel.layout import Layout, each_split
from moe_jax._parallel.tokens import over_tokens
from moe_jax._quant.array import Matrix, QuantizedArray, format_of, is_quantized
from moe_jax._quant.format import scheme_of
from moe_jax._quant.rounding import RowRounding
from pallas_kernels.contract import vary_like

# The one-device pipeline. The last argument is the share of the pairs that is likely to be live.
type Pipeline = Callable[[Routed, Experts, float], jax.Array]


def apply_in_parallel(
    layout: Layout, pipeline: Pipeline, routed: Routed, experts: Experts, dtype: DTypeLike | None
) -> tuple[jax.Array, jax.Array]:
    """The result with the experts cast to `dtype`, and how many pairs all devices dropped."""
    arrays = {name: w for name in AXES if (w := getattr(experts, name)) is not None}
    for name in arrays.keys() & MATRICES:
        layout.check(whole_sizes(experts.w_up, layout.manual_shards), format_of(arrays[name]))

    def run(
        x: jax.Array, is_token: jax.Array, routes: Any, arrays: Any
    ) -> tuple[jax.Array, jax.Array]:
        ids, weights = routes
        own = Routed(x, jnp.where(is_token[:, None], ids, -1), weights)
        whole = _gather_and_cast(layout, dataclasses.replace(experts, **arrays), x, dtype)
        return _apply_on_shard(layout, pipeline, own, whole)

    return over_tokens(layout, run, routed.x, routed[1:], arrays)


def _gather_and_cast(
    layout: Layout, experts: Experts, x: jax.Array, dtype: DTypeLike | None
) -> Experts:
    """Weights travel after the cast, and their gradients are added up before it."""
    if dtype is None or is_quantized(experts.w_up):
        return cast_experts(vary_like(_gather_fsdp(layout, experts), x), dtype)

    @jax.custom_jvp
    def prepare(experts: Experts) -> Experts:
        return _gather_fsdp(layout, cast_experts(experts, dtype))

    @prepare.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Experts, Experts]:
        return prepare(*primals), cast_experts(_gather_fsdp(layout, *tangents), dtype)

    return prepare(vary_like(experts, x))


def _gather_fsdp(layout: Layout, experts: Experts) -> Experts:
    def only_fsdp(axes: tuple[str, ...]) -> tuple[str, ...]:
        return axes if axes == layout.axes("fsdp_axis") else ()

    def gather(array: jax.Array, dimension: int, axes: str) -> jax.Array:
        return lax.all_gather(array, axes, axis=dimension, tiled=True)

    matrices = {name: w for name in MATRICES if (w := getattr(experts, name)) is not None}
    specs = {name: layout.specs(name, w, only_fsdp) for name, w in matrices.items()}
    return dataclasses.replace(experts, **each_split(gather, matrices, specs))


def _apply_on_shard(
    layout: Layout, pipeline: Pipeline, routed: Routed, experts: Experts
) -> tuple[jax.Array, jax.Array]:
    parallel, ranks = layout.parallel, layout.size(layout.expert_axes)
    count, dropped, most_rows = experts.num_experts * ranks, jnp.zeros((), jnp.int32), None
    if parallel.capacity_factor is not None:
        capacity = math.ceil(parallel.capacity_factor * routed.ids.size / count)
        is_late = _places_in_line(routed.ids, count) >= min(capacity, routed.ids.size)
        routed = routed._replace(ids=jnp.where(is_late, -1, routed.ids))
        dropped = lax.psum(is_late.sum(dtype=jnp.int32), layout.token_axes)
        most_rows = capacity * experts.num_experts
    if experts.b_down is not None and layout.tensor_axes:  # The sum below must count it once.
        b_down = jnp.where(lax.axis_index(layout.tensor_axes) == 0, experts.b_down, 0)
        experts = dataclasses.replace(experts, b_down=b_down)

    routed, experts = vary_like((routed, experts), (routed, experts))
    if not layout.expert_axes or (ranks == 1 and parallel.dispatch == "auto"):
        y = pipeline(routed, experts, 1.0)
    else:
        exchange = Exchange(
            layout.expert_axes, experts.num_experts, pipeline, _rounding_of(experts), most_rows
        )
        tokens, top_k = routed.ids.shape
        name = choose_strategy(parallel.dispatch, ranks, tokens, top_k, most_rows is not None)
        y = STRATEGIES[name].run(exchange, routed, experts)
    return lax.psum(y.astype(jnp.float32), layout.tensor_axes).astype(routed.x.dtype), dropped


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
