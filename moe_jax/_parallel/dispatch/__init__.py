"""The ways in which tokens travel to their experts' ranks and back, and the choice between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from moe_jax._backends.base import Routed
from moe_jax._parallel.dispatch import (
    all_gather,
    all_to_all,
    direct,
    fitted,
    ragged,
    ragged_collective,
    ring,
)
from moe_jax._parallel.dispatch.direct_transport import check_mesh
from moe_jax._parallel.dispatch.exchange import Exchange, Traffic

_DECODE_TOKENS = 1024  # On all ranks together.


class Strategy(NamedTuple):
    """One way to move tokens.

    Attributes:
      run: Gives for each token the sum of `exchange.work`'s results for it on every rank. It runs
        inside `shard_map`, on each rank's own tokens.
      rows_sent: Gives the rows that a rank sends to the others, from those that are needed, which
        it takes by [sender, receiver].
      returns_sums: Whether results come back in float32.
      check: Raises if it cannot run among these devices, which it takes by [exchange, rank].
      can_be_invariant: Whether it adds a token's results in the order of its choices, wherever the
        token lies.
    """

    run: Callable[[Exchange, Routed, Any], jax.Array]
    rows_sent: Callable[[Traffic, np.ndarray], float] = fitted.rows_sent
    returns_sums: bool = False
    check: Callable[[np.ndarray], None] = lambda devices: None
    can_be_invariant: bool = False


def _live_rows_sent(traffic: Traffic, live_rows: np.ndarray) -> float:
    return (live_rows.sum() - live_rows.trace()) / traffic.ranks


STRATEGIES = {
    "all_to_all": Strategy(all_to_all.run, can_be_invariant=True),
    "ragged": Strategy(
        ragged.run, _live_rows_sent, check=ragged_collective.check_devices, can_be_invariant=True
    ),
    "ring": Strategy(ring.run, can_be_invariant=True),
    "all_gather": Strategy(all_gather.run, all_gather.rows_sent, returns_sums=True),
    "direct": Strategy(direct.at_once, _live_rows_sent, check=check_mesh, can_be_invariant=True),
    "direct_ring": Strategy(direct.peer_by_peer, _live_rows_sent, check=check_mesh),
}


def choose_strategy(name: str, traffic: Traffic) -> tuple[str, str]:
    """Resolves "auto", and gives the reason."""
    if name != "auto":
        return name, "it was asked for by name"
    if traffic.batch_invariant:
        return "all_to_all", "batch invariance needs one order of summation at every size"
    if (tokens := traffic.ranks * traffic.tokens) <= _DECODE_TOKENS:
        return "all_gather", f"with only {tokens} tokens on all ranks, few steps matter most"
    (rows, _), later = fitted.rooms(traffic)
    return "all_to_all", (
        f"a rank is likely to need {traffic.reach * traffic.tokens:,.0f} of another's "
        f"{traffic.tokens:,} tokens, and its buffers hold {rows:,}; "
        + ("further rounds carry any more" if later else "any routing fits")
    )
