"""Training in a format: the forward pass of `quantize`, and the gradients in docs/training.md."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax._quant.rounding import RowRounding
from tests.ops.test_adapters import with_adapters
from tests.ops.test_gradients import assert_all_close, widened
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.targets import (
    CARD,
    INTERPRETED_SLOW,
    TRITON,
    TRITON_CARD,
    TRITON_SLOW,
    XLA_SLOW,
    on,
)

POWERS_OF_TWO = moe_jax.WeightFormat("fp8_block", power_of_two=True)
all_slowly = on(XLA_SLOW, INTERPRETED_SLOW, CARD, TRITON_CARD)


@functools.partial(jax.jit, static_argnames=("backend", "compute_format", "weight_input"))
def gradients(x, ids, weights, experts, dy, backend, compute_format, weight_input=False):
    def layer(x, weights, experts):
        return moe_jax.apply_experts(
            x, ids, weights, experts, "swiglu", weight_input, backend, compute_format=compute_format
        )

    y, pull_back = jax.vjp(layer, x, weights, experts)
    return y, *pull_back(dy)


def operands(tokens=150, count=3, hidden=128, inner=128, dtype=jnp.bfloat16, bias=True):
    """The last expert is empty, and the others have more than one block of rows."""
    experts = random_experts(count, hidden, inner, dtype=jnp.float32, bias=bias)
    x, dy = (normal(seed, (tokens, hidden), dtype) for seed in (0, 9))
    return x, *random_routes(tokens, count - 1, 2), experts, dy


def check(backend, arguments, compute_format="fp8_block", **options):
    actual = gradients(*arguments, backend, compute_format, **options)
    expected = gradients(*widened(arguments), "reference", compute_format, **options)
    # A value that was saved in bfloat16 rounds to the other fp8 code about once in fifty times,
    # and a code is a tenth away from the next. In float32 only a few near ties do.
    rounds_gradients = compute_format in ("fp8_block", POWERS_OF_TWO)
    tolerance = 2e-2 if rounds_gradients else 1e-2
    assert_all_close(actual, expected, 2e-3 if arguments[0].dtype == jnp.float32 else tolerance)
    return actual


@pytest.mark.parametrize("weight_input", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_reference_follows_the_formulas(weight_input):
    x, ids, weights, experts, dy = arguments = operands(dtype=jnp.float32, bias=False)
    rounded = jax.jit(lambda: moe_jax.dequantize(moe_jax.quantize(experts, "fp8_block")))()
    R = RowRounding("block")

    @jax.jit
    def of_first_expert():
        tokens, slots = np.nonzero(ids == 0)
        rows, d_rows, s = x[tokens], dy[tokens], weights[tokens, slots, None]
        before, after = (s, 1) if weight_input else (1, s)
        gate, up, down = rounded.w_gate[0], rounded.w_up[0], rounded.w_down[0]
        z = before * (R(rows) @ gate), before * (R(rows) @ up)
        a, pull_back = jax.vjp(lambda gate, up: jax.nn.silu(gate) * up, *z)
        G = R(d_rows) @ down.T
        d_gate, d_up = pull_back(after * G)
        dx = R(d_gate) @ gate.T + R(d_up) @ up.T
        ds = (dx * rows if weight_input else G * a).sum(1)
        d_w_up, d_w_down = R(rows.T) @ R((before * d_up).T).T, R((after * a).T) @ R(d_rows.T).T
        return before * dx, ds, d_w_up, d_w_down

    only_first = x, np.where(ids == 0, 0, -1), *arguments[2:]
    _, dx, ds, d_experts = gradients(*only_first, "reference", "fp8_block", weight_input)
    actual = dx, ds[ids == 0], d_experts.w_up[0], d_experts.w_down[0]
    assert_all_close(actual, of_first_expert(), 2e-3)


def test_xla_in_float32():
    check("xla", operands(dtype=jnp.float32))


@on(XLA_SLOW, INTERPRETED_SLOW, CARD, *TRITON)
def test_fp8_block(backend):
    *_, d_experts = check(backend, operands())
    assert d_experts.w_up.dtype == jnp.float32
    assert not any(gradient[-1].any() for gradient in jax.tree.leaves(d_experts))


@all_slowly
@pytest.mark.ci_sample("xla")
def test_powers_of_two_with_adapters_and_the_weight_on_the_input(backend):
    x, ids, weights, experts, dy = operands()
    arguments = x, ids, weights, with_adapters(experts, dtype=jnp.float32), dy
    check(backend, arguments, POWERS_OF_TWO, weight_input=True)


def awkward_operands(size, dtype):
    """Tiny gradients, zero blocks, an outlier in x and an outlier channel in dy."""
    x, ids, weights, experts, dy = operands(dtype=dtype)
    x, dy = x.at[128:].set(0).at[3, 5].set(300), dy.at[:, 7].multiply(1e3).at[:20].set(0)
    experts = jax.tree.map(lambda w: w.at[1].set(0) if w is experts.w_gate else w, experts)
    return x, ids, weights, experts, (dy * size).astype(dtype)


@on(XLA_SLOW, TRITON_SLOW)
def test_awkward_values_get_the_references_codes_in_float32(backend):
    check(backend, awkward_operands(1e-20, jnp.float32))


@on(INTERPRETED_SLOW, CARD, TRITON_CARD)
def test_awkward_values_cost_the_kernels_no_more_than_the_reference(backend):
    """In bfloat16, an outlier's last bit moves a block's scale, and so many of its codes."""
    for size in 1e-6, 1e-20:
        arguments = awkward_operands(size, jnp.bfloat16)
        results = [gradients(*arguments, backend, "fp8_block")]
        results += [gradients(*widened(arguments), "reference", f) for f in ("fp8_block", None)]
        for arrays in zip(*map(jax.tree.leaves, results), strict=True):
            mine, rounded, exact = (np.asarray(array, np.float64) for array in arrays)
            error, due, norm = map(np.linalg.norm, (mine - exact, rounded - exact, exact))
            assert error <= 1.25 * due + 1e-5 * norm < 0.2 * norm


@on(CARD, TRITON_CARD)
@pytest.mark.parametrize("name", ["fp8_block", "mxfp4", "fp8"])
def test_many_tiles_and_bit_equal_repeats(backend, name):
    arguments = operands(3000, 9, 1024, 768, bias=name != "fp8")
    first = check(backend, arguments, name)
    jax.tree.map(np.testing.assert_array_equal, gradients(*arguments, backend, name), first)


@all_slowly
def test_other_formats_pass_gradients_straight_through(backend):
    x, ids, weights, experts, dy = arguments = operands(20, hidden=64, inner=64)
    values = moe_jax.dequantize(moe_jax.quantize(experts, "mxfp4"))
    expected = gradients(*widened((x, ids, weights, values, dy)), "reference", None)
    assert_all_close(check(backend, arguments, "mxfp4"), expected, 1e-2)


@on("xla", pytest.param("reference", marks=pytest.mark.slow), INTERPRETED_SLOW, CARD, TRITON_CARD)
@pytest.mark.parametrize("name", ["fp8_block", pytest.param("int4", marks=pytest.mark.slow)])
@pytest.mark.ci_sample("fp8_block-*", "int4-xla")
def test_the_forward_pass_is_that_of_quantize(backend, name):
    x, ids, weights, experts, _ = arguments = operands()
    quantised = moe_jax.quantize(experts, name)
    expected = moe_jax.apply_experts(x, ids, weights, quantised, backend=backend)
    y = moe_jax.apply_experts(x, ids, weights, experts, backend=backend, compute_format=name)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(gradients(*arguments, backend, name)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_the_module_rounds_its_float32_parameters(dtype):
    def layer(**options):
        return moe_jax.MoE(128, 128, 4, 2, dtype=dtype, rngs=nnx.Rngs(0), **options)

    x, call = normal(0, (9, 128)), nnx.jit(lambda layer, x: layer(x))
    y = call(layer(compute_format="fp8_block"), x)
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(y, call(moe_jax.quantize(layer(), "fp8_block"), x))


@on(XLA_SLOW, CARD)
def test_under_remat_scan_and_vmap(backend):
    x, ids, weights, experts, dy = operands(bias=False)
    _, dx, _, d_experts = gradients(x, ids, weights, experts, dy, backend, "fp8_block")

    @jax.checkpoint
    def layer(x, experts):
        options = {"experts": experts, "backend": backend, "compute_format": "fp8_block"}
        halves = jax.tree.map(lambda a: a.reshape(2, 75, -1), (x, ids, weights))
        y = jax.vmap(functools.partial(moe_jax.apply_experts, **options))(*halves)
        return y.reshape(x.shape), None

    def loss(x, stack):
        return (jax.lax.scan(layer, x, stack)[0] * dy).sum()

    actual = jax.jit(jax.grad(loss, (0, 1)))(x, jax.tree.map(lambda w: w[None], experts))
    assert_close(actual[0], dx)
    assert_all_close(jax.tree.map(lambda w: w[0], actual[1]), d_experts, 1e-5)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_what_cannot_be_trained_is_refused(backend):
    x, ids, weights, experts, _ = operands(2, inner=64)
    run = functools.partial(moe_jax.apply_experts, x, ids, weights, backend=backend)
    with pytest.raises(ValueError, match="multiples of 128, but they are 128 and 64"):
        run(experts, compute_format="fp8_block")
    with pytest.raises(ValueError, match="static input scales"):
        run(experts, compute_format=moe_jax.WeightFormat("fp8", input_scale=True))
    with pytest.raises(ValueError, match="w_gate is already quantised, as int8"):
        run(moe_jax.quantize(experts, "int8"), compute_format="int8")
