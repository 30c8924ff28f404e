"""`route`: checks its arguments, then hands them to a back end."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from moe_jax._backends.base import Backend
from moe_jax._backends.choice import choose_routing_backend
from moe_jax._backends.problem import Problem
from moe_jax._backends.staging import Staged, Target
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.gradients import with_gradient_of
from moe_jax._base.meshes import on_whole_arrays, shard_like
from moe_jax._parallel.layout import Layout
from moe_jax._parallel.tokens import over_tokens
from moe_jax._routing.rule import DEFAULT_RULE, RoutingRule, check_rule, weights_of


@with_standard_promotion
def route(
    logits: ArrayLike,
    top_k: int,
    rule: RoutingRule = DEFAULT_RULE,
    bias: ArrayLike | None = None,
    *,
    backend: str = "auto",
    expert_ids: ArrayLike | None = None,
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

    Returns:
      int32 ids and float32 weights, both [..., top_k].
    """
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
    target = Target.of(backend, logits)
    target.run(choose_routing_backend, backend, Problem(experts))
    if expert_ids is not None:
        ids = checks.int32s("expert_ids", expert_ids)
        checks.shape("expert_ids", ids, (*batch, top_k), "[..., top_k]")
        ids = jnp.where((ids >= 0) & (ids < experts), ids, -1)
        return ids, weights_of(logits, ids, rule, is_expert=ids >= 0)
    if logits.size == 0:
        return jnp.zeros((*batch, top_k), jnp.int32), jnp.zeros((*batch, top_k), jnp.float32)
    if layout := Layout.implied(logits):
        ids, weights = _route_own_tokens(layout, target, int(top_k), rule, logits, bias)
    else:
        run = functools.partial(_route, target, int(top_k), rule)
        ids, weights = on_whole_arrays(run, logits, bias)
    return shard_like(ids, logits), shard_like(weights, logits)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _route_own_tokens(
    layout: Layout, target: Target, top_k: int, rule: RoutingRule, logits: jax.Array, bias: Any
) -> tuple[jax.Array, jax.Array]:
    def run(logits: jax.Array, _: jax.Array, __: None, arrays: Any) -> tuple[Any, None]:
        return _route(target, top_k, rule, logits, arrays["bias"]), None

    return over_tokens(layout, run, logits, None, {"bias": bias})[0]


def _route(
    target: Target, top_k: int, rule: RoutingRule, logits: jax.Array, bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    def on_rows(backend: Backend, rows: jax.Array, bias: jax.Array | None) -> Any:
        checks.rows("tokens × top_k", len(rows) * top_k)
        return backend.route(rows, bias, top_k, rule)

    *batch, experts = logits.shape
    choose = functools.partial(choose_routing_backend, target.backend, Problem(experts))
    staged, rows = Staged(target, choose, on_rows), logits.reshape(-1, experts)
    if target.backend == "reference":  # It checks the gradient below.
        ids, weights = staged(rows, bias)
    else:
        # Once the ids are chosen, the weights are a plain function of the logits.
        ids, weights = staged(*lax.stop_gradient((rows, bias)))
        weights = with_gradient_of(weights, weights_of(rows, ids, rule))
    return ids.reshape(*batch, top_k), weights.reshape(*batch, top_k)
