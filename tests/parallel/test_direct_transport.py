import contextlib
import types

import jax
import numpy as np
import pytest

from moe_jax._parallel.dispatch.direct_transport import check_mesh
from tests.support.targets import assume_h100


@pytest.mark.parametrize(
    ("ids", "processes", "hosts", "refusal"),
    [
        ([0, 1], [0, 0], [0, 0], None),
        ([0, 1], [0, 1], [0, 0], "needs JAX 0.12" if jax.__version_info__ < (0, 12) else None),
        ([0, 1], [0, 1], [0, 1], "on one host"),
        ([2, 3], [0, 0], [0, 0], "count up from 0"),
    ],
)
@pytest.mark.parametrize("shape", [(1, 2), (2, 1)], ids=["one exchange", "two"])
def test_meshes_that_mosaic_cannot_serve_are_refused(ids, processes, hosts, refusal, shape):
    gpus = [
        types.SimpleNamespace(platform="gpu", id=number, process_index=process, slice_index=host)
        for number, process, host in zip(ids, processes, hosts, strict=True)
    ]
    expected = pytest.raises(ValueError, match=refusal) if refusal else contextlib.nullcontext()
    with assume_h100(), expected:
        check_mesh(np.reshape(gpus, shape))
