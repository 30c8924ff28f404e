"""`route`: checks its arguments, then hands them to a back end."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from moe_jax._backends.base import Backend
from moe_jax._backends.choice import choose_routing_backend
from moe_jax._backends.problem import Problem
from moe_jax._backends.staging import Staged, Target
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.meshes import on_whole_arrays, shard_like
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
    choose = functools.partial(choose_routing_backend, backend, Problem(experts))
    target.run(choose)
    shape = (*batch, top_k)
    if expert_ids is not None:
        expert_ids = checks.int32s("expert_ids", expert_ids)
        checks.shape("expert_ids", expert_ids, shape, "[..., top_k]")
        return _weigh(logits, expert_ids, rule)
    if logits.size == 0:
        return jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)

    def on_rows(backend: Backend, rows: jax.Array, bias: jax.Array | None) -> Any:
        checks.rows("tokens × top_k", len(rows) * int(top_k))
        return backend.route(rows, bias, int(top_k), rule)

    def run(logits: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        ids, weights = Staged(target, choose, on_rows)(logits.reshape(-1, experts), bias)
        return ids.reshape(shape), weights.reshape(shape)

    ids, weights = on_whole_arrays(run, logits, bias)
    return shard_like(ids, logits), shard_like(weights, logits)


def _weigh(logits: jax.Array, ids: jax.Array, rule: RoutingRule) -> tuple[jax.Array, jax.Array]:
    is_expert = (ids >= 0) & (ids < logits.shape[-1])
    ids = jnp.where(is_expert, ids, -1)
    return ids, weights_of(logits, ids, rule, is_expert)
