"""What only the Triton kernels have, and a short tour of the behaviour suite for every test run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax._backends.triton.tactics import TritonTactic
from moe_jax._quant.array import pack_matrix
from moe_jax._quant.schemes import Parts
from moe_jax._tuning.trial import with_gradients
from pallas_kernels.contract import Operands, table_from_sizes
from tests.backends.tiled import test_quantized_kernels as quantized
from tests.ops import test_gradients as gradients
from tests.support.data import assert_close, normal, random_experts, random_routes
from tests.support.meshes import parallel_over
from tests.support.targets import (
    TRITON,
    TRITON_CARD,
    TRITON_INTERPRETED,
    TRITON_SLOW,
    kernels_of,
    needs_triton,
    on,
    triton_interpreted,
)

pytestmark = needs_triton
always = on(TRITON_INTERPRETED, TRITON_CARD)


@always
def test_a_training_step_on_odd_sizes(backend):
    experts = random_experts(2, 72, 41, bias=True)
    gradients.check(backend, normal(0, (9, 72)), *random_routes(9, 2, 2), experts)


@always
@pytest.mark.parametrize("name", ["fp8_block", "nvfp4"])
def test_quantised_weights_on_odd_sizes(backend, name):
    quantized.check(backend, moe_jax.quantize(random_experts(2, 136, 41, bias=True), name), 3)


@pytest.mark.parametrize("tokens", [3, pytest.param(70, marks=pytest.mark.slow)])
def test_fp8_on_a_card_with_no_fp8_tensor_cores(tokens):
    with triton_interpreted("A100"):
        experts = moe_jax.quantize(random_experts(2, 136, 41), "fp8_block")
        quantized.check("triton", experts, tokens)


def test_such_a_card_decodes_every_fp8_code():
    codes = np.zeros((128, 256), np.uint8)
    codes[5] = np.arange(256)
    parts = Parts(codes.view(jnp.float8_e4m3fn), np.ones((1, 1), np.float32))
    rhs = jax.tree.map(lambda a: a[None], pack_matrix(parts, moe_jax.WeightFormat("fp8")))
    with triton_interpreted("A100"):
        lhs = 448 * jnp.eye(1, 128, 5)
        decoded = moe_jax.grouped_matmul(lhs, rhs, jnp.array([1]), backend="triton") / 448
    np.testing.assert_allclose(decoded[0], parts.codes[5].astype(np.float32), rtol=1e-6)


@on(*TRITON)
def test_every_bfloat16_gets_the_nearest_fp8_code(backend):
    values = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    values = np.resize(values[np.abs(values) <= 448], (18, 2047))
    x = np.pad(values, ((0, 0), (0, 1)), constant_values=448)  # So that every scale is 1.
    codes, _ = kernels_of(backend).quantize_rows(jnp.asarray(x, jnp.bfloat16), "row")
    expected = x.astype(jnp.float8_e4m3fn)
    np.testing.assert_array_equal(np.asarray(codes).view(np.uint8), expected.view(np.uint8))


@on(*TRITON)
@pytest.mark.parametrize(("precision", "tolerance"), [("default", 4e-4), ("highest", 1e-5)])
def test_float32_has_the_precision_asked_for_in_both_passes(backend, precision, tolerance):
    """Operands that were cut off to TF32, rather than rounded, would have twice the error."""
    lhs, rhs = normal(0, (40, 128), jnp.float32), normal(1, (2, 128, 128), jnp.float32)

    def both_passes(multiply):
        y, pull_back = jax.vjp(lambda *a: multiply(*a, jnp.array([15, 25])), lhs, rhs)
        return y, *pull_back(lhs)

    ours = functools.partial(moe_jax.grouped_matmul, precision=precision, backend=backend)
    with jax.default_matmul_precision("default"):
        actual = both_passes(ours)
    for pair in zip(actual, both_passes(jax.lax.ragged_dot), strict=True):
        assert_close(*pair, tolerance)


@on(TRITON_SLOW)
def test_gradients_on_a_mesh_are_summed_over_its_devices(backend):
    """They would not be if the kernels' outputs were typed as the same on all."""
    arguments = normal(0, (8, 64)), *random_routes(8, 4, 2), random_experts(4, bias=True)
    options = {"backend": backend, "parallel": parallel_over(expert=2, tensor=2)}
    actual = jax.jit(with_gradients(functools.partial(moe_jax.apply_experts, **options)))
    exact = with_gradients(functools.partial(moe_jax.apply_experts, backend="reference"))
    gradients.assert_all_close(actual(*arguments), exact(*gradients.widened(arguments)), 1e-2)


@on(TRITON_SLOW)  # On a card, the behaviour suite has a whole layer of this size.
def test_rows_past_two_to_the_31_elements(backend):
    last, row, w = 2**25, normal(0, (1, 64)), normal(1, (1, 64, 64))
    x = jax.jit(lambda row: jnp.pad(row, ((last, 0), (0, 0))))(row)
    kernels, table = kernels_of(backend), table_from_sizes(jnp.array([1]), 1, 16)
    np.testing.assert_array_equal(kernels.combine(x, jnp.array([[last]]), None, x.dtype), row)
    tactic, gather = TritonTactic(16, 64, 64, warps=4, stages=2), jnp.full(16, last)
    product, _ = kernels.tiled_matmul(Operands(x, (w,), table, gather=gather), tactic=tactic)
    assert_close(product[:1], row.astype(jnp.float32) @ w[0].astype(jnp.float32))


def test_an_activation_that_the_kernels_cannot_compute_is_refused():
    from moe_jax._backends.triton.kernels.formula import trace

    with pytest.raises(NotImplementedError, match="sin"):
        trace(lambda x: [jnp.sin(x)], 1)
    with pytest.raises(NotImplementedError, match="select_n"):
        trace(lambda x: [jax.lax.select_n(np.int32(2), x, x, -x)], 1)
