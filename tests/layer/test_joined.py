"""The shared expert in the routed experts' launches, at a few tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoE, RoutingRule, WeightFormat
from moe_jax._backends.base import Routed
from moe_jax._layer import joined
from moe_jax._tuning import trial
from tests.stored.cases import variables_of
from tests.support.compiler import assert_clean, compile_for_h100, spec
from tests.support.data import assert_close, normal
from tests.support.formats import FORMATS, TO_FP8, name_of
from tests.support.targets import CARD, INTERPRETED_SLOW, assume_h100, mistaken_for_an_h100, on

KINDS = {"bf16": None} | {name_of(each): each for each in FORMATS + TO_FP8}
call = jax.jit(MoE.__call__)


def make_layer(kind="bf16", sizes=(128, 64, 2, 2), **settings):
    usual = {
        "shared_intermediate_size": sizes[1],
        "weight_format": KINDS[kind],
        "shared_weight_format": KINDS[kind],
        "param_dtype": jnp.bfloat16,
        "bias_init": nnx.initializers.normal(0.5),
    }
    return MoE(*sizes, **usual | settings, rngs=nnx.Rngs(0))


def as_reference(layer):
    reference = nnx.clone(layer)
    reference.backend, reference.dtype = "reference", None
    return reference


def widened(x):
    return x.astype(jnp.float32)


def exactly(layer, x, **inputs):
    return call(as_reference(layer), widened(x), **inputs)


def suits(layer, tokens=1, top_k=2):
    def ask(layer, routed):
        return jnp.zeros(int(joined.suits(layer, routed, layer._arrays())))

    choices = (spec(tokens, top_k, dtype=dtype) for dtype in (jnp.int32, jnp.float32))
    with assume_h100():
        return bool(jax.eval_shape(ask, layer, Routed(spec(tokens, 128), *choices)).size)


def is_joined(function, *arguments):
    with assume_h100():
        return "name=with_shared" in str(jax.make_jaxpr(function)(*arguments))


def abstract_layer(*arguments, **settings):
    return nnx.eval_shape(lambda: make_layer(*arguments, **settings))


@on("interpreted", CARD)
def test_one_token(backend):
    layer, x = make_layer(backend=backend), normal(0, (1, 128))
    assert_close(call(layer, x), exactly(layer, x))


@on(INTERPRETED_SLOW, CARD)
def test_with_biases_a_gate_a_mask_and_ids_of_no_expert(backend):
    layer = make_layer(use_bias=True, use_shared_gate=True, shared_scale=0.5, backend=backend)
    ids = jnp.array([[0, 2], [-1, 1], [1, 0]])  # 2 is the kernels' number for the shared expert.
    inputs = {"routes": (ids, jnp.ones(ids.shape)), "mask": jnp.array([True, True, False])}
    x = normal(0, (3, 128)).at[2].set(jnp.nan)
    assert_close(y := call(layer, x, **inputs), exactly(layer, x, **inputs))
    np.testing.assert_array_equal(y[2], 0)


@on(CARD)
@pytest.mark.parametrize("tokens", [1, 13])
@pytest.mark.parametrize("kind", KINDS)
def test_random_routings_match_and_repeat(backend, kind, tokens):
    """One token's few tiles are split."""
    settings = {"use_bias": tokens > 1, "shared_scale": 1 / tokens**0.5, "backend": backend}
    layer = nnx.jit(lambda: make_layer(kind, (2048, 320, 24, 8 if tokens > 1 else 3), **settings))()
    rng, x = np.random.default_rng(0), normal(0, (tokens, 2048))
    # With few tokens, errors do not average out: they get `assert_close`'s bound for one row.
    tolerance = 4 * trial.tolerance(x.dtype, layer.experts.w_up)
    reference, shape = as_reference(layer), (tokens, layer.top_k)
    for _ in range(60):
        routes = rng.integers(-1, 26, shape, np.int32), rng.random(shape, np.float32)
        y, expected = call(layer, x, routes=routes), call(reference, widened(x), routes=routes)
        assert trial.relative_error(y, expected) < tolerance
        np.testing.assert_array_equal(call(layer, x, routes=routes), y)


@on(INTERPRETED_SLOW, CARD)
@pytest.mark.parametrize("kind", ["fp8", "int4+zero"])
def test_quantised(backend, kind):
    layer, x = make_layer(kind, backend=backend), normal(0, (2, 128))
    assert_close(call(layer, x), exactly(layer, x), trial.tolerance(x.dtype, layer.experts.w_up))


@on(CARD)
def test_in_float16_with_float32_parameters_and_an_uneven_width(backend):
    settings = {"param_dtype": jnp.float32, "dtype": jnp.float16, "use_bias": True}
    layer, x = make_layer(sizes=(128, 72, 2, 2), **settings, backend=backend), normal(0, (5, 128))
    assert_close(call(layer, x), exactly(layer, x))


@on(CARD)
@pytest.mark.parametrize("elements", [3, 40])
def test_under_vmap_scan_and_grad(backend, elements):
    layer = make_layer(use_shared_gate=True, backend=backend)
    x = normal(0, (elements, 1, 128))

    @jax.jit
    def results(layer, x):
        y, pull_back = jax.vjp(lambda layer, x: jax.vmap(layer)(x), layer, x)
        d_layer, dx = pull_back(normal(1, y.shape).astype(y.dtype))
        scanned = jax.lax.map(layer, x)
        return jax.vmap(layer)(x), scanned, y, dx, d_layer.shared_w_up[...].ravel()

    for pair in zip(results(layer, x), results(as_reference(layer), widened(x)), strict=True):
        assert_close(*pair, 1e-2)  # Of several roundings to bfloat16.


@pytest.mark.parametrize(
    "settings",
    [
        {"shared_intermediate_size": 128},
        {"shared_weight_format": "int8"},
        {"shared_activation": "geglu"},
        {"routing": RoutingRule(weight_input=True)},
        {"num_identity_experts": 1},
        {"latent_size": 128},
        {"use_output_norm": True},  # In float16, the sum may fit only after it.
        {"use_output_bias": True},
        {"batch_invariant": True},
        {"compute_format": "int8"},
        {"lora_rank": 4, "lora_targets": "all"},
        dict.fromkeys(
            ["weight_format", "shared_weight_format"], WeightFormat("fp8", input_scale=True)
        ),
        {"backend": "xla"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_it_stays_apart_where_it_is_treated_otherwise(settings):
    assert not suits(abstract_layer(**settings))


def test_it_stays_apart_past_one_tile_of_tokens():
    assert [suits(abstract_layer(), tokens) for tokens in (0, 1, 16, 17)] == [0, 1, 1, 0]


def test_it_stays_apart_with_no_choices_or_with_routes_on_a_mesh():
    assert not suits(layer := abstract_layer(), top_k=0)
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    routes = jax.device_put(
        (jnp.zeros((2, 2), int), jnp.ones((2, 2))), jax.NamedSharding(mesh, jax.P("x"))
    )
    assert not is_joined(lambda layer, x: layer(x, routes=routes), layer, spec(2, 128))


@pytest.mark.slow
@pytest.mark.parametrize("over_layers", [False, True])
def test_a_gradient_of_a_vmap_goes_the_long_way(over_layers):
    def loss(layer, x):
        if over_layers:
            layer = jax.tree.map(lambda array: jnp.stack([array] * len(x)), layer)
        return jax.vmap(MoE.__call__, (0 if over_layers else None, 0))(layer, x).sum()

    assert not is_joined(jax.grad(loss), abstract_layer(), spec(4, 1, 128))


@pytest.mark.slow
def test_linen_joins_it_but_a_gradient_or_a_large_vmap_does_not():
    layer, x = abstract_layer(), spec(1, 128)
    module = moe_jax.linen.MoE(128, 64, 2, 2, shared_intermediate_size=64, param_dtype=jnp.bfloat16)
    assert is_joined(lambda layer, x: module.apply(variables_of(layer), x), layer, x)
    assert not is_joined(jax.grad(lambda layer, x: layer(x).sum()), layer, x)
    mapped = jax.vmap(MoE.__call__, (None, 0))
    assert [is_joined(mapped, layer, spec(n, 1, 128)) for n in (16, 17)] == [True, False]


@pytest.mark.slow
@pytest.mark.compile
@pytest.mark.parametrize(("kind", "tokens"), [("fp8_block", 1), ("int4", 8)])
def test_it_adds_no_launch_and_is_read_in_place(kind, tokens):
    layer = abstract_layer(kind, (7168, 2048, 16, 8))
    report = compile_for_h100(MoE.__call__, layer, spec(tokens, 7168))
    assert_clean(report, "gating", "quantize" if tokens == 1 else "sort", "up", "down", "combine")
    assert report.scratch_bytes < 7168 * 2048  # One of its matrices.


@pytest.mark.slow
def test_a_gradient_that_was_traced_for_a_card_says_so_when_lowered_for_the_cpu():
    gradient = jax.jit(jax.grad(lambda layer, x: layer(x).sum()))
    with mistaken_for_an_h100():
        traced = gradient.trace(abstract_layer(), spec(4, 128))
    with pytest.raises(ValueError, match="was traced for H100"):
        traced.lower()
