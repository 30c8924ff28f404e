import dataclasses

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax._base.device import Device, assume_device, current_device
from tests.support.data import assert_matches_reference, normal, random_experts, random_routes
from tests.support.processes import launch, outputs_of
from tests.support.targets import CARDS, assume_card, assume_h100, needs_triton


def backend_used(backend="auto", count=4, hidden=64, dtype=jnp.bfloat16):
    operands = normal(0, (3, hidden), dtype), *random_routes(3, count, 2)
    experts = random_experts(count, hidden, dtype=dtype)
    trace = str(
        jax.make_jaxpr(lambda: moe_jax.apply_experts(*operands, experts, backend=backend))()
    )
    return "triton" if "triton_kernel_call" in trace else "hopper" if "moe_up" in trace else "xla"


OFF_THE_TUNED_PATH = [
    ({"hidden": 100}, "hidden_size to be a multiple of 64, not 100", "triton"),
    ({"dtype": jnp.float32}, "x is float32", "triton"),
    ({"count": 1025}, "up to 1024 experts, not 1025", "xla"),
]


@needs_triton
@pytest.mark.parametrize("card", CARDS)
def test_auto_takes_the_cards_own_kernels_silently(caplog, card):
    with assume_card(card):
        assert backend_used() == ("hopper" if card == "H100" else "triton")
    assert not caplog.records


@needs_triton
@pytest.mark.parametrize(("options", "reason", "instead"), OFF_THE_TUNED_PATH)
def test_auto_warns_once_when_it_leaves_them(caplog, options, reason, instead):
    with assume_h100():
        assert backend_used(**options) == backend_used(**options) == instead
    (message,) = caplog.messages
    assert reason in message
    assert f"slower {instead!r}" in message


@needs_triton
@pytest.mark.parametrize(
    ("dtype", "instead", "reason"),
    [(jnp.int8, "triton", "do not widen int8"), (jnp.int16, "xla", "bfloat16 by int16")],
)
def test_a_grouped_matmul_says_where_it_went(caplog, dtype, instead, reason):
    operands = normal(0, (3, 64)), jnp.ones((2, 64, 64), dtype), [1, 2]
    with assume_h100():
        jax.make_jaxpr(lambda: moe_jax.grouped_matmul(*operands))()
    (message,) = caplog.messages
    assert f"slower {instead!r}" in message
    assert reason in message


@pytest.mark.parametrize(("options", "reason"), [case[:2] for case in OFF_THE_TUNED_PATH])
def test_a_named_back_end_never_falls_back(options, reason):
    with assume_h100(), pytest.raises(ValueError, match=reason):
        backend_used("hopper", **options)


@pytest.mark.parametrize(
    "device",
    [
        Device("Tesla T4", True, gpu=dataclasses.replace(CARDS["A100"], capability=75)),
        Device("AMD Instinct MI300X", True),
        Device("cpu", False),
    ],
    ids=lambda device: device.name,
)
def test_other_devices_get_xla_with_a_warning_only_on_a_gpu(caplog, device):
    with assume_device(device):
        assert backend_used() == "xla"
        with pytest.raises(ValueError, match=f"H100 or H200 .* not {device.name}"):
            backend_used("hopper")
        with pytest.raises(ValueError, match=rf"8\.0 on, not {device.name}"):
            backend_used("triton")
    assert len(caplog.records) == device.is_gpu


WITHOUT_JAX_TRITON = """
import sys
import jax.numpy as jnp, moe_jax
from flax import nnx
from moe_jax._base.device import Device, assume_device
from pallas_kernels.contract import Gpu

with assume_device(Device("A100", True, gpu=Gpu(108, 2**17, 2**25, 80))):
    moe_jax.route(jnp.ones(4), 2)
    assert "triton" not in sys.modules
    exec(sys.argv[1])
    print(nnx.eval_shape(lambda: moe_jax.MoE(8, 8, 4, 2, rngs=nnx.Rngs(0))(jnp.ones((3, 8)))).shape)
"""


OLD_TRITON = "import triton; triton.__version__ = '3.2.0'; del triton.language.tuple"


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param("sys.modules['jax_triton'] = None", id="absent"),
        pytest.param(OLD_TRITON, id="old", marks=needs_triton),
    ],
)
@pytest.mark.slow
def test_triton_is_imported_late_and_one_warning_says_how_to_get_it(fault):
    ((output, errors),) = outputs_of([launch("-c", WITHOUT_JAX_TRITON, fault)])
    assert output == "(3, 8)\n"
    assert errors.count("slower 'xla'") == errors.count("pip install 'moe-jax[cuda13]'") == 1


@pytest.mark.gpu
def test_the_card_describes_itself():
    gpu = current_device().gpu
    assert gpu.sms >= 16
    assert gpu.smem_bytes == 227 * 1024
    assert gpu.l2_bytes >= 4 * 2**20
    assert gpu.capability == 90
    assert backend_used() == "hopper"


@pytest.mark.gpu
def test_other_sizes_run_on_the_card_through_triton(caplog):
    operands = normal(0, (50, 100)), *random_routes(50, 4, 2), random_experts(4, 100, 37)
    assert_matches_reference("auto", *operands)
    assert "slower 'triton' back end" in caplog.text


@pytest.mark.gpu
def test_a_default_cpu_device_is_honoured():
    with jax.default_device(jax.devices("cpu")[0]):
        assert backend_used() == "xla"
