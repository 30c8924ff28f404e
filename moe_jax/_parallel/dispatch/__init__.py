"""The ways in which tokens travel to their experts' ranks and back, and the choice between them."""

from typing import Any, Protocol

import jax

from moe_jax._backends.base import Routed
from moe_jax._parallel.dispatch import all_gather, all_to_all, ragged, ring
from moe_jax._parallel.dispatch.exchange import Exchange, reach

_DECODE_TOKENS = 1024  # On all ranks together.
_DENSE_REACH = 0.75


class Strategy(Protocol):
    """A module that moves tokens. It runs inside `shard_map`, on each rank's own tokens."""

    SENDS_PADDING: bool  # Whether every rank gets a row for every token, needed or not.
    RETURNS_SUMS: bool  # Whether results come back in float32.

    def run(self, exchange: Exchange, routed: Routed, experts: Any) -> jax.Array:
        """For each token, the sum of what `exchange.work` gives for it on every rank."""


STRATEGIES: dict[str, Strategy] = {
    "all_to_all": all_to_all,
    "ragged": ragged,
    "ring": ring,
    "all_gather": all_gather,
}


def choose_strategy(name: str, ranks: int, tokens: int, top_k: int, has_capacity: bool) -> str:
    """Resolves "auto", for `tokens` on each rank. docs/parallel.md gives the reasons."""
    if name != "auto":
        return name
    if ranks * tokens <= _DECODE_TOKENS:
        return "all_gather"
    if has_capacity:
        return "all_to_all"
    return "ring" if reach(ranks, top_k) >= _DENSE_REACH else "ragged"
