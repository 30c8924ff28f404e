import contextlib
import functools
import types

import jax
import numpy as np
import pytest

from moe_jax._parallel.dispatch.ragged_collective import check_devices, ragged_all_to_all
from tests.support.meshes import make_mesh


def exchange(ranks):
    def on_one_rank(*arrays):
        return ragged_all_to_all(*(array[0] for array in arrays), ("expert",))[None]

    specs = dict.fromkeys(["in_specs", "out_specs"], jax.P("expert"))
    return jax.jit(jax.shard_map(on_one_rank, mesh=make_mesh(expert=ranks), **specs))


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_each_run_arrives_whole_whatever_its_length(ranks):
    rng, longest, run = np.random.default_rng(ranks), 300, exchange(ranks)
    rows = np.arange(ranks * ranks * longest, dtype=np.int32).reshape(ranks, -1, 1)
    draw = functools.partial(rng.choice, [0, 1, 15, 17, 43, 128, 129, longest], (ranks, ranks))
    for sizes in *(draw() for _ in range(10)), np.full((ranks, ranks), longest):
        starts, targets = (sizes.cumsum(axis) - sizes for axis in (1, 0))  # [sender, receiver]
        into, expected = np.full_like(rows, -1), np.full_like(rows, -1)
        for (sender, receiver), size in np.ndenumerate(sizes):
            start, target = starts[sender, receiver], targets[sender, receiver]
            expected[receiver, target : target + size] = rows[sender, start : start + size]
        np.testing.assert_array_equal(run(rows, into, starts, sizes, targets, sizes.T), expected)


def test_a_hosts_gpus_send_enough_slices_to_fill_the_card():
    rows, sizes = np.zeros((4, 64, 8), np.float32), np.ones((4, 4), np.int32)
    traced = exchange(4).trace(rows, rows, sizes, sizes, sizes, sizes)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (call,) = (line for line in text.splitlines() if "custom_call @ragged_all_to_all" in line)
    assert call.count("tensor<128xi32>") == 4


@pytest.mark.parametrize(
    ("processes", "hosts", "is_refused"),
    [
        ([0, 0], [0, 0], False),
        ([0, 1], [0, 0], jax.__version_info__ < (0, 12)),
        ([0, 1], [0, 1], True),
    ],
)
def test_gpus_that_xla_cannot_serve_are_refused(processes, hosts, is_refused):
    gpus = [
        types.SimpleNamespace(platform="gpu", process_index=process, slice_index=host)
        for process, host in zip(processes, hosts, strict=True)
    ]
    with pytest.raises(ValueError, match="needs") if is_refused else contextlib.nullcontext():
        check_devices(np.array([gpus]))
    check_devices(np.array([gpus]).T)  # No exchange leaves its own device.
