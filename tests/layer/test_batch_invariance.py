"""With `batch_invariant=True`, a token's output has the same bits in any batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from tests.ops.test_gradients import assert_all_close
from tests.support.data import normal
from tests.support.targets import CARD, INTERPRETED_SLOW, XLA_SLOW, on

EVERYTHING = {
    "routing": moe_jax.RoutingRule("sigmoid", num_groups=2, top_groups=1, scale=2.5),
    "use_selection_bias": True,
    "use_router_norm": True,
    "logit_cap": 9.0,
    "use_bias": True,
    "num_identity_experts": 4,
    "latent_size": 256,
    "use_latent_norm": True,
    "shared_intermediate_size": 256,
    "use_shared_gate": True,
    "shared_scale": 0.7,
    "use_output_norm": True,
}


def make_layer(*sizes, batch_invariant=True, **settings):
    def make():
        return moe_jax.MoE(*sizes, batch_invariant=batch_invariant, rngs=nnx.Rngs(0), **settings)

    return nnx.jit(make)()


@nnx.jit
def infer(layer, x):
    return layer(x)


@nnx.jit
def train(layer, x):
    def loss(layer, x):
        y, aux = layer(x, return_aux=True)
        return (y * jnp.cos(x)).sum() + aux.z_loss, y

    return nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)


def check(layer, x, batches, trained):
    """Each smaller batch is the end of `x`, so its tokens change places too."""
    expected = np.asarray(infer(layer, x))
    assert np.isfinite(expected).all()
    for tokens in batches:
        np.testing.assert_array_equal(infer(layer, x[-tokens:]), expected[-tokens:], f"{tokens=}")
    for tokens in trained:
        _, y = train(layer, x[-tokens:])
        np.testing.assert_array_equal(y, expected[-tokens:], f"training, {tokens=}")


@pytest.mark.slow
def test_in_float32_which_hides_no_difference():
    layer = make_layer(256, 64, 4, 3, backend="xla", shared_intermediate_size=64)
    check(layer, normal(0, (520, 256), jnp.float32), batches=[1], trained=[])


@on(XLA_SLOW, pytest.param("reference", marks=pytest.mark.slow))
@pytest.mark.ci_sample("xla")
def test_with_everything_around_the_experts(backend):
    layer = make_layer(320, 64, 4, 3, backend=backend, **EVERYTHING)
    check(layer, normal(0, (520, 320), jnp.float32), batches=[1], trained=[7])


@pytest.mark.slow
def test_under_vmap_and_with_given_experts():
    layer, x = make_layer(256, 64, 24, 3), normal(0, (3, 5, 256), jnp.float32)
    np.testing.assert_array_equal(jax.jit(jax.vmap(layer))(x)[1, :1], infer(layer, x[1, :1]))
    weigh = jax.jit(lambda x, ids: layer.route(x, expert_ids=ids)[1])
    ids = jnp.arange(45).reshape(3, 5, 3) % 24
    np.testing.assert_array_equal(weigh(x, ids)[1, :1], weigh(x[1, :1], ids[1, :1]))


@pytest.mark.slow
def test_values_and_gradients_are_those_of_an_ordinary_layer():
    x = normal(0, (9, 320), jnp.float32)
    actual, expected = (
        train(make_layer(320, 64, 4, 3, batch_invariant=each, **EVERYTHING), x)
        for each in (True, False)
    )
    assert_all_close(actual, expected, 1e-4)


@on("xla", INTERPRETED_SLOW, CARD)
def test_replayed_experts_get_the_bits_of_their_choice(backend):
    logits, rule = normal(0, (6, 24), jnp.float32), moe_jax.RoutingRule(scale=2.5)

    @functools.partial(jax.jit, static_argnums=1)
    def route(ids, invariant=True):
        options = {"backend": backend, "expert_ids": ids, "batch_invariant": invariant}
        return moe_jax.route(logits, 3, rule, **options)

    ids, weights = route(None)
    np.testing.assert_array_equal(route(ids)[1], weights)
    others = ids.at[0].set(-1).at[1, 1].set(-1).at[2].set(7)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-5),
        route(others),
        route(others, False),
    )


ON_A_CARD = {
    "bfloat16": {"param_dtype": jnp.bfloat16},
    "everything": {"dtype": jnp.bfloat16, **EVERYTHING},
    "fp8_block": {"dtype": jnp.bfloat16, "compute_format": "fp8_block"},
    "mxfp4": {"param_dtype": jnp.bfloat16, "weight_format": "mxfp4"},
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *(("hopper", case) for case in ON_A_CARD),
        *(("triton", case) for case in ("bfloat16", "mxfp4")),
        *(("xla", case) for case in ("everything", "fp8_block")),
    ],
)
def test_from_1_to_8192_tokens(backend, case):
    layer = make_layer(2048, 1024, 64, 8, backend=backend, **ON_A_CARD[case])
    check(layer, normal(0, (8192, 2048)), batches=[1, 40, 700], trained=[1, 8192])


@pytest.mark.gpu
def test_the_routers_own_bits():
    """A last bit of a weight seldom shows in a bfloat16 output."""
    layer, x = make_layer(2048, 64, 64, 8, dtype=jnp.bfloat16), normal(0, (20_000, 2048))
    route = nnx.jit(lambda layer, x: layer.route(x))
    expected = route(layer, x)
    for tokens in 1, 2, 33, 512, 513, 8192:
        for mine, wanted in zip(route(layer, x[-tokens:]), expected, strict=True):
            np.testing.assert_array_equal(mine, wanted[-tokens:], f"{tokens=}")
