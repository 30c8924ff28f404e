"""Where a behaviour test runs: "interpreted" is the `hopper` back end in Pallas's interpreter."""

import contextlib

import jax
import pytest

import pallas_kernels
from moe_jax._device import Device, assume_device

H100 = pallas_kernels.Gpu(sms=132, smem_bytes=227 * 1024, l2_bytes=50 * 2**20)
# Few SMs make each block work through several tiles even on small inputs.
SMALL_GPU = pallas_kernels.Gpu(sms=3, smem_bytes=H100.smem_bytes, l2_bytes=H100.l2_bytes)

CARD = pytest.param("hopper", marks=pytest.mark.gpu)
TARGETS = ["xla", "interpreted", CARD]


def on(*targets):
    """Runs a test that takes the `backend` fixture on these targets."""
    return pytest.mark.parametrize("backend", targets, indirect=True)


with_reference = on("reference", *TARGETS)
on_kernels = on("interpreted", CARD)


@contextlib.contextmanager
def interpreted(*, detect_races=False):
    with (
        jax.default_device(jax.devices("cpu")[0]),
        assume_device(Device("interpreter", is_gpu=True, hopper=SMALL_GPU)),
        pallas_kernels.interpret(detect_races=detect_races),
    ):
        yield


def assume_h100():
    return assume_device(Device("NVIDIA H100 80GB HBM3", is_gpu=True, hopper=H100))
