"""Adapters are a term in each product, over weights in any format."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax._experts.weights import ADAPTER_AXES
from tests.ops.test_gradients import assert_all_close, check, gradients, widened
from tests.support.data import normal, random_experts, random_routes
from tests.support.targets import CARD, INTERPRETED_SLOW, TRITON, TRITON_CARD, XLA_SLOW, on


def with_adapters(experts, rank=4, dtype=jnp.bfloat16, only=("gate", "up", "down")):
    sizes = dict(zip("EHI", experts.w_up.shape, strict=True), R=rank)
    adapters = {
        name: normal(seed, [sizes[axis] for axis in axes], dtype, sizes[axes[1]] ** -0.5)
        for seed, (name, axes) in enumerate(ADAPTER_AXES.items(), 20)
        if name.endswith(only)
    }
    return dataclasses.replace(experts, **adapters)


def merged(experts):
    matrices = {
        f"w_{name}": getattr(experts, f"w_{name}") + a @ getattr(experts, f"lora_b_{name}")
        for name in ("gate", "up", "down")
        if (a := getattr(experts, f"lora_a_{name}")) is not None
    }
    return dataclasses.replace(experts, **matrices, **dict.fromkeys(ADAPTER_AXES))


@pytest.mark.parametrize("weight_input", [False, True])
def test_the_reference_is_that_of_merged_matrices(weight_input):
    experts = widened(with_adapters(random_experts(3, 8, 16, bias=True)))
    x, routes = normal(0, (9, 8), jnp.float32), random_routes(9, 3, 2)

    def loss(experts):
        y = moe_jax.apply_experts(x, *routes, experts, "swiglu", weight_input, "reference")
        return jnp.square(y).sum()

    expected = jax.jit(jax.grad(lambda experts: loss(merged(experts))))(experts)
    assert_all_close(jax.jit(jax.grad(loss))(experts), expected, 1e-5)


@on("xla", INTERPRETED_SLOW, CARD, *TRITON)
def test_float32_adapters_on_bfloat16_matrices(backend):
    experts = with_adapters(random_experts(3, bias=True), dtype=jnp.float32)
    check(backend, normal(0, (20, 64)), *random_routes(20, 3, 2), experts)


@on(XLA_SLOW, INTERPRETED_SLOW, CARD, TRITON_CARD)
def test_some_adapters_with_the_weight_on_the_input(backend):
    experts = with_adapters(random_experts(3), rank=24, only=("up", "down"))
    check(backend, normal(0, (20, 64)), *random_routes(20, 3, 2), experts, weight_input=True)


def check_over_quantised(backend, name, tokens, count, hidden, inner):
    experts = with_adapters(moe_jax.quantize(random_experts(count, hidden, inner), name), rank=16)
    x, routes = normal(0, (tokens, hidden)), random_routes(tokens, count, 2)

    def results(x, adapted, backend):
        *others, d_experts = gradients(x, *routes, adapted, backend)
        return others, [getattr(d_experts, name) for name in ADAPTER_AXES]

    expected = results(widened(x), widened(experts), "reference")
    assert_all_close(results(x, experts, backend), expected, 1e-2)


@on(XLA_SLOW, INTERPRETED_SLOW, CARD, TRITON_CARD)
@pytest.mark.parametrize("name", ["mxfp4", "fp8_block"])
@pytest.mark.ci_sample("mxfp4-interpreted", "fp8_block-xla")
def test_over_quantised_matrices(backend, name):
    check_over_quantised(backend, name, 20, 2, 128, 128)


@on(CARD, TRITON_CARD)
@pytest.mark.parametrize("name", ["int4", "nvfp4", "fp8"])
def test_many_tiles_over_quantised_matrices(backend, name):
    check_over_quantised(backend, name, 3000, 8, 1024, 768)


def test_xla_makes_no_gradient_for_a_frozen_base():
    base, routes = random_experts(3, 24, 40), random_routes(9, 3, 2)
    adapters = {name: getattr(with_adapters(base), name) for name in ADAPTER_AXES}

    def loss(adapters, base):
        experts = dataclasses.replace(base, **adapters)
        return moe_jax.apply_experts(normal(0, (9, 24)), *routes, experts, backend="xla").sum()

    def float32_stacks(argnums):
        program = str(jax.make_jaxpr(jax.grad(loss, argnums))(adapters, base))
        return "f32[3,24,40]" in program or "f32[3,40,24]" in program

    assert float32_stacks((0, 1))
    assert not float32_stacks(0)
