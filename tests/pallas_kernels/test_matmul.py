import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._base.device import current_device
from pallas_kernels.contract import Operands, table_from_sizes
from pallas_kernels.hopper.matmul.kernel import tiled_matmul
from pallas_kernels.hopper.matmul.tactic import HopperTactic
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.races import interpreted_without_a_race
from tests.support.tactics import FORMS, TACTICS
from tests.support.targets import CARD, on


def check(tactic, matrices, sizes, depth, columns):
    """Two matrices gather their rows, as in the up projection; one does not, as in the down."""
    tile_counts = [-(-size // tactic.tile_rows) for size in sizes]
    starts = np.cumsum([0, *tile_counts]) * tactic.tile_rows
    rows = np.concatenate([start + np.arange(n) for start, n in zip(starts, sizes, strict=False)])
    table = table_from_sizes(jnp.array(sizes), sum(sizes), tactic.tile_rows)
    padded_rows = len(table.expert) * tactic.tile_rows
    x = normal(0, (sum(sizes), depth))
    weights = tuple(normal(i, (len(sizes), depth, columns), scale=depth**-0.5) for i in (1, 2))
    biases = tuple(normal(i, (len(sizes), columns)) for i in (3, 4))

    operands = Operands(x, weights[:matrices], table, biases[:matrices])
    if matrices == 2:  # Padding holds rubbish, which must do no harm.
        gather = np.full(padded_rows, 2**31 - 1, np.int32)
        gather[rows] = np.arange(len(x))[::-1]
        operands = operands._replace(x=x[::-1], gather=gather)
    else:
        operands = operands._replace(
            x=jnp.full((padded_rows, depth), jnp.nan, x.dtype).at[rows].set(x)
        )
    activation = jnp.subtract if matrices == 2 else None
    y = tiled_matmul(operands, tactic=tactic, gpu=current_device().gpu, activation=activation)

    products = [
        moe_jax.grouped_matmul(x, w, np.array(sizes), None, jnp.float32, backend="reference")
        + np.repeat(np.asarray(b, np.float32), sizes, axis=0)
        for w, b in zip(weights, biases, strict=True)
    ]
    assert_close(
        np.asarray(y.values)[rows], products[0] - products[1] if matrices == 2 else products[0]
    )


@on(CARD)
@pytest.mark.parametrize(("matrices", "tactic"), TACTICS, ids=str)
def test_every_tactic(backend, matrices, tactic):
    check(tactic, matrices, [5000, 0, 1, 128, 161], depth=1088, columns=832)


@pytest.mark.parametrize(("matrices", "tactic"), FORMS, ids=str)
def test_every_form_wraps_its_ring_without_a_race(matrices, tactic):
    tactic = dataclasses.replace(tactic, stages=3, band_tiles=2)
    with interpreted_without_a_race():
        check(tactic, matrices, [2 * tactic.tile_rows + 1, 0, 3], 128, tactic.tile_columns + 64)


@on("interpreted", CARD)
def test_chunks_held_over_go_out_during_the_next_tile(backend):
    """Six steps: three chunks are due during them, and one after. Each block has several tiles."""
    tiles = 2 * current_device().gpu.sms
    tactic = HopperTactic(128, 256, stages=3, consumers=2, swap=False)
    check(tactic, 1, [64 * tiles - 5, 0, 3], depth=384, columns=320)


@pytest.mark.parametrize("split_k", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_split_reuses_its_buffers_without_a_race(split_k):
    tactic = HopperTactic(16, 64, stages=3, consumers=1, swap=True, split_k=split_k)
    with interpreted_without_a_race():
        check(tactic, 2, [17, 0, 3], 64 * split_k, 64)


@pytest.mark.slow
def test_the_activation_gradient_rewrites_its_stages_without_a_race():
    def total(x, backend):
        return moe_jax.apply_experts(x, *random_routes(5, 1, 1), experts, backend=backend).sum()

    x, experts = normal(0, (5, 64)), random_experts(1, 64, 256)
    with interpreted_without_a_race():
        dx = jax.grad(total)(x, "hopper")
    assert_close(dx, jax.grad(total)(x.astype(jnp.float32), "reference"), 1e-2)


def test_routing_sorting_and_combining_have_no_race():
    with interpreted_without_a_race():
        moe_jax.route(normal(0, (6, 4)), 2, backend="hopper")[0].block_until_ready()
        operands = normal(0, (70, 64)), *random_routes(70, 4, 2), random_experts(4)
        moe_jax.apply_experts(*operands, backend="hopper").block_until_ready()


def test_a_tactic_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match="multiple of 16 rows"):
        HopperTactic(tile_rows=24, tile_columns=64, stages=4, consumers=1, swap=True)
