"""What the fitted buffers send, and what their backward pass repeats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._parallel.dispatch import fitted
from moe_jax._parallel.dispatch.exchange import Traffic
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.meshes import parallel_over

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.mark.parametrize("ranks", [2, 4, 8, 16, 32, 64])
def test_uniform_routing_fits_the_first_round(ranks):
    first, _ = fitted.rooms(Traffic(ranks, 256 // ranks, 4096, 8))
    for sender in range(8):
        owners = random_routes(4096, 256, 8, seed=sender)[0] // (256 // ranks)
        pairs = (owners[..., None] == np.arange(ranks)).sum(1)
        assert (pairs > 0).sum(0).max() <= first.rows <= 1.3 * (pairs > 0).sum(0).mean()
        assert pairs.sum(0).max() <= first.pairs


@pytest.mark.slow
@pytest.mark.parametrize("dispatch", ["auto", "ring", "ragged"])
@pytest.mark.ci_sample("auto")
def test_only_later_rounds_or_a_remat_policy_repeat_the_forward_pass(dispatch, monkeypatch):
    calls = []

    def counted(move):
        """A collective runs on every rank, so a callback beside it counts the rounds."""

        def send(self, how, routed):
            arrived = move(self, how, routed)
            jax.debug.callback(lambda: calls.append(1))
            return arrived

        return send

    monkeypatch.setattr(fitted.Exchange, "send", counted(fitted.Exchange.send))
    jax.clear_caches()
    experts, parallel = (
        random_experts(16, 8, 8, dtype=jnp.float32),
        parallel_over(dispatch, expert=4),
    )
    x, (ids, weights) = normal(0, (2048, 8), jnp.float32), random_routes(2048, 16, 2)

    def loss(x, experts, ids):
        return jnp.square(moe_jax.apply_experts(x, ids, weights, experts, parallel=parallel)).sum()

    def sends(function, ids):
        calls.clear()
        jax.block_until_ready(function(x, experts, ids))
        jax.effects_barrier()
        return len(calls)

    forward, both = jax.jit(loss), jax.jit(jax.grad(loss, (0, 1)))
    once = sends(forward, ids)
    assert sends(both, ids) == once > 0
    assert sends(jax.jit(jax.value_and_grad(jax.checkpoint(loss))), ids) == 2 * once
    late = sends(forward, ids % 4) - once
    assert sends(both, ids % 4) == once + 2 * late > once
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("dispatch", ["all_to_all", "ring", "ragged"])
def test_pairs_can_overflow_where_rows_do_not(dispatch):
    """Of each rank's 512 tokens, half go to rank 0 with all four choices."""
    first, _ = fitted.rooms(Traffic(4, 4, 512, 4))
    assert first.pairs / 4 < 256 <= first.rows
    ids = np.where(np.arange(2048)[:, None] % 2 == 0, np.arange(4, dtype=np.int32), -1)
    experts, x = random_experts(16, 8, 8, dtype=jnp.float32), normal(0, (2048, 8), jnp.float32)
    y = moe_jax.apply_experts(x, ids, None, experts, parallel=parallel_over(dispatch, expert=4))
    assert_close(y, moe_jax.apply_experts(x, ids, None, experts, backend="reference"), 1e-5)
