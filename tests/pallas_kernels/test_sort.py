import numpy as np
import pytest

from pallas_kernels.contract import table_from_sizes
from tests.support.targets import CARD, TRITON, TRITON_CARD, kernels_of, on, on_kernels


def check(backend, ids, experts, tile_rows):
    table, token_of_row, row_of_pair = kernels_of(backend).sort_by_expert(
        ids.astype(np.int32), experts=experts, tile_rows=tile_rows
    )
    expected_rows, entries = np.full(ids.size, -1), []
    for expert in range(experts):
        (pairs,) = np.nonzero(ids.ravel() == expert)
        expected_rows[pairs] = len(entries) * tile_rows + np.arange(len(pairs))
        entries += [(expert, len(entries), len(pairs))] * -(-len(pairs) // tile_rows)

    np.testing.assert_array_equal(np.ravel(row_of_pair), expected_rows)
    (live,) = np.nonzero(expected_rows >= 0)
    np.testing.assert_array_equal(
        np.asarray(token_of_row)[expected_rows[live]], live // ids.shape[1]
    )
    sizes = np.bincount(ids.ravel()[live], minlength=experts).astype(np.int32)
    for built in (table, table_from_sizes(sizes, ids.size, tile_rows)):
        assert built.live_tiles.tolist() == [len(entries)]
        columns = (np.asarray(field)[: len(entries)].tolist() for field in built[1:])
        assert list(zip(*columns, strict=True)) == entries


@on_kernels
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "tile_rows"),
    [(1, 1, 1, 16), (43, 3, 130, 16), pytest.param(700, 3, 5, 48, marks=pytest.mark.slow)],
)
def test_is_stable_and_builds_the_table(backend, tokens, top_k, experts, tile_rows):
    check(
        backend,
        np.random.default_rng(0).integers(-1, experts + 1, (tokens, top_k)),
        experts,
        tile_rows,
    )


@on(*TRITON)
@pytest.mark.parametrize("experts", [3, 200])
def test_enough_pairs_to_be_counted_in_a_launch_of_their_own(backend, experts):
    check(backend, np.random.default_rng(0).integers(-1, experts + 1, (1500, 3)), experts, 32)


@on(CARD, TRITON_CARD)
@pytest.mark.parametrize(("tokens", "experts"), [(8192, 64), (81_921, 1024), (5000, 2)])
def test_many_pairs(backend, tokens, experts):
    rng = np.random.default_rng(0)
    check(backend, rng.integers(-1, experts + 1, (tokens, 8)), experts, 128)
    check(backend, np.full((tokens, 8), experts - 1), experts, 128)
    check(backend, rng.zipf(1.5, (tokens, 8)).clip(max=10**6) - 1, experts, 128)
