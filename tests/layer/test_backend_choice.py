import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax._device import Device, assume_device, current_device
from moe_jax._warnings import warn_once
from tests.support.data import assert_matches_reference, normal, random_experts, random_routes
from tests.support.targets import assume_h100


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_once.cache_clear()


def uses_kernels(backend="auto", count=4, hidden=64, dtype=jnp.bfloat16):
    operands = normal(0, (3, hidden), dtype), *random_routes(3, count, 2)
    experts = random_experts(count, hidden, dtype=dtype)
    trace = jax.make_jaxpr(lambda: moe_jax.apply_experts(*operands, experts, backend=backend))
    return "moe_up" in str(trace())


OFF_THE_TUNED_PATH = [
    ({"hidden": 100}, "hidden_size to be a multiple of 64, not 100"),
    ({"dtype": jnp.float32}, "x is float32"),
    ({"count": 1025}, "up to 1024 experts, not 1025"),
]


def test_auto_takes_the_kernels_silently(caplog):
    with assume_h100():
        assert uses_kernels()
    assert not caplog.records


@pytest.mark.parametrize(("options", "reason"), OFF_THE_TUNED_PATH)
def test_auto_warns_once_when_it_leaves_them(caplog, options, reason):
    with assume_h100():
        assert not uses_kernels(**options)
        assert not uses_kernels(**options)
    (message,) = caplog.messages
    assert reason in message


@pytest.mark.parametrize(("options", "reason"), OFF_THE_TUNED_PATH)
def test_a_named_back_end_never_falls_back(options, reason):
    with assume_h100(), pytest.raises(ValueError, match=reason):
        uses_kernels("hopper", **options)


@pytest.mark.parametrize("device", [Device("NVIDIA A100", True), Device("cpu", False)])
def test_other_devices_get_xla_with_a_warning_only_on_a_gpu(caplog, device):
    with assume_device(device):
        assert not uses_kernels()
        with pytest.raises(ValueError, match=f"H100 or H200 .* not {device.name}"):
            uses_kernels("hopper")
    assert len(caplog.records) == device.is_gpu


@pytest.mark.gpu
def test_the_card_describes_itself():
    gpu = current_device().hopper
    assert gpu.sms >= 16
    assert gpu.smem_bytes == 227 * 1024
    assert gpu.l2_bytes >= 4 * 2**20
    assert uses_kernels()


@pytest.mark.gpu
def test_other_sizes_run_on_the_card(caplog):
    operands = normal(0, (50, 100)), *random_routes(50, 4, 2), random_experts(4, 100, 37)
    assert_matches_reference("auto", *operands)
    assert "slower 'xla' back end" in caplog.text


@pytest.mark.gpu
def test_a_default_cpu_device_is_honoured():
    with jax.default_device(jax.devices("cpu")[0]):
        assert not uses_kernels()
