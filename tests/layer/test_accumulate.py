"""`accumulate` gives the plain sum, with no cast, addition or copy of the weights in its loop."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import accumulate
from moe_jax._backends.staging import _unless_split
from moe_jax._base.addable import addable
from tests.ops.test_gradients import assert_all_close
from tests.support.compiler import compile_for_h100, spec
from tests.support.data import normal
from tests.support.targets import CARD, TRITON_CARD, XLA_SLOW, on

W, XS = normal(0, (8, 8), jnp.float32, 0.3), normal(1, (3, 4, 8))


def plain_sum(function, fixed, microbatches):
    one = jax.jit(function)
    results = [one(fixed, each) for each in microbatches]
    return jax.tree.map(lambda *parts: sum(np.asarray(p, np.float32) for p in parts), *results)


@jax.custom_vjp
def matmul(x, w):
    """Stands in for the kernels. `cbrt` marks where its gradient was added in place."""
    return x @ w.astype(x.dtype)


def matmul_backward(kept, dy):
    def gradient(x, dy):
        return jnp.dot(x.T, dy, preferred_element_type=jnp.float32)

    def add_to(total, x, dy):
        return total + jnp.cbrt(1.0) * gradient(x, dy)

    x, w = kept
    return dy @ w.T, addable(gradient(x, dy), add_to, x, dy)


matmul.defvjp(lambda x, w: (matmul.fun(x, w), (x, w.astype(x.dtype))), matmul_backward)


def over_layers(x, stack):
    return jax.lax.scan(lambda x, w: (matmul(x, w), None), x, stack)[0]


def over_devices(x, w):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(matmul, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))(x, w)


def in_a_branch(x, w):
    return jax.lax.cond(x[0, 0] > 0, matmul, lambda x, w: matmul(-x, w), x, w)


STACK = jnp.stack([W, W.T])
# A model, its weights, and whether the sum is made in place and the cast outside the loop.
MODELS = {
    "jit": (jax.jit(matmul), W, True, True),
    "remat": (jax.checkpoint(matmul), W, True, True),
    "scan": (over_layers, STACK, True, True),
    "shard_map": (over_devices, STACK.reshape(16, 8), True, True),
    "used twice": (lambda x, w: matmul(matmul(x, w), w), W, False, True),
    "changed first": (lambda x, w: matmul(x, 2 * w), W, False, False),
    "cond": (in_a_branch, W, False, False),
}


@pytest.mark.parametrize("name", MODELS)
def test_through_transformations(name):
    model, w, is_in_place, is_cast_once = MODELS[name]
    function = jax.value_and_grad(lambda w, x: jnp.square(model(x, w).astype(jnp.float32)).sum())
    (loss, gradient), expected = accumulate(function)(w, XS), plain_sum(function, w, XS)
    # XLA may skip a rounding to bfloat16 in one program and not in the other.
    assert loss == pytest.approx(expected[0], rel=5e-3)
    assert_all_close(gradient, expected[1], 5e-3)
    (call,) = jax.make_jaxpr(accumulate(function))(w, XS).eqns
    loop = str(call.params["jaxpr"].eqns[-1])
    assert ("cbrt" in loop) == is_in_place
    assert (not re.search(r"bf16\[8,8\]\S* = convert", loop)) == is_cast_once


def test_a_gradient_that_is_also_read_keeps_its_own_value():
    def function(w, x):
        gradient = jax.grad(lambda w: matmul(x, w).sum())(w)
        return gradient, gradient, jnp.square(gradient), w, jnp.ones((1, 1))

    assert_all_close(accumulate(function)(W, XS), plain_sum(function, W, XS), 1e-6)


def test_on_several_devices_that_only_jit_names():
    def function(w, x):
        one_device = jax.grad(lambda w: matmul(x, w).sum())(w)
        return _unless_split(one_device, lambda devices, w: devices * w, (w,))

    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    split = jax.jit(accumulate(function), in_shardings=jax.NamedSharding(mesh, jax.P()))
    np.testing.assert_allclose(split(W, XS), 3 * 2 * W, rtol=1e-6)
    assert_all_close(accumulate(function)(W, XS), plain_sum(function, W, XS), 1e-6)


def test_narrow_results_are_summed_widely():
    function = accumulate(lambda _, x, flags: (x, flags, flags.astype(jnp.int8)))
    sums = function(None, jnp.ones(300, jnp.bfloat16), jnp.ones(300, bool))
    assert [(each.item(), each.dtype.name) for each in sums] == [
        (300, "float32"),
        (300, "int32"),
        (300, "int32"),
    ]


@pytest.mark.parametrize("shapes", [(), ((),), ((0, 2),), ((2, 3), (3, 3))], ids=str)
def test_micro_batches_need_one_leading_axis(shapes):
    with pytest.raises(ValueError, match="one leading axis of at least 1 micro-batch"):
        accumulate(lambda w, *_: w)(W, *map(jnp.zeros, shapes))


def loss(layer, x):
    y, aux = layer(x, return_aux=True)
    return (y * jnp.cos(x)).astype(jnp.float32).sum() + aux.z_loss


def stacked_loss(layers, x):
    y, _ = jax.lax.scan(jax.checkpoint(lambda x, layer: (x + layer(x), None)), x, layers)
    return (y * jnp.cos(x)).astype(jnp.float32).sum()


def make_layer(*sizes, layers=None, **settings):
    def make(key):
        return moe_jax.MoE(*sizes, dtype=jnp.bfloat16, rngs=nnx.Rngs(key), **settings)

    key = jax.random.key(0)
    return nnx.vmap(make)(jax.random.split(key, layers)) if layers else make(key)


@on(XLA_SLOW)
def test_an_nnx_layer(backend):
    layer, xs = make_layer(64, 64, 2, 2, backend=backend), normal(0, (2, 9, 64))
    actual = nnx.jit(accumulate(nnx.grad(loss)))(layer, xs)
    assert_all_close(actual, plain_sum(nnx.grad(loss), layer, xs), 1e-3)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.last.kernel, self.again = self.first.kernel, self.first
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.last(self.again(self.dropout(self.norm(self.first(x))))).var()


@pytest.mark.parametrize("wrap", [lambda step: step, nnx.jit], ids=["eager", "jit"])
def test_tied_weights_random_numbers_and_statistics_are_those_of_a_loop(wrap):
    model, twin, function = Stateful(), Stateful(), nnx.grad(lambda model, x: model(x))
    step, one = wrap(accumulate(function)), nnx.jit(function)
    for _ in range(2):
        expected = jax.tree.map(lambda *parts: sum(parts), *(one(twin, x) for x in XS))
        actual = step(model, XS)
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert_all_close(nnx.state(model, nnx.BatchStat), nnx.state(twin, nnx.BatchStat), 1e-5)


def test_a_model_that_does_not_change_may_be_closed_over():
    model = nnx.Dict(w=nnx.Variable(W))
    total = jax.jit(lambda xs: accumulate(lambda model, x: x @ model.w[...])(model, xs))(XS)
    assert_all_close(total, (XS @ W).sum(0), 1e-6)


def test_sharded_micro_batches_are_refused():
    mesh = jax.make_mesh((3,), ("a",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="must not be sharded"):
        accumulate(lambda _, x: x)(None, jax.device_put(np.ones((3, 2)), jax.P("a")))


@pytest.mark.slow
def test_a_linen_layer_over_a_mesh():
    mesh = jax.make_mesh((2, 2), ("data", "expert"), (jax.sharding.AxisType.Auto,) * 2)
    parallel = moe_jax.Parallel(mesh, data_axis="data", expert_axis="expert")
    module = moe_jax.linen.MoE(16, 16, 4, 2, dtype=jnp.bfloat16, parallel=parallel)
    xs = normal(0, (2, 8, 16))
    function = jax.grad(lambda v, x: loss(lambda *a, **k: module.apply(v, *a, **k), x))
    with jax.set_mesh(mesh):
        variables = jax.jit(module.init)(jax.random.key(0), xs[0])
        actual = accumulate(function)(variables, xs)
        assert_all_close(actual, plain_sum(function, variables, xs), 1e-3)


@on(CARD, TRITON_CARD)
@pytest.mark.parametrize(("layers", "compute_format"), [(None, None), (3, None), (2, "fp8_block")])
def test_on_a_card(backend, layers, compute_format):
    """With 3 tokens left in the last micro-batch, most experts add nothing to their sums."""
    settings = {"backend": backend, "compute_format": compute_format}
    layer = make_layer(512, 384, 16, 2, layers=layers, **settings)
    xs = normal(0, (3, 1500, 512)).at[-1, 3:].set(0)
    function = jax.grad(stacked_loss if layers else loss)
    assert_all_close(accumulate(function)(layer, xs), plain_sum(function, layer, xs), 1e-3)


@pytest.mark.slow
def test_an_h100_only_runs_kernels_over_the_weights_in_the_loop():
    layers = nnx.eval_shape(lambda: make_layer(256, 384, 5, 2, layers=2))
    hlo = compile_for_h100(accumulate(jax.grad(stacked_loss)), layers, spec(3, 64, 256)).hlo
    bodies = set(re.findall(r"body=(%[\w.]+)", hlo))
    in_loops = "\n".join(part for part in hlo.split("\n\n") if part.split(" ")[0] in bodies)
    made = re.findall(r"%([a-z_-]+)\S* = [^=]*?5,(?:256,384|384,256)\][^=]*? ([a-z-]+)\(", in_loops)
    work = [name for name, kind in made if kind in ("fusion", "copy", "custom-call")]
    assert work == ["dynamic_slice_fusion"] * 6  # Three matrices, at first and in the loop.
