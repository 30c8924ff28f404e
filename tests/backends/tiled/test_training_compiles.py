"""The backward pass compiles for an H100 into kernels, and holds no more than it must."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import moe_jax
from moe_jax._experts.activations import ACTIVATIONS
from tests.support.compiler import assert_clean, compile_for_h100, spec
from tests.support.targets import assume_h100

TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 8192, 2048, 1024, 64, 8
PADDED_ROWS = (TOKENS * TOP_K + EXPERTS * 127) // 128 * 128
PREACTIVATION_BYTES = 2 * PADDED_ROWS * INNER * 2
X = spec(TOKENS, HIDDEN)


def make_layer(**settings):
    sizes = HIDDEN, INNER, EXPERTS, TOP_K
    return moe_jax.MoE(*sizes, **{"param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)} | settings)


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def saved_beyond_arguments(wrap=lambda function: function):
    def residuals(x, ids, weights, experts):
        def layer(x, weights, experts):
            return moe_jax.apply_experts(x, ids, weights, experts)

        return jax.vjp(wrap(layer), x, weights, experts)[1]

    routes = spec(TOKENS, TOP_K, dtype=jnp.int32), spec(TOKENS, TOP_K, dtype=jnp.float32)
    arguments = X, *routes, jax.eval_shape(lambda: make_layer().experts)
    with assume_h100():
        return nbytes(jax.eval_shape(residuals, *arguments)) - nbytes(arguments)


def test_saves_only_the_preactivations_and_the_routing():
    assert saved_beyond_arguments() == pytest.approx(PREACTIVATION_BYTES, abs=8 * PADDED_ROWS)


@pytest.mark.parametrize(
    ("names", "least", "most"),
    [
        ((), 0, 0),
        (("moe_routing",), 4 * PADDED_ROWS, 8 * PADDED_ROWS),
        (
            ("moe_preactivations",),
            PREACTIVATION_BYTES + 4 * PADDED_ROWS,
            PREACTIVATION_BYTES + 8 * PADDED_ROWS,
        ),
    ],
)
def test_remat_saves_what_is_named(names, least, most):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    assert least <= saved_beyond_arguments(lambda f: jax.checkpoint(f, policy=policy)) <= most


def step(layer, x):
    y, pull_back = jax.vjp(lambda layer, x: layer(x), layer, x)
    return y, pull_back(x)


@pytest.mark.compile
@pytest.mark.parametrize(
    "activation",
    [
        "swiglu",
        *(
            pytest.param(activation, marks=pytest.mark.slow)
            for activation in [*list(ACTIVATIONS)[1:], moe_jax.ClampedSwiGLU()]
        ),
    ],
    ids=str,
)
@pytest.mark.ci_sample("Clamped*")
def test_the_step_is_kernels_with_no_copy_of_the_weights(activation):
    layer = nnx.eval_shape(lambda: make_layer(activation=activation, use_bias=True))
    report = compile_for_h100(step, layer, X)
    forward = "gating", "sort", "up", "down", "combine"
    backward = "activation_gradient", "input_gradient", "combine", *["weight_gradient"] * 2
    assert_clean(report, *forward, *backward)
    assert not any(re.search(r"\b(atom|red)\.global", kernel.ptx) for kernel in report.kernels)
    assert " while(" not in report.hlo
    makers = re.findall(rf"= bf16\[{EXPERTS},\d{{4}},\d{{4}}\]\S* ([\w-]+)\(", report.hlo)
    assert set(makers) == {"parameter", "custom-call"}


def make_stack(**settings):
    build = nnx.vmap(lambda key: make_layer(rngs=nnx.Rngs(key), **settings))
    return nnx.eval_shape(lambda: build(jax.random.split(jax.random.key(0), 3)))


@nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
def through_stack(layer, x):
    return x + layer(x)


@pytest.mark.compile
@pytest.mark.parametrize("weight_format", [None, pytest.param("mxfp4", marks=pytest.mark.slow)])
def test_scan_does_not_copy_a_layers_weights(weight_format):
    stack = make_stack(weight_format=weight_format)
    layer = nnx.eval_shape(lambda: make_layer(weight_format=weight_format))

    def own_scratch(function, layer):
        """Without the router's cuBLAS workspace, which XLA makes larger inside a loop."""
        report = compile_for_h100(function, layer, spec(4, HIDDEN))
        workspaces = re.findall(r"s8\[(\d+)\]\S* custom-call\(.*__cublas", report.hlo)
        return report.scratch_bytes - max(map(int, workspaces), default=0)

    alone = own_scratch(lambda layer, x: x + layer(x), layer)
    scanned = own_scratch(through_stack, stack)
    assert scanned < alone + nbytes(layer) / 100


@pytest.mark.compile
@pytest.mark.slow
def test_nor_does_its_gradient():
    stack = make_stack()
    gradient = nnx.grad(lambda x, stack: through_stack(stack, x).sum().astype(jnp.float32))
    assert compile_for_h100(gradient, spec(4, HIDDEN), stack).scratch_bytes < nbytes(stack) / 3 / 4


@pytest.mark.compile
@pytest.mark.slow
def test_inside_shard_map_and_vmap():
    def split(layer, x):
        specs = {
            "in_specs": (jax.P(), jax.P("x")),
            "out_specs": (jax.P("x"), (jax.P(), jax.P("x"))),
        }
        return jax.shard_map(step, mesh=jax.typeof(x).sharding.mesh, **specs)(layer, x)

    layer = nnx.eval_shape(lambda: make_layer(use_bias=True))
    assert (
        len(compile_for_h100(split, layer, X, axis_type=jax.sharding.AxisType.Auto).kernels) == 10
    )
    assert len(compile_for_h100(jax.vmap(step, (None, 0)), layer, spec(2, 9, HIDDEN)).kernels) == 10


@pytest.mark.compile
@pytest.mark.slow
def test_grouped_matmul():
    def gradients(lhs, rhs, sizes):
        y, pull_back = jax.vjp(lambda *pair: moe_jax.grouped_matmul(*pair, sizes), lhs, rhs)
        return pull_back(y)

    report = compile_for_h100(gradients, X, spec(8, HIDDEN, 2880), spec(8, dtype=jnp.int32))
    assert_clean(report, "grouped_matmul", "grouped_matmul", "weight_gradient")


def weight_sized_results(report):
    """The operations that make an array with as many elements as a stack of matrices."""
    shapes = f"{EXPERTS},(?:{HIDDEN},{INNER}|{INNER},{HIDDEN})"
    return set(re.findall(rf"= \(?(\w+)\[{shapes}\]\S* ([\w-]+)\(", report.hlo))


@pytest.mark.compile
@pytest.mark.slow
def test_adapters_over_frozen_weights_make_nothing_of_their_size():
    layer = nnx.eval_shape(lambda: make_layer(weight_format="mxfp4", lora_rank=16))
    gradient = nnx.grad(
        lambda layer, x: layer(x).astype(jnp.float32).sum(),
        argnums=(nnx.DiffState(0, nnx.LoRAParam), 1),
    )
    report = compile_for_h100(gradient, layer, X)
    assert {"moe_activation_gradient", "moe_adapter_gradient"} <= {k.name for k in report.kernels}
    assert not weight_sized_results(report)
    assert " while(" not in report.hlo


@pytest.mark.compile
@pytest.mark.slow
def test_in_fp8_every_matmul_is_on_the_fp8_cores_and_writes_float32_gradients():
    settings = {"param_dtype": jnp.float32, "dtype": jnp.bfloat16, "compute_format": "fp8_block"}
    report = compile_for_h100(step, nnx.eval_shape(lambda: make_layer(**settings)), X)
    products = {
        k.name: set(re.findall(r"wgmma\.mma_async\S*\.(\w+)", k.ptx)) for k in report.kernels
    }
    matmuls = "up", "down", "activation_gradient", "input_gradient", "weight_gradient"
    assert {n: kinds for n, kinds in products.items() if kinds} == {
        f"moe_{n}": {"e4m3"} for n in matmuls
    }
    assert not any(kernel.spill_bytes or kernel.warnings for kernel in report.kernels)
    assert weight_sized_results(report) == {("f32", "parameter"), ("f32", "custom-call")}
