"""The kernels compile for an H100, into code that can be fast."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental.mosaic import gpu as mgpu

import moe_jax
from pallas_kernels.contract import Operands, TileTable
from pallas_kernels.hopper.matmul.kernel import tiled_matmul
from pallas_kernels.hopper.matmul.tactic import HopperTactic
from tests.support.compiler import assert_clean, compile_for_h100, spec
from tests.support.grouped import TRANSPOSED
from tests.support.marks import slow_except
from tests.support.tactics import FORMS, TACTICS
from tests.support.targets import H100

pytestmark = pytest.mark.compile


def compile_matmul(matrices, tactic):
    ints, rows = functools.partial(spec, dtype=jnp.int32), 50 * tactic.tile_rows
    operands = Operands(
        spec(rows, 2880),
        (spec(8, 2880, 2880),) * matrices,
        TileTable(ints(1), ints(50), ints(50), ints(50)),
        (spec(8, 2880),) * matrices,
        row_scales=spec(rows, dtype=jnp.float32),
        gather=ints(rows),
    )
    activation = moe_jax.ClampedSwiGLU() if matrices == 2 else None
    matmul = functools.partial(tiled_matmul, tactic=tactic, gpu=H100, activation=activation)
    return compile_for_h100(matmul, operands)


@pytest.mark.parametrize(
    ("matrices", "tactic"),
    [pytest.param(*pair, marks=() if pair in FORMS else pytest.mark.slow) for pair in TACTICS],
    ids=str,
)
def test_every_tactic_with_the_heaviest_epilogue(matrices, tactic):
    assert_clean(compile_matmul(matrices, tactic), "matmul")


def test_the_check_sees_spills():
    too_wide = HopperTactic(tile_rows=64, tile_columns=256, stages=3, consumers=1, swap=True)
    (kernel,) = compile_matmul(2, too_wide).kernels
    assert kernel.spill_bytes


def test_a_jax_in_which_only_some_threads_arrive_is_refused(monkeypatch):
    arrive = mgpu.BarrierRef.arrive

    def arrive_once(barrier, **_):
        arrive(barrier, 128, predicate=mgpu.single_thread_predicate(mgpu.ThreadSubset.WARPGROUP))

    monkeypatch.setattr(mgpu.BarrierRef, "arrive", arrive_once)
    tactic = HopperTactic(tile_rows=16, tile_columns=64, stages=5, consumers=1, swap=True)
    with pytest.raises(NotImplementedError, match="does not support this version of JAX"):
        compile_matmul(1, tactic)


def test_the_checks_on_a_programs_text_see_what_they_look_for():
    def wasteful(x, count):
        looped = jax.lax.fori_loop(0, count, lambda _, y: jnp.sin(y), x)
        return x, jax.lax.cond(count > 1, jnp.cumsum, jnp.flip, looped)

    hlo = compile_for_h100(wasteful, spec(4096), spec(dtype=jnp.int32)).hlo
    assert [op for op in ("while", "conditional", "fusion", "copy") if f" {op}(" not in hlo] == []


def abstract_layer(*sizes, dtype=jnp.bfloat16, **settings):
    return nnx.eval_shape(
        lambda: moe_jax.MoE(*sizes, param_dtype=dtype, rngs=nnx.Rngs(0), **settings)
    )


LAYERS = {
    "olmoe": (8192, jnp.bfloat16, (2048, 1024, 64, 8), {}),
    "gpt-oss": (1, jnp.float16, (2880, 2880, 32, 4), {"activation": moe_jax.ClampedSwiGLU()}),
    "ungated": (512, jnp.bfloat16, (2048, 1408, 60, 4), {"activation": "relu2", "use_bias": True}),
    "most experts": (
        38_000,
        jnp.bfloat16,
        (7168, 2048, 1024, 8),
        {
            "activation": "geglu",
            "routing": moe_jax.RoutingRule("sigmoid", num_groups=8, top_groups=4),
            "use_selection_bias": True,
        },
    ),
}


@pytest.mark.parametrize("name", slow_except(LAYERS, "olmoe"))
def test_the_layer_is_five_kernels_with_no_copy_of_its_weights(name):
    tokens, dtype, sizes, settings = LAYERS[name]
    layer = abstract_layer(*sizes, dtype=dtype, **settings)
    report = compile_for_h100(lambda layer, x: layer(x), layer, spec(tokens, sizes[0], dtype=dtype))
    assert_clean(report, "gating", *["sort"] * (tokens > 1), "up", "down", "combine")
    hidden, inner, experts, top_k = sizes
    padded_rows = tokens * top_k + min(experts, tokens * top_k) * 128
    assert report.scratch_bytes < 1.1 * padded_rows * (hidden + inner) * 2
    # XLA runs loops and branches from the host, which would wait for the GPU.
    assert " while(" not in report.hlo
    assert " conditional(" not in report.hlo


def test_identical_layers_share_their_compiled_kernels():
    def model(layers, x):
        return functools.reduce(lambda x, layer: x + layer(x), layers, x)

    layer = abstract_layer(128, 64, 8, 2)
    report = compile_for_h100(model, [layer] * 4, spec(32, 128))
    assert report.hlo.count('custom_call_target="mosaic_gpu') == 4 * 5
    assert_clean(report, "gating", "sort", "up", "down", "combine")


@pytest.mark.parametrize("rows", [10, 500, 10_000])
def test_grouped_matmul(rows):
    operands = spec(rows, 1024), spec(8, 1024, 2880), spec(8, dtype=jnp.int32)
    report = compile_for_h100(moe_jax.grouped_matmul, *operands)
    assert_clean(report, "grouped_matmul")
    assert report.scratch_bytes < 2**16
    assert " while(" not in report.hlo


@pytest.mark.parametrize(
    ("dtypes", "instruction"),
    [
        (("int8", "int8", "int32"), "s32.s8.s8"),
        pytest.param(
            ("float8_e5m2", "float8_e4m3fn", "bfloat16"), "e5m2.e4m3", marks=pytest.mark.slow
        ),
    ],
)
def test_8_bit_operands_use_the_8_bit_cores_as_they_lie(dtypes, instruction):
    def multiply(*operands):
        return moe_jax.grouped_matmul_general(*operands, TRANSPOSED, None, dtypes[2])

    operands = spec(5000, 1024, dtype=dtypes[0]), spec(8, 2880, 1024, dtype=dtypes[1])
    report = compile_for_h100(multiply, *operands, spec(8, dtype=jnp.int32))
    assert_clean(report, "grouped_matmul")
    assert instruction in report.kernels[0].ptx
    assert report.scratch_bytes < 2**16


def test_with_64_bit_types_switched_on():
    layer = abstract_layer(128, 128, 8, 2)
    with jax.enable_x64():
        report = compile_for_h100(lambda layer, x: layer(x), layer, spec(9, 128))
    assert_clean(report, "gating", "sort", "up", "down", "combine")


def test_vmap():
    layer = abstract_layer(128, 128, 8, 2)
    report = compile_for_h100(lambda layer, x: jax.vmap(layer)(x), layer, spec(3, 9, 128))
    assert_clean(report, "gating", "sort", "up", "down", "combine")
