"""Mistakes raise at trace time, and say what came and what would work."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import ClampedSwiGLU, Experts, MoE, RoutingRule, grouped_matmul, route
from tests.support.grouped import OUTER, Numbers

ones = jnp.ones


def apply(x=(3, 8), ids=(3, 2), weights=(3, 2), x_dtype=float, id_dtype=int, w=None, **options):
    experts = Experts(ones((4, 8, 6)), ones((4, 8, 6)), ones((4, 6, 8)))
    experts = dataclasses.replace(experts, **w or {})
    return moe_jax.apply_experts(
        ones(x, x_dtype), ones(ids, id_dtype), ones(weights), experts, **options
    )


def call(x=(3, 8), changes=(), **options):
    layer = MoE(8, 6, 4, 2, shared_intermediate_size=5, rngs=nnx.Rngs(0))
    for name, value in dict(changes).items():
        setattr(layer, name, value)
    return layer(ones(x), **options)


def general(numbers, rhs=(2, 8, 6), **options):
    return moe_jax.grouped_matmul_general(ones((3, 8)), ones(rhs), [1, 2], numbers, **options)


def ragged(lhs=(3, 8), rhs=(2, 8, 6), sizes=(2,), size_dtype=int, **options):
    return grouped_matmul(ones(lhs), ones(rhs), ones(sizes, size_dtype), **options)


CASES = {
    "H = 8, but got (3, 7)": lambda: apply(x=(3, 7)),
    "dtype of x must be float32, bfloat16 or float16, but got int32": lambda: apply(x_dtype=int),
    "ids must hold integers, but its dtype is float32": lambda: apply(id_dtype=float),
    "leading axes (3,), but got (4, 2)": lambda: apply(ids=(4, 2)),
    "leading axes (3,), but got (3,)": lambda: apply(ids=(3,)),
    "weights must have shape ids.shape = (3, 2), but got (3, 1)": lambda: apply(weights=(3, 1)),
    "w_down must have shape [E, I, H] = (4, 6, 8), but got (4, 8, 6)": lambda: apply(
        w={"w_down": ones((4, 8, 6))}
    ),
    "b_up must have shape [E, I] = (4, 6), but got (6,)": lambda: apply(w={"b_up": ones(6)}),
    "w_up must have shape [E, H, I], but got (8, 6)": lambda: apply(w={"w_up": ones((8, 6))}),
    "w_down must be an array, but got None": lambda: apply(w={"w_down": None}),
    "'swiglu' is gated, but experts.w_gate is None": lambda: apply(w={"w_gate": None}),
    "'relu' is ungated": lambda: apply(activation="relu"),
    "one of swiglu, geglu": lambda: apply(activation="swish"),
    "or a function, but got <": lambda: apply(activation=moe_jax.ClampedSwiGLU),
    "backend must be one of auto, hopper, triton, xla, reference": lambda: apply(backend="cuda"),
    "weight_input must be true or false": lambda: apply(weight_input="no"),
    "experts must be a moe_jax.Experts": lambda: moe_jax.apply_experts(1, 1, 1, {}),
    "tokens × top_k is 2,147,483,648": lambda: apply(x=(2**28, 8), ids=(2**28, 8)),
    "top_k must be between 1 and 4, but got 5": lambda: route(ones((3, 4)), 5),
    "top_k must be an integer": lambda: route(ones((3, 4)), 2.0),
    "bias must have shape [E] = (4,)": lambda: route(ones((3, 4)), 2, bias=ones(3)),
    "rule must be a moe_jax.RoutingRule": lambda: route(ones((3, 4)), 2, "softmax"),
    "got a scalar": lambda: route(1.0, 1),
    "between 1 and 65536, but got 65537": lambda: route(ones((1, 2**16 + 1)), 1),
    "num_groups must divide": lambda: route(ones((3, 4)), 1, RoutingRule(num_groups=3)),
    "hold only 2 experts": lambda: route(ones((3, 4)), 3, RoutingRule(num_groups=2)),
    "score must be one of softmax, sigmoid": lambda: RoutingRule("tanh"),
    "top_groups must be between 1 and 2": lambda: RoutingRule(num_groups=2, top_groups=3),
    "scale must be finite": lambda: RoutingRule(scale=float("nan")),
    "limit must be positive": lambda: ClampedSwiGLU(limit=0),
    "lhs must have shape [M, K]": lambda: ragged(lhs=(8,)),
    "= (2, 8, 6), but got (2, 7, 6)": lambda: ragged(rhs=(2, 7, 6)),
    "group_sizes must have shape [G] = (2,)": lambda: ragged(sizes=(3,)),
    "group_sizes must hold integers": lambda: ragged(size_dtype=float),
    "no product with preferred_element_type=half!": lambda: ragged(preferred_element_type="half!"),
    "group_offset must be between 0 and 1": lambda: ragged(sizes=(3,), group_offset=2),
    "group_offset must be between 0 and 0": lambda: ragged(group_offset=np.int32(1)),
    "group_offset must be one integer": lambda: ragged(group_offset=[0, 1]),
    "groups in rhs, must be between 1 and 1": lambda: ragged(sizes=(1,), group_offset=0),
    "needs a mesh": lambda: ragged(out_sharding=jax.P("x")),
    "needs jax_enable_x64": lambda: ragged(precision="F64_F64_F64"),
    "must be a jax.lax.RaggedDotDimensionNumbers": lambda: general(((1,), (1,))),
    "no batch axis": lambda: general(Numbers((([1], [1]), ([0], [0])), [0], [2])),
    "it holds none": lambda: general(OUTER, rhs=(3, 6), group_offset=0),
    "precision must be None": lambda: ragged(precision="best"),
    "the number of rows, is 1,073,741,825": lambda: ragged(lhs=(2**30 + 1, 8)),
    "hidden_size must be at least 1": lambda: MoE(0, 6, 4, 2, rngs=nnx.Rngs(0)),
    "top_k must be between 1 and 4, but got 8": lambda: moe_jax.linen.MoE(8, 6, 4, 8),
    "shared_intermediate_size is 0": lambda: MoE(
        8, 6, 4, 2, use_shared_gate=True, rngs=nnx.Rngs(0)
    ),
    "param_dtype must be float32": lambda: MoE(8, 6, 4, 2, param_dtype=jnp.int8, rngs=nnx.Rngs(0)),
    "rngs must be an nnx.Rngs": lambda: MoE(8, 6, 4, 2, rngs=0),
    "parameters are w_router, w_gate": lambda: MoE(
        8, 6, 4, 2, param_metadata={"kernel": {}}, rngs=nnx.Rngs(0)
    ),
    "param_metadata['w_up'] must be a mapping": lambda: MoE(
        8, 6, 4, 2, param_metadata={"w_up": ("d",)}, rngs=nnx.Rngs(0)
    ),
    "to values, but got ['w_up']": lambda: MoE(
        8, 6, 4, 2, param_metadata=["w_up"], rngs=nnx.Rngs(0)
    ),
    "to values, but got 3": lambda: moe_jax.linen.MoE(8, 6, 4, 2, param_metadata=3),
    "Name every axis": lambda: MoE(
        8,
        6,
        4,
        2,
        kernel_init=nnx.with_partitioning(nnx.initializers.ones, (None, "d")),
        rngs=nnx.Rngs(0),
    ),
    "hidden_size = 8, but got (3, 9)": lambda: call(x=(3, 9)),
    "mask must have shape x.shape[:-1] = (3,)": lambda: call(mask=ones((3, 1), bool)),
    "mask must hold booleans or integers": lambda: call(mask=ones(3)),
    "routes must be a pair": lambda: call(routes=ones((3, 2), int)),
    "(8, 4), but got (8, 16)": lambda: call(changes={"w_router": nnx.Param(ones((8, 16)))}),
    "b_router is set": lambda: call(changes={"b_router": nnx.Param(ones(4))}),
    "b_gate is missing": lambda: call(changes={"use_bias": True}),
}


@pytest.mark.parametrize("message", CASES)
def test_names_the_cause(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        jax.eval_shape(CASES[message])
