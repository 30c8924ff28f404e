"""A shared expert in a weight format."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoE, WeightFormat, dequantize, quantize
from tests.stored.cases import variables_of
from tests.support.compiler import compile_for_h100, spec
from tests.support.data import assert_close, normal
from tests.support.formats import FORMATS, TO_FP8, name_of
from tests.support.targets import CARD, INTERPRETED_SLOW, TRITON, XLA_SLOW, assume_h100, on
from tests.support.trained import as_if_trained

X = normal(0, (5, 128), jnp.float32)
call = nnx.jit(MoE.__call__)


def make_layer(shared=64, **settings):
    return MoE(128, 64, 2, 2, shared_intermediate_size=shared, **settings, rngs=nnx.Rngs(0))


def formats_of(layer):
    return layer.weight_format, layer.shared_weight_format


@pytest.mark.slow
def test_quantize_takes_it_only_when_asked_and_dequantize_undoes_it():
    layer, mxfp4 = make_layer(), WeightFormat("mxfp4")
    routed, both = quantize(layer, "mxfp4"), quantize(layer, "mxfp4", shared=True)
    assert (formats_of(routed), formats_of(both)) == ((mxfp4, None), (mxfp4, mxfp4))
    built = make_layer(weight_format="mxfp4", shared_weight_format="mxfp4")
    for same in built, quantize(routed, "mxfp4", shared=True):
        jax.tree.map(np.testing.assert_array_equal, same, both)
    assert set(nnx.state(both, nnx.Param)) == {"w_router"}
    floats = dequantize(both)
    assert formats_of(floats) == (None, None)
    assert_close(call(both, X), call(floats, X))
    with pytest.raises(TypeError, match="already quantised"):
        quantize(both, "mxfp4", shared=True)


@pytest.mark.parametrize(("name", "activations"), [("int4", "fp8"), ("mxfp4", None)])
def test_it_switches_activations_with_routed_experts_of_its_format(name, activations):
    def switched():
        layer = make_layer(weight_format="int4", shared_weight_format=WeightFormat(name, 32))
        return quantize(layer, "int4", activations="fp8")

    assert formats_of(nnx.eval_shape(switched)) == (
        WeightFormat("int4", activations="fp8"),
        WeightFormat(name, 32, activations=activations),
    )


@pytest.mark.parametrize(("before", "after"), [(None, "fp8"), ("fp8", None)])
def test_it_also_switches_when_the_routed_experts_were_floats(before, after):
    def requantized():  # As after merge_lora.
        layer = make_layer(shared_weight_format=WeightFormat("int4", activations=before))
        return quantize(layer, "int4", activations=after)

    assert formats_of(nnx.eval_shape(requantized)) == (WeightFormat("int4", activations=after),) * 2


def test_it_does_not_pass_for_other_options_that_were_asked_for():
    layer = nnx.eval_shape(lambda: make_layer(shared_weight_format="int4"))
    with pytest.raises(TypeError, match="shared_w_gate is already quantised"):
        nnx.eval_shape(lambda each: quantize(each, "int4", group_size=32, shared=True), layer)


def test_quantising_it_later_keeps_the_routed_experts_activations():
    switched = WeightFormat("int4", activations="fp8")
    both = nnx.eval_shape(lambda: quantize(make_layer(weight_format=switched), "int4", shared=True))
    assert formats_of(both) == (switched, switched)
    back = nnx.eval_shape(lambda layer: quantize(layer, "int4", shared=True), both)
    assert formats_of(back) == (WeightFormat("int4"),) * 2


@pytest.mark.parametrize("weight_format", FORMATS + TO_FP8, ids=name_of)
def test_no_tokens_in_any_format(weight_format):
    def outputs(x):
        held = make_layer(weight_format=weight_format, shared_weight_format=weight_format)
        trained = MoE(128, 128, 2, 2, compute_format=weight_format, rngs=nnx.Rngs(0))
        gradients = [jax.grad(lambda x, f=f: f(x).sum())(x) for f in (held, trained)]
        product = moe_jax.grouped_matmul(x, held.w_up[...], jnp.zeros(2, int))
        return held(x), trained(x), *gradients, product

    shapes = [each.shape for each in jax.eval_shape(outputs, X[:0])]
    assert shapes == [(0, 128)] * 4 + [(0, 64)]


@pytest.mark.parametrize("setting", ["weight_format", "shared_weight_format"])
@pytest.mark.parametrize(("stored", "given"), [("int4", None), (None, "int4")])
def test_linen_names_the_format_that_disagrees_with_its_variables(setting, stored, given):
    module = moe_jax.linen.MoE(128, 64, 2, 2, shared_intermediate_size=64, **{setting: stored})
    variables = jax.eval_shape(module.init, jax.random.key(0), X)
    with pytest.raises(ValueError, match=f"With {setting}="):
        jax.eval_shape(module.clone(**{setting: given}).apply, variables, X)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="no shared expert to quantise"):
        quantize(layer := make_layer(0), "int8", shared=True)
    with pytest.raises(TypeError, match="is for a MoE"):
        quantize(layer.experts, "int8", shared=True)
    settings = {"shared_weight_format": "int8", "dtype": jnp.bfloat16, "backend": "hopper"}
    message = r"quantised shared expert.*shared_intermediate_size.*not 96"
    with assume_h100(), pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: make_layer(96, **settings)(X))


def test_auto_names_the_shared_width_that_slows_it(caplog):
    settings = {"shared_weight_format": "int8", "dtype": jnp.bfloat16}
    with assume_h100():
        jax.eval_shape(lambda: make_layer(96, **settings)(X))
    (message,) = caplog.messages
    assert "need shared_intermediate_size to be a multiple of 64, not 96" in message


def test_a_layer_of_floats_refuses_its_codes():
    source, layer = (
        nnx.eval_shape(lambda f=f: make_layer(shared_weight_format=f)) for f in ("int8", None)
    )
    nnx.update(layer, nnx.state(source))
    with pytest.raises(ValueError, match=r"int8_codes.*checkpoint's shared_weight_format"):
        layer(X)


@on(XLA_SLOW, CARD, *TRITON)
def test_output_and_gradient_are_those_of_one_more_expert(backend):
    """With biases, an adapter, a gate, a scale and an activation of its own."""
    layer = make_layer(
        shared_weight_format="fp8_block",
        shared_activation="geglu",
        shared_scale=0.5,
        use_shared_gate=True,
        use_bias=True,
        bias_init=nnx.initializers.normal(0.5),
        lora_rank=8,
        lora_targets=("shared_w_up",),
        param_dtype=jnp.bfloat16,
        backend=backend,
    )
    x, first = X.astype(jnp.bfloat16), jnp.zeros((len(X), 1), jnp.int32)
    as_if_trained(layer)

    def actual(x):
        return layer(x, routes=(first - 1, jnp.ones(first.shape)))

    def expected(x):
        gate = 0.5 * jax.nn.sigmoid(x @ layer.shared_w_router[...].astype(jnp.float32))
        experts = layer.shared_experts
        return gate * moe_jax.apply_experts(x, first, None, experts, "geglu", backend="reference")

    def with_gradient(function, x):
        y, pull_back = jax.vjp(function, x)
        return y, *pull_back(normal(1, y.shape).astype(y.dtype))

    run = jax.jit(with_gradient, static_argnums=0)
    for pair in zip(run(actual, x), run(expected, x.astype(jnp.float32)), strict=True):
        assert_close(*pair, 1e-2)  # Of several roundings to bfloat16.


@on(INTERPRETED_SLOW, CARD)
def test_one_token_which_needs_no_sort(backend):
    settings = {"weight_format": "int8", "shared_weight_format": "fp8_block"}
    layer, x = make_layer(**settings, backend=backend), X[:1].astype(jnp.bfloat16)
    y = call(layer, x)
    layer.backend = "reference"
    assert_close(y, call(layer, x.astype(jnp.float32)))


def test_its_output_may_exceed_float16_where_the_layers_does_not():
    ones = nnx.initializers.ones
    settings = {"activation": "identity", "kernel_init": ones, "shared_scale": 2**-10}
    layer = make_layer(**settings, shared_weight_format="int8", dtype=jnp.float16)
    y = call(layer, jnp.full((1, 128), 16.0), routes=(jnp.full((1, 1), -1), jnp.ones((1, 1))))
    np.testing.assert_array_equal(y, 16 * 128 * 64 * 2**-10)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "stays"), [("w_up", 1), ("shared_w_up", 0)])
def test_merging_dequantises_only_the_experts_with_adapters(target, stays):
    base = make_layer(weight_format="int8", shared_weight_format="int8")
    tuned = as_if_trained(moe_jax.add_lora(base, 2, targets=[target], rngs=nnx.Rngs(1)))
    formats = formats_of(merged := moe_jax.merge_lora(tuned))
    assert (formats[stays], formats[1 - stays]) == (WeightFormat("int8"), None)
    assert_close(call(merged, X), call(tuned, X))


@pytest.mark.slow
def test_orbax_restores_it_and_linen_takes_it(tmp_path):
    layer = quantize(make_layer(), "int8", shared=True)
    settings = {"weight_format": "int8", "shared_weight_format": "int8"}
    graph, abstract = nnx.split(nnx.eval_shape(lambda: make_layer(**settings)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(layer))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "layer", abstract))
    module = moe_jax.linen.MoE(128, 64, 2, 2, shared_intermediate_size=64, **settings)
    assert_close(jax.jit(module.apply)(variables_of(restored), X), call(layer, X))


@pytest.mark.slow
@pytest.mark.compile
def test_a_decoding_step_reads_it_in_place():
    """It is wider than the routed experts, and so has launches of its own."""
    settings = {"weight_format": "fp8_block", "shared_weight_format": "fp8_block"}
    settings |= {"shared_intermediate_size": 4096, "param_dtype": jnp.bfloat16}
    layer = nnx.eval_shape(lambda: MoE(7168, 2048, 16, 8, **settings, rngs=nnx.Rngs(0)))
    report = compile_for_h100(MoE.__call__, layer, spec(1, 7168))
    assert report.scratch_bytes < 7168 * 2048  # One of a routed expert's matrices.
    assert len(re.findall(r'custom_call_target="mosaic_gpu', report.hlo)) <= 8
