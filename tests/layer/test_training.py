"""Training the module, with Flax's transforms, Optax and Orbax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import moe_jax
from examples import train
from tests.support.data import assert_close, normal
from tests.support.docs import run_examples
from tests.support.targets import CARD, TRITON, TRITON_CARD, on

X = normal(0, (3, 20, 64))


def make_layer(backend, seed=0, dtype=jnp.bfloat16):
    return moe_jax.MoE(64, 128, 4, 2, dtype=dtype, backend=backend, rngs=nnx.Rngs(seed))


def loss(layer, x):
    y, aux = layer(x, return_aux=True)
    return jnp.square(y.astype(jnp.float32) - x).mean() + 0.01 * (
        aux.load_balance_loss + aux.z_loss
    )


def assert_states_close(actual, expected):
    for mine, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert mine.dtype == jnp.float32
        assert_close(mine.ravel(), wanted.ravel(), 1e-2)


@on("xla", CARD, *TRITON)  # Pallas's interpreter cannot run under these transforms.
@pytest.mark.parametrize("transform", [nnx.vmap, nnx.scan], ids=["vmap", "scan"])
@pytest.mark.slow
@pytest.mark.ci_sample("vmap-xla", "scan-triton_interpreted")
def test_stacked_float32_layers_with_bfloat16_compute_and_remat(backend, transform):
    def gradients(backend, dtype):
        stack = nnx.vmap(lambda key: make_layer(backend, key, dtype))(
            jax.random.split(jax.random.key(0), 3)
        )
        policy = jax.checkpoint_policies.save_only_these_names("moe_routing")
        losses = transform(nnx.remat(loss, policy=policy), in_axes=(0, 0), out_axes=0)
        return nnx.jit(nnx.grad(lambda stack: losses(stack, X).sum()))(stack)

    assert_states_close(gradients(backend, jnp.bfloat16), gradients("reference", jnp.float32))


@on("xla", CARD, TRITON_CARD)
@pytest.mark.slow
def test_a_restored_run_continues_with_the_same_losses(backend, tmp_path):
    def start():
        layer = make_layer(backend)
        return layer, nnx.Optimizer(layer, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        value, gradients = nnx.value_and_grad(loss)(layer, X)
        optimizer.update(layer, gradients)
        return value

    run = start()
    first = [step(*run) for _ in range(3)]
    graph, abstract_state = nnx.split(nnx.eval_shape(start))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", nnx.state(run))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "run", abstract_state))
    later = [step(*run) for _ in range(3)]
    np.testing.assert_array_equal([step(*restored) for _ in range(3)], later)
    assert later[-1] < first[0] / 2


@pytest.mark.slow
def test_forward_mode_is_refused_except_by_the_reference(backend):
    def jvp(backend):
        layer = make_layer(backend)
        return jax.jvp(lambda x: layer(x), (X[0, :2],), (X[1, :2],))

    with pytest.raises(TypeError, match="forward-mode"):
        jvp(backend)
    assert 0 < jnp.abs(jvp("reference")[1]).max() < jnp.inf


def test_the_selection_bias_moves_against_the_load():
    loads = np.array([[3, 2, 1], [2, 2, 3], [2**28, 2**28 + 1, 2**28 - 1], [0, 0, 0]])
    bias = moe_jax.update_selection_bias(jnp.ones((4, 3), jnp.bfloat16), loads)
    directions = np.float32([[-1, 0, 1], [1, 1, -1], [0, -1, 1], [0, 0, 0]])
    np.testing.assert_array_equal(bias, 1 + np.float32(1e-3) * directions)
    with pytest.raises(ValueError, match="tokens_per_expert"):
        moe_jax.update_selection_bias(jnp.zeros(4), loads)


def test_the_selection_bias_takes_loads_whose_sum_is_past_32_bits():
    loads = np.array([2**31 - 1, 2**31 - 2, 2**31 - 3]), np.array([10, 9, 1]) * 2 * 10**8
    bias = moe_jax.update_selection_bias(jnp.zeros((2, 3)), np.stack(loads), rate=1)
    assert bias.tolist() == [[-1, 0, 1], [-1, -1, 1]]


@pytest.mark.slow
def test_the_example_learns_and_evens_out_its_load():
    losses, loads = np.transpose(list(train.train(100)))
    assert losses[-10:].mean() < losses[0] / 2
    assert loads[-10:].mean() < 1 + (loads[:10].mean() - 1) / 2


@pytest.mark.slow
def test_the_guides_muon_makes_each_expert_a_matrix_of_its_own():
    names = run_examples("docs/training.md")
    params = nnx.state(names["layer"], nnx.Param)
    gradients = jax.tree.map(lambda w: normal(0, w.shape, jnp.float32), params)
    updates, _ = names["muon"].update(gradients, names["muon"].init(params), params)
    alone, matrix = optax.contrib.muon(1e-2), gradients["w_down"][3]
    expected, _ = alone.update(matrix, alone.init(matrix), matrix)
    np.testing.assert_allclose(updates["w_down"][3], expected, atol=1e-6)
