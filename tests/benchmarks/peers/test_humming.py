"""What Humming is given. Its own side needs a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks._peers import humming
from benchmarks._problems.layer import Workload
from moe_jax._benchmarking import instruments


@pytest.mark.parametrize("name", ["int4+fp8", pytest.param("fp8", marks=pytest.mark.slow)])
def test_its_operands_spell_the_weights_that_the_reference_multiplies(name):
    workload = Workload(2, 1, 256, 128, "swiglu", name)
    experts = humming.exact_experts(workload, jax.jit(workload.make_experts)())
    arrays = humming.operands(workload, experts)
    codes, scales = arrays["codes_in"][1], arrays["scales_in"][1]
    if name == "fp8":
        values = codes.view(jnp.float8_e4m3fn).astype(np.float32)
    else:
        values = np.stack([codes & 15, codes >> 4], -1).reshape(256, -1) - 8.0
    assert (scales.dtype, len(scales)) == (jnp.bfloat16, 256)
    spelled = values * np.repeat(scales.astype(np.float32), 256 // scales.shape[1], axis=1)

    @jax.jit
    def multiplied(w):
        return instruments.exact_operands(jnp.ones((1, 256)), jax.tree.map(lambda a: a[1], w))[1]

    expected = np.concatenate([multiplied(experts.w_gate), multiplied(experts.w_up)], axis=1)
    np.testing.assert_array_equal(spelled.T, expected)


def test_its_time_with_our_sort_and_combine():
    theirs = {"triton_sort": 40, "void process_input_kernel<A>": 3, "void humming<B>": 100}
    ours = {"moe_sort": 2, "moe_quantize": 1, "moe_up": 70, "moe_combine": 5}
    assert humming.without_its_glue(theirs, ours) == (
        "its own kernels: 103.0 µs; with moe-jax's sort and combine: 110.0 µs"
    )
