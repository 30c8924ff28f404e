import dataclasses

import numpy as np
import pytest

from benchmarks._problems.layer import Workload
from benchmarks._problems.routings import BUILT_IN, Routing
from tests.benchmarks.conftest import H100

OLMOE = Workload(64, 8, 2048, 1024, "swiglu", "bfloat16")


def test_the_ranks_shares_add_up_to_the_layers_work():
    shares = [OLMOE.share(4, 2, rank) for rank in range(8)]
    assert sum(share.flops(32) for share in shares) == OLMOE.flops(32)
    assert sum(share.flops(4, share.make_routes(4)) for share in shares) == OLMOE.flops(4)
    whole, *parts = (each.active_bytes(each.make_routes(4)) for each in (OLMOE, *shares))
    assert sum(parts) == whole


def test_quantised_bytes_include_the_scales():
    mxfp4 = dataclasses.replace(OLMOE, dtype_name="mxfp4")
    assert mxfp4.active_bytes(mxfp4.make_routes(1)) == 8 * 3 * 2048 * 1024 * 17 / 32


def test_a_memory_bound_time_is_not_scaled():
    flops, nbytes = OLMOE.flops(1), OLMOE.active_bytes(OLMOE.make_routes(1))
    assert H100.clock_scale(flops, nbytes) == 1
    assert H100.microseconds(flops, nbytes) == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize("routing", BUILT_IN)
def test_routings_choose_distinct_experts(routing):
    ids, _ = dataclasses.replace(OLMOE, routing=Routing(routing)).make_routes(1024)[0]
    assert all(len(set(token)) == 8 for token in ids.tolist())
    loads = np.bincount(np.ravel(ids), minlength=64)
    spreads = {"balanced": (1, 1), "uniform": (1.05, 1.5), "skewed": (4, 8), "real": (2.3, 3.4)}
    low, high = spreads[routing]
    assert low <= loads.max() / loads.mean() <= high


def test_weighted_routing_follows_its_weights_and_its_seed():
    weighted = dataclasses.replace(OLMOE, experts=3, top_k=1, routing=Routing("own", (3, 0, 1)))
    first, second, *_ = (np.ravel(ids) for ids, _ in weighted.make_routes(4000))
    assert np.bincount(first) / 4000 == pytest.approx([0.75, 0, 0.25], abs=0.02)
    assert (first != second).any()
    for seed in 0, 1:
        again = np.ravel(dataclasses.replace(weighted, seed=seed).make_routes(4000)[0][0])
        assert (again == first).all() == (seed == 0)
