"""The copies that keep a timed program's operands out of L2."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax._base.device import memory_bytes
from moe_jax._tuning import rotation
from tests.support.data import random_experts

EXPERT_BYTES = 3 * 64 * 64 * 2
X = jnp.zeros((1, 64), jnp.bfloat16)
ROUTES = [(np.array([[expert]]), None) for expert in range(8)]


def rotated(monkeypatch, cached_experts, routes=ROUTES, free_bytes=2**40):
    monkeypatch.setattr(rotation, "cache_bytes", lambda: cached_experts * EXPERT_BYTES)
    monkeypatch.setattr(rotation, "free_bytes", lambda: free_bytes)
    experts = random_experts(8)
    copies = rotation.copies_for(rotation.Reads.of_layer(X, routes, experts), (X, experts))
    return rotation.rotate(copies, X, routes, experts)


@pytest.mark.parametrize("cached_experts", [3, 7, 20])
def test_the_calls_read_three_times_the_cache(monkeypatch, cached_experts):
    _, calls = rotated(monkeypatch, cached_experts)
    read = {(ids.item(), experts.w_up.unsafe_buffer_pointer()) for ids, _, experts in calls}
    assert len(read) >= 3 * cached_experts
    assert calls[-1][0] is ROUTES[-1][0]


def test_one_copy_serves_if_the_routings_read_enough_of_it(monkeypatch):
    xs, calls, _ = rotated(monkeypatch, 2)
    assert (len(xs), len(calls)) == (1, 8)


def test_a_rank_with_no_tokens_copies_only_what_memory_allows(monkeypatch):
    elsewhere = [(np.array([[-3, 8]]), None)] * 8
    assert len(rotated(monkeypatch, 2, elsewhere)[0]) == rotation.MAX_COPIES
    assert len(rotated(monkeypatch, 2, elsewhere, free_bytes=4 * 20 * EXPERT_BYTES)[0]) == 3


def test_a_gpu_whose_allocator_keeps_no_count_has_its_own_memory_free(monkeypatch):
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr(jax, "live_arrays", lambda: [X])
    monkeypatch.setattr(rotation, "memory_bytes", lambda _: 1000)
    assert rotation.free_bytes() == 900 - 128


@pytest.mark.gpu
def test_the_driver_gives_a_hopper_cards_memory():
    assert 64e9 < memory_bytes(jax.devices()[0]) < 160e9
