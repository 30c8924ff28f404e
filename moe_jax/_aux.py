"""What a layer reports beside its output."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from moe_jax._backends.xla import log_scores
from moe_jax._indexing import count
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
    counts = on_whole_arrays(lambda ids: count(ids, experts), ids)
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
