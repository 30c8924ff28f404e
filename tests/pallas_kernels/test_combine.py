import numpy as np
import pytest

from tests.support.data import assert_close, normal
from tests.support.targets import kernels_of, on_kernels


@on_kernels
@pytest.mark.parametrize(("top_k", "width"), [(1, 64), (8, 1088), (19, 2880)])
def test_sums_each_tokens_rows(backend, top_k, width):
    rng, rows = np.random.default_rng(0), normal(0, (9, width))
    picks = rng.integers(-1, 9, (5, top_k), np.int32)
    weights = rng.random((5, top_k), np.float32)
    terms = np.asarray(rows, np.float64)[picks] * (weights * (picks >= 0))[..., None]
    assert_close(kernels_of(backend).combine(rows, picks, weights, rows.dtype), terms.sum(1))
