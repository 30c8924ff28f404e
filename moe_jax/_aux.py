"""What a layer reports beside its output."""

import dataclasses

import jax
import jax.numpy as jnp

from moe_jax._backends.xla import log_scores
from moe_jax._meshes import on_whole_arrays
from moe_jax._rule import RoutingRule


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Aux:
    """Losses and counts over the tokens that are not masked. With no such token, all are zero.

    Attributes:
      load_balance_loss: The Switch loss, E · Σₑ fₑ · Pₑ. fₑ is expert e's share of all
        (token, choice) pairs and Pₑ its mean share of a token's scores, so even routing gives 1.
      z_loss: The mean of logsumexp(logits)².
      tokens_per_expert: int32 [E].
      dropped: int32. Pairs that an expert had no room for: zero, as experts take any number.
      router_logits: [..., E], zero for masked tokens.
      expert_ids: int32 [..., k], -1 for masked tokens.
    """

    load_balance_loss: jax.Array
    z_loss: jax.Array
    tokens_per_expert: jax.Array
    dropped: jax.Array
    router_logits: jax.Array
    expert_ids: jax.Array


def measure(logits: jax.Array, ids: jax.Array, mask: jax.Array | None, rule: RoutingRule) -> Aux:
    """`ids` are already -1 where `mask` is False."""
    experts = logits.shape[-1]
    is_token = jnp.ones(logits.shape[:-1], bool) if mask is None else mask
    logits = jnp.where(is_token[..., None], logits, 0)
    rows, token_axes = logits.astype(jnp.float32), tuple(range(is_token.ndim))
    token_share = is_token.astype(jnp.float32) / jnp.maximum(is_token.sum(), 1)

    def count(ids: jax.Array) -> jax.Array:
        counters = jnp.zeros(experts, jnp.int32).at[ids]
        return counters.add(1, mode="drop", wrap_negative_indices=False)

    counts = on_whole_arrays(count, ids)
    load = counts.astype(jnp.float32) / jnp.maximum(counts.sum(), 1)
    importance = (token_share[..., None] * jax.nn.softmax(log_scores(rows, rule))).sum(token_axes)
    return Aux(
        load_balance_loss=experts * (load * importance).sum(),
        z_loss=(token_share * jnp.square(jax.nn.logsumexp(rows, axis=-1))).sum(),
        tokens_per_expert=counts,
        dropped=jnp.zeros((), jnp.int32),
        router_logits=logits,
        expert_ids=ids,
    )
