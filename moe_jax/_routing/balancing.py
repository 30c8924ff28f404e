"""Keeping the experts evenly loaded: the losses and counts, and the selection bias's update."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.indexing import count
from moe_jax._base.meshes import on_whole_arrays
from moe_jax._routing.rule import RoutingRule, log_scores

_FEW_EXPERTS = 512  # A GPU's atomic additions to so few counters would queue up.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Aux:
    """Losses and counts over the tokens that are not masked. With no such token, all are zero.

    Attributes:
      load_balance_loss: The Switch loss, E · Σₑ fₑ · Pₑ. fₑ is expert e's share of all
        (token, choice) pairs and Pₑ its mean share of a token's scores, so even routing gives 1.
      z_loss: The mean of logsumexp(logits)².
      tokens_per_expert: int32 [E], dropped pairs included.
      dropped: int32. Pairs that an expert had no room for: zero with no `capacity_factor`.
      router_logits: [..., E], zero for masked tokens.
      expert_ids: int32 [..., k], -1 for masked tokens.
    """

    load_balance_loss: jax.Array
    z_loss: jax.Array
    tokens_per_expert: jax.Array
    dropped: jax.Array
    router_logits: jax.Array
    expert_ids: jax.Array


def measure(
    logits: jax.Array,
    ids: jax.Array,
    mask: jax.Array | None,
    rule: RoutingRule,
    dropped: jax.Array,
    axes: tuple[str, ...] = (),
) -> Aux:
    """`ids` are already -1 where `mask` is False. Sums also run over the manual mesh `axes`."""
    experts = logits.shape[-1]
    is_token = jnp.ones_like(logits[..., 0], bool) if mask is None else mask
    logits = jnp.where(is_token[..., None], logits, 0)
    rows, token_axes = logits.astype(jnp.float32), tuple(range(is_token.ndim))
    token_share = is_token.astype(jnp.float32) / jnp.maximum(lax.psum(is_token.sum(), axes), 1)

    importance = (token_share[..., None] * jax.nn.softmax(log_scores(rows, rule))).sum(token_axes)
    z_loss = (token_share * jnp.square(jax.nn.logsumexp(rows, axis=-1))).sum()
    counts = on_whole_arrays(lambda ids: _pairs_per_expert(ids, experts), ids)
    counts, importance, z_loss = (lax.psum(part, axes) for part in (counts, importance, z_loss))
    load = counts.astype(jnp.float32) / jnp.maximum(counts.sum(), 1)
    return Aux(
        load_balance_loss=experts * (load * importance).sum(),
        z_loss=z_loss,
        tokens_per_expert=counts,
        dropped=dropped,
        router_logits=logits,
        expert_ids=ids,
    )


def _pairs_per_expert(ids: jax.Array, experts: int) -> jax.Array:
    if experts > _FEW_EXPERTS:
        return count(ids, experts)
    return (ids.reshape(-1, 1) == jnp.arange(experts)).sum(0, dtype=jnp.int32)


@with_standard_promotion
def update_selection_bias(
    bias: ArrayLike, tokens_per_expert: ArrayLike, rate: ArrayLike = 1e-3
) -> jax.Array:
    """DeepSeek-V3's step: an expert's bias rises if its load is below the mean, and falls if above.

    >>> update_selection_bias(jnp.zeros(3), jnp.array([9, 4, 2]), rate=0.5).tolist()
    [-0.5, 0.5, 0.5]

    Args:
      bias: [..., E], as in a layer's `selection_bias`. Leading axes are stacked layers.
      tokens_per_expert: Integers [..., E], as in `Aux`, summed over the step's whole batch.
        Each counts up to 2³¹ − 1.
      rate: The size of the step, a scalar.

    Returns:
      The new bias, in float32.
    """
    bias = checks.float32s("bias", bias)
    loads = checks.int32s("tokens_per_expert", tokens_per_expert)
    if bias.ndim == 0:
        raise ValueError("bias must have shape [..., E], but got a scalar.")
    checks.shape("tokens_per_expert", loads, bias.shape, "bias.shape")
    rate = checks.array("rate", rate)
    checks.rank("rate", rate, 0, "[]")
    # In integers, since float32 cannot tell large loads apart; divided first, to stay in range.
    shares, rests = jnp.divmod(loads, bias.shape[-1])
    carry, rest = jnp.divmod(rests.sum(-1, jnp.uint32, keepdims=True), bias.shape[-1])
    mean = shares.sum(-1, keepdims=True) + carry.astype(jnp.int32)
    direction = jnp.where((loads == mean) & (rest > 0), 1, jnp.sign(mean - loads))
    return bias + rate.astype(jnp.float32) * direction.astype(jnp.float32)
