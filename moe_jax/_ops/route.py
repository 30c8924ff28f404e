"""`route`: checks its arguments, then hands them to a back end."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from moe_jax._backends.base import Backend
from moe_jax._backends.choice import choose_routing_backend
from moe_jax._backends.hopper import Hopper
from moe_jax._backends.problem import Problem
from moe_jax._backends.staging import Staged, Target
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.gradients import with_gradient_of
from moe_jax._base.invariance import in_fixed_chunks
from moe_jax._base.meshes import on_whole_arrays, shard_like
from moe_jax._ops.per_token import CHUNK_ROWS, UNROLLED_CHUNKS
from moe_jax._parallel.layout import Layout
from moe_jax._parallel.tokens import over_tokens
from moe_jax._routing.logits import Projection
from moe_jax._routing.rule import DEFAULT_RULE, RoutingRule, check_rule, weights_of


def route(
    logits: ArrayLike,
    top_k: int,
    rule: RoutingRule = DEFAULT_RULE,
    bias: ArrayLike | None = None,
    *,
    backend: str = "auto",
    expert_ids: ArrayLike | None = None,
    batch_invariant: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Chooses each token's `top_k` experts, best first. Ties go to the lowest id; NaN ranks last.

    >>> ids, weights = route(jnp.log(jnp.array([[1.0, 6.0, 1.0, 2.0]])), top_k=2)
    >>> ids.tolist(), weights.round(2).tolist()
    ([[1, 3]], [[0.75, 0.25]])

    Args:
      logits: [..., E].
      top_k: How many distinct experts a token gets.
      rule: How logits become scores, and scores weights. Its `weight_input` plays no part here:
        pass that to `apply_experts`.
      bias: [E], added to the scores for the choice only. The weights do not see it.
      backend: As for `MoE`.
      expert_ids: Integers [..., top_k], to weigh in place of a choice. One outside [0, E) is no
        expert: it comes back as -1, with weight 0.
      batch_invariant: As for `MoE`.

    Returns:
      int32 ids and float32 weights, both [..., top_k].
    """
    return route_projected(None, logits, top_k, rule, bias, backend, expert_ids, batch_invariant)


@with_standard_promotion
def route_projected(
    projection: Projection | None,
    logits: ArrayLike,
    top_k: int,
    rule: RoutingRule,
    bias: ArrayLike | None,
    backend: str,
    expert_ids: ArrayLike | None,
    batch_invariant: bool,
) -> tuple[jax.Array, jax.Array]:
    """`route`, which may work the logits out anew from their `projection`, in fewer launches."""
    logits = checks.floats("logits", logits).astype(jnp.float32)
    if logits.ndim == 0:
        raise ValueError("logits must have shape [..., E], but got a scalar.")
    *batch, experts = logits.shape
    checks.count("E, the last axis of logits,", experts, most=checks.MAX_EXPERTS)
    checks.instance("rule", rule, RoutingRule)
    check_rule(rule, experts, top_k)
    checks.rows("tokens × top_k", math.prod(batch) * int(top_k))
    if bias is not None:
        bias = checks.float32s("bias", bias)
        checks.shape("bias", bias, (experts,), "[E]")
    checks.flag("batch_invariant", batch_invariant)
    target = Target.of(backend, logits)
    target.run(choose_routing_backend, backend, Problem(experts))
    given = None
    if expert_ids is not None:
        given = checks.int32s("expert_ids", expert_ids)
        checks.shape("expert_ids", given, (*batch, top_k), "[..., top_k]")
        given = jnp.where((given >= 0) & (given < experts), given, -1)
        if not batch_invariant:
            return given, weights_of(logits, given, rule, is_expert=given >= 0)
    if logits.size == 0:
        return jnp.zeros((*batch, top_k), jnp.int32), jnp.zeros((*batch, top_k), jnp.float32)
    router = _Router(target, int(top_k), rule, bool(batch_invariant))
    if layout := Layout.implied(logits):
        ids, weights = _route_own_tokens(layout, router, logits, given, bias)
    else:
        ids, weights = on_whole_arrays(router, logits, given, bias, projection)
    return shard_like(ids, logits), shard_like(weights, logits)


@dataclasses.dataclass(frozen=True)
class _Router:
    """`route` on one device, for checked logits."""

    target: Target
    top_k: int
    rule: RoutingRule
    batch_invariant: bool

    def __call__(
        self, logits: jax.Array, given: Any, bias: Any, projection: Projection | None = None
    ) -> tuple[jax.Array, jax.Array]:
        *batch, experts = logits.shape
        choose = functools.partial(choose_routing_backend, self.target.backend, Problem(experts))
        staged = Staged(self.target, choose, self._on_rows)
        rows = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (logits, given))
        # The reference checks the gradient below.
        if self.target.backend == "reference" and not self.batch_invariant:
            ids, weights = staged(rows, bias)
        else:
            # Once the ids are chosen, the weights are a plain function of the logits.
            ids, weights = self._choose(staged, *lax.stop_gradient((rows, bias, projection)))
            is_expert = None if given is None else ids >= 0
            weights = with_gradient_of(weights, weights_of(rows[0], ids, self.rule, is_expert))
        return ids.reshape(*batch, self.top_k), weights.reshape(*batch, self.top_k)

    def _choose(self, usual: Staged, rows: Any, bias: Any, projection: Projection | None) -> Any:
        """For one token, the gating kernel can add up the projection's terms itself."""
        is_one_kernel = self.target.device.is_hopper and self.rule.margin is None
        if self.batch_invariant or not (is_one_kernel and projection and projection.has_few_terms):
            return usual(rows, bias)

        def short_cut(backend: Backend, with_x: Any, with_parameters: Any) -> Any:
            (rows, x), (bias, *parameters) = with_x, with_parameters
            if len(x) > 1 or not isinstance(backend, Hopper):  # A `vmap` may have added tokens.
                return self._on_rows(backend, rows, bias)
            return backend.route(Projection(x, *parameters).terms(), bias, self.top_k, self.rule)

        def long_way(with_x: Any, with_parameters: Any) -> Any:
            return usual(with_x[0], with_parameters[0])

        staged = Staged(self.target, usual.choose, short_cut, long_way)
        return staged((rows, projection.x.reshape(1, -1)), (bias, projection.w, projection.bias))

    def _on_rows(self, backend: Backend, rows: Any, bias: jax.Array | None) -> Any:
        (logits, given), top_k, rule = rows, self.top_k, self.rule
        checks.rows("tokens × top_k", len(logits) * top_k)
        if not self.batch_invariant:
            return backend.route(logits, bias, top_k, rule)
        if isinstance(backend, Hopper) and rule.margin is None:  # It is all one kernel.
            return backend.route(logits, bias, top_k, rule, given)

        def run(rows: Any, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            # Chosen and given ids are weighed by one program, so that a replay has the same bits.
            logits, ids = rows
            ids = backend.route(logits, bias, top_k, rule)[0] if ids is None else ids
            logits, ids = lax.optimization_barrier((logits, ids))
            return ids, weights_of(logits, ids, rule, is_expert=ids >= 0)

        return in_fixed_chunks(run, rows, bias, CHUNK_ROWS, UNROLLED_CHUNKS)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _route_own_tokens(
    layout: Layout, router: _Router, logits: jax.Array, given: Any, bias: Any
) -> tuple[jax.Array, jax.Array]:
    def run(logits: jax.Array, _: jax.Array, given: Any, arrays: Any) -> tuple[Any, None]:
        return router(logits, given, arrays["bias"]), None

    return over_tokens(layout, run, logits, given, {"bias": bias})[0]
