"""The back end suits the device that a program is for, whichever is the default one."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax._base.context import warn_once
from tests.support.compiler import absent_h100s
from tests.support.data import assert_close, normal
from tests.support.targets import CARDS, needs_triton

TRITON_CALL = "triton_kernel_call_ffi"
pytestmark = needs_triton


def program(dtype, sharding=None, *, train=False, **settings):
    """A function, and the shapes of its arguments."""
    layer = nnx.eval_shape(
        lambda: moe_jax.MoE(64, 64, 4, 2, param_dtype=dtype, rngs=nnx.Rngs(0), **settings)
    )
    arrays, tree = jax.tree.flatten((layer, jax.ShapeDtypeStruct((8, 64), dtype)))

    def total(*arrays):
        layer, x = jax.tree.unflatten(tree, arrays)
        return layer(x).astype(jnp.float32).sum()

    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in arrays]
    return jax.grad(total) if train else total, shapes


def mesh_of(kind, sms):
    device = jax.sharding.AbstractDevice(kind, sms, "gpu")
    axis_types = (jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.AbstractMesh((1,), ("x",), axis_types, abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


@pytest.mark.parametrize(
    ("kind", "capability"),
    [
        ("NVIDIA A100-SXM4-80GB", 80),
        ("NVIDIA A10G", 86),
        ("NVIDIA L40S", 89),
        ("NVIDIA RTX 5000 Ada Generation", 89),
        ("NVIDIA B200", 100),
        ("NVIDIA GeForce RTX 5090", 120),
    ],
)
def test_a_mesh_of_absent_cards_gets_their_kernels(kind, capability):
    function, shapes = program(jnp.bfloat16)
    with mesh_of(kind, 108):
        assert f"compute_capability={capability}" in str(jax.make_jaxpr(function)(*shapes))


def test_an_unknown_card_gets_xla_and_a_warning(caplog):
    warn_once.cache_clear()
    function, shapes = program(jnp.bfloat16)
    with mesh_of("Tesla T4", 40):
        assert "moe_up" not in str(jax.make_jaxpr(function)(*shapes))
    assert "not Tesla T4" in caplog.text


@pytest.fixture
def on_h100():
    return jax.NamedSharding(jax.sharding.Mesh(absent_h100s(), ("x",)), jax.P())


@pytest.mark.compile
@pytest.mark.parametrize("told_by", ["operands", "default_device"])
def test_a_gradient_for_an_absent_h100_has_its_kernels(on_h100, told_by):
    function, shapes = program(jnp.bfloat16, on_h100 if told_by == "operands" else None, train=True)
    is_default = told_by == "default_device"
    with jax.default_device(*on_h100.device_set) if is_default else contextlib.nullcontext():
        assert "moe_activation_gradient" in str(jax.make_jaxpr(function)(*shapes))


@pytest.mark.compile
def test_a_device_that_only_lowering_knows(on_h100):
    with jax.default_device(jax.devices("cpu")[0]):
        function, shapes = program(jnp.bfloat16)
        forward = jax.jit(function, in_shardings=on_h100).trace(*shapes)
        backward = jax.jit(jax.grad(function), in_shardings=on_h100).trace(*shapes)
    assert forward.lower().as_text().count("mosaic_gpu_v2") == 5
    with pytest.raises(ValueError, match=r"program is for NVIDIA H100.*under jax\.set_mesh"):
        backward.lower()


@pytest.mark.gpu
def test_arrays_on_the_cpu_of_a_machine_with_a_card():
    layer = moe_jax.MoE(64, 64, 4, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x, call = normal(0, (8, 64)), lambda layer, x: layer(x)
    on_cpu = jax.device_put((layer, x), jax.devices("cpu")[0])
    for function in call, jax.jit(call):
        assert_close(function(*on_cpu), np.asarray(layer(x)), 1e-2)


def export(function, shapes, **options):
    with mesh_of("NVIDIA H100 80GB HBM3", CARDS["H100"].sms):
        exported = jax.export.export(jax.jit(function), platforms=["cuda"], **options)(*shapes)
    return exported.mlir_module()


@pytest.mark.compile
def test_a_float32_layer_exports_and_says_how_to_keep_its_kernels(caplog):
    warn_once.cache_clear()
    assert TRITON_CALL not in export(*program(jnp.float32))
    assert f"custom_call({TRITON_CALL!r})" in caplog.text
    with pytest.raises(ValueError, match=rf"backend='triton'.*custom_call\({TRITON_CALL!r}\)"):
        export(*program(jnp.float32, train=True))


@pytest.mark.compile
@pytest.mark.slow
@pytest.mark.parametrize("train", [False, True])
def test_that_step_exports_them(train):
    checks = [jax.export.DisabledSafetyCheck.custom_call(TRITON_CALL)]
    function, shapes = program(jnp.float32, train=train, backend="triton")
    assert TRITON_CALL in export(function, shapes, disabled_checks=checks)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_exported_layer_runs(dtype):
    layer, x = (
        moe_jax.MoE(64, 64, 4, 2, param_dtype=dtype, rngs=nnx.Rngs(0)),
        normal(0, (8, 64), dtype),
    )
    assert_close(jax.export.export(jax.jit(lambda x: layer(x)))(x).call(x), layer(x))
