"""What one GPU can show: each strategy's code around the kernels, and the ranks' shares."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._backends.base import Routed
from moe_jax._backends.staging import Target
from moe_jax._experts.activations import resolve_activation
from moe_jax._ops.apply_experts import Pipeline
from tests.parallel.test_tensor_axis import ONE_HOT, cancelling
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.meshes import STRATEGIES, make_mesh
from tests.support.targets import CARD, INTERPRETED_SLOW, TRITON, TRITON_CARD, on


@on(CARD, TRITON_CARD)
@pytest.mark.parametrize("dispatch", STRATEGIES)
def test_each_strategy_on_a_mesh_of_one(backend, dispatch):
    mesh = make_mesh(devices=jax.devices(), expert=1)
    x, (ids, weights) = normal(0, (70, 192)), random_routes(70, 4, 2)

    def run(x, weights, experts, **options):
        def layer(x, weights, experts):
            return moe_jax.apply_experts(x, ids, weights, experts, **options)

        y, pull_back = jax.vjp(layer, x, weights, experts)
        return y, pull_back(x)

    operands = x, weights, random_experts(4, 192, 320)
    parallel = moe_jax.Parallel(mesh, "expert", dispatch=dispatch)
    actual = jax.jit(lambda *a: run(*a, backend=backend, parallel=parallel))(*operands)
    exact = jax.tree.map(lambda array: array.astype(jnp.float32), operands)
    expected = jax.jit(lambda *a: run(*a, backend="reference"))(*exact)
    for mine, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(mine.ravel(), wanted.ravel(), 1e-2)


@on("xla", CARD, *TRITON)
def test_the_shares_of_eight_ranks_add_up_to_the_layer(backend):
    experts, x, (ids, weights) = (
        random_experts(8, 192, 256),
        normal(0, (300, 192)),
        random_routes(300, 8, 3),
    )
    pipeline, total = (
        Pipeline(resolve_activation("swiglu"), False, Target.of(backend)),
        jnp.zeros(x.shape),
    )
    for first in range(0, 8, 2):
        for half in slice(0, 128), slice(128, 256):
            w_gate, w_up, w_down = (w[first : first + 2] for w in jax.tree.leaves(experts))
            share = moe_jax.Experts(w_gate[..., half], w_up[..., half], w_down[:, half])
            total += pipeline(Routed(x, ids - first, weights), share, 1 / 4)
    expected = moe_jax.apply_experts(
        x.astype(jnp.float32), ids, weights, experts, backend="reference"
    )
    assert_close(total, expected, 5e-3)


@on(INTERPRETED_SLOW, CARD, *TRITON)
def test_the_kernels_leave_a_shards_sums_unrounded(backend):
    """Most pairs have no expert, so the bound on them shrinks the sorted buffer too."""
    whole, ids = cancelling(), np.full((2, 200), -1, np.int32)
    ids[:, 0] = 1, 0
    half = moe_jax.Experts(None, whole.w_up[..., :64], whole.w_down[:, :64])
    pipeline = Pipeline(resolve_activation("identity"), False, Target.of(backend))

    def part(x):
        return pipeline(Routed(x, ids, None), half, 0.005, 2, jnp.dtype(jnp.bfloat16))

    x = ONE_HOT.astype(jnp.float32)
    y, pull_back = jax.vjp(part, x)
    np.testing.assert_array_equal([part(x), y, *pull_back(x)], [257 * x] * 3)
