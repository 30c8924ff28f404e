"""The Triton kernels compile for each kind of card, into code that can be fast."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.plans import Plan
from moe_jax._backends.triton.tactics import TritonTactic
from moe_jax._experts.activations import resolve_activation
from moe_jax._tuning import trial
from moe_jax._tuning.trial import with_gradients
from tests.support.compiler import compile_for_h100, spec
from tests.support.grouped import OUTER, PLAIN, TRANSPOSED
from tests.support.marks import slow_except
from tests.support.targets import CARDS, assume_card, needs_triton
from tests.support.triton_compiler import compile_kernels

pytestmark = [pytest.mark.compile, needs_triton]
slow = pytest.mark.slow
every_card = pytest.mark.parametrize("card", CARDS)
layer = functools.partial(moe_jax.apply_experts, backend="triton")

_MATMULS = {"up", "down", "activation_gradient", "input_gradient", "weight_gradient"}
_LARGE_TILE_INSTRUCTION = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma", 100: "tcgen05.mma"}


def operands(tokens, dtype=jnp.bfloat16, weight_format=None, hidden=2048, inner=1024):
    up, down = spec(64, hidden, inner, dtype=dtype), spec(64, inner, hidden, dtype=dtype)
    experts = moe_jax.Experts(up, up, down)
    if weight_format:
        experts = jax.eval_shape(lambda experts: moe_jax.quantize(experts, weight_format), experts)
    routes = spec(tokens, 8, dtype=jnp.int32), spec(tokens, 8, dtype=jnp.float32)
    return spec(tokens, hidden, dtype=dtype), *routes, experts


def clean_matmuls(card, function, *arguments):
    """Checks all the kernels, and returns those that multiply."""
    kernels = compile_kernels(card, function, *arguments)
    for kernel in kernels:
        assert f".target sm_{CARDS[card].capability}" in kernel.ptx
        assert (kernel.spill_bytes, kernel.warnings) == (0, []), kernel
        assert kernel.smem_bytes <= CARDS[card].smem_bytes, kernel
        assert not re.search(r"\b(atom|red)\.\S*f(16|32)", kernel.ptx), kernel
    matmuls = [kernel for kernel in kernels if kernel.name.removeprefix("moe_") in _MATMULS]
    assert len(matmuls) >= 2
    for kernel in matmuls:
        assert re.search(r"cp\.async\.cg\.shared\.global .*0x10", kernel.ptx), kernel  # 16 bytes.
    return matmuls


@pytest.mark.parametrize("card", slow_except(CARDS, "A100", "B200"))
def test_one_token_takes_four_launches(card):
    kernels = compile_kernels(card, layer, *operands(1))
    assert [kernel.name for kernel in kernels] == ["moe_sort", "moe_up", "moe_down", "moe_combine"]


@every_card
@slow
@pytest.mark.ci_sample("A100", "B200")
def test_a_training_step_is_pipelined_on_the_best_tensor_cores(card):
    matmuls = clean_matmuls(card, with_gradients(layer), *operands(8192))
    assert {kernel.name.removeprefix("moe_") for kernel in matmuls} == _MATMULS
    for kernel in matmuls:
        assert _LARGE_TILE_INSTRUCTION[CARDS[card].capability] in kernel.ptx
        assert re.search(r"cp\.async\.wait_group\s+[1-9]", kernel.ptx), kernel
        assert "cp.async.ca" not in kernel.ptx, kernel  # Which copies less than 16 bytes.
        assert "st.global.v4" in kernel.ptx, kernel


@pytest.mark.parametrize(
    ("card", "dtypes", "numbers", "instruction"),
    [
        ("B200", ("bfloat16", "bfloat16", "float32"), PLAIN, "kind::f16"),
        ("A100", ("int8", "int8", "int32"), PLAIN, "s8.s8"),
        ("A100", ("float8_e5m2", "float8_e4m3fn", "bfloat16"), TRANSPOSED, "bf16.bf16"),
        ("L40S", ("float8_e5m2", "float8_e4m3fn", "bfloat16"), PLAIN, "e5m2.e4m3"),
        ("H100", ("bfloat16", "int8", "bfloat16"), PLAIN, "bf16.bf16"),
        ("H100", ("int8", "int8", "int32"), OUTER, "s8.s8"),
    ],
)
@slow
def test_a_grouped_matmul_in_other_dtypes(card, dtypes, numbers, instruction):
    def multiply(*operands):
        return moe_jax.grouped_matmul_general(*operands, numbers, None, dtypes[2], backend="triton")

    rhs = spec(*((8192, 2048) if numbers is OUTER else (8, 2048, 2048)), dtype=dtypes[1])
    shapes = spec(8192, 2048, dtype=dtypes[0]), rhs, spec(8, dtype=jnp.int32)
    (kernel,) = compile_kernels(card, multiply, *shapes)
    assert (kernel.spill_bytes, kernel.warnings) == (0, [])
    assert kernel.smem_bytes <= CARDS[card].smem_bytes
    assert instruction in kernel.ptx


@pytest.mark.parametrize("card", ["A100", "H100"])  # Without and with fp8 tensor cores.
@slow
@pytest.mark.ci_sample("H100")
def test_a_training_step_in_fp8(card):
    step = with_gradients(functools.partial(layer, compute_format="fp8_block"))
    matmuls = clean_matmuls(card, step, *operands(8192))
    assert {kernel.name.removeprefix("moe_") for kernel in matmuls} == _MATMULS
    assert all(bool(re.search(r"mma\S*e4m3", k.ptx)) == CARDS[card].has_fp8 for k in matmuls)


def tf32_products(card, tokens, precision):
    with jax.default_matmul_precision(precision):
        matmuls = clean_matmuls(card, layer, *operands(tokens, jnp.float32))
    return [len(re.findall(r"mma\S*tf32", kernel.ptx)) for kernel in matmuls]


@every_card
@slow
@pytest.mark.ci_sample("L40S")
def test_float32(card):
    assert all(tf32_products(card, 8192, "default"))
    assert all(tf32_products(card, 32, "highest"))


@slow
def test_a_float32_step_on_hopper_rounds_only_one_operand_in_its_loops():
    with jax.default_matmul_precision("default"):
        matmuls = clean_matmuls("H100", with_gradients(layer), *operands(8192, jnp.float32))
    assert {kernel.name.removeprefix("moe_") for kernel in matmuls} == _MATMULS
    for kernel in matmuls:
        loop = kernel.ptx[kernel.ptx.index("cp.async.wait_group") : kernel.ptx.rindex("wgmma.mma")]
        assert "st.shared" not in loop and "stmatrix" not in loop, kernel
        assert "cp.async.ca" not in kernel.ptx, kernel


@slow
def test_the_highest_precision_takes_three_tf32_products():
    rounded, exact = (tf32_products("A100", 32, each) for each in ("default", "highest"))
    assert exact == [3 * count for count in rounded]


@every_card
@pytest.mark.parametrize(
    ("weight_format", "tokens", "dtype"),
    [
        ("fp8", 32, jnp.bfloat16),
        ("fp8_block", 8192, jnp.bfloat16),
        ("int8", 128, jnp.float32),
        (moe_jax.WeightFormat("int4", 32, zero_point=True), 8192, jnp.float16),
        ("mxfp4_fp8", 1, jnp.bfloat16),
        ("nvfp4", 256, jnp.bfloat16),
    ],
    ids=["fp8", "fp8_block", "int8", "int4", "mxfp4_fp8", "nvfp4"],
)
@slow
@pytest.mark.ci_sample(
    "fp8-B200",
    "fp8_block-A100",
    "fp8_block-L40S",
    "int8-A100",
    "int4-H100",
    "mxfp4_fp8-L40S",
    "nvfp4-H100",
)
def test_weight_formats_on_sizes_that_no_tile_divides(card, weight_format, tokens, dtype):
    matmuls = clean_matmuls(card, layer, *operands(tokens, dtype, weight_format, 2880, 2880))
    if weight_format == "fp8_block":
        assert not any("ld.global.b8" in kernel.ptx for kernel in matmuls)
        multiplies_fp8 = re.search(r"mma\S*(e4m3|f8f6f4)", matmuls[0].ptx)
        assert bool(multiplies_fp8) == CARDS[card].has_fp8


@every_card
@pytest.mark.parametrize(
    ("weight_format", "dtype"), [(None, jnp.bfloat16), (None, jnp.float32), ("int8", jnp.bfloat16)]
)
@slow
@pytest.mark.ci_sample("*-L40S")
def test_the_tactics_with_most_in_flight_fit_shared_memory(card, weight_format, dtype):
    arguments = operands(512, dtype, weight_format)
    with assume_card(card):
        matmuls = BACKENDS["triton"].job(arguments[-1], 8, dtype, is_training=False).matmuls

    def in_flight(tactic):
        return tactic.tile_rows, tactic.tile_columns * tactic.depth * tactic.stages

    plan = Plan(**{name: max(choices.tactics, key=in_flight) for name, choices in matmuls.items()})
    with jax.default_matmul_precision("highest"):
        clean_matmuls(card, with_plan(plan), *arguments)


def with_plan(plan):
    return trial.layer_on("triton", resolve_activation("swiglu"), plan)


@slow
def test_the_check_sees_spills():
    too_wide = TritonTactic(tile_rows=128, tile_columns=128, depth=16, warps=4, stages=2)
    kernels = compile_kernels("A100", with_plan(Plan(too_wide, too_wide)), *operands(512))
    assert "moe_up" in {kernel.name for kernel in kernels if kernel.spill_bytes}


@slow
def test_xla_hands_the_kernels_their_weights_with_no_copy():
    arguments = operands(1, weight_format="fp8_block")
    report = compile_for_h100(layer, *arguments)
    assert report.hlo.count('custom_call_target="triton_kernel_call') == 6
    assert report.scratch_bytes < arguments[-1].w_up.nbytes / 64
