"""Where a behaviour test runs.

"interpreted" is the `hopper` back end in Pallas's interpreter, and "triton_interpreted" is the
`triton` back end in Triton's.
"""

import contextlib
import dataclasses
import sys
from unittest import mock

import jax
import pytest

from moe_jax._backends.choice import BACKENDS
from moe_jax._base.device import Device, assume_device
from pallas_kernels.contract import Gpu
from pallas_kernels.hopper.launch import interpret

H100 = Gpu(sms=132, smem_bytes=227 * 1024, l2_bytes=50 * 2**20, capability=90)
# Few SMs make each block work through several tiles even on small inputs.
SMALL_GPU = dataclasses.replace(H100, sms=3)
CARDS = {
    "A100": Gpu(sms=108, smem_bytes=163 * 1024, l2_bytes=40 * 2**20, capability=80),
    "L40S": Gpu(sms=142, smem_bytes=99 * 1024, l2_bytes=96 * 2**20, capability=89),
    "H100": H100,
    "B200": Gpu(sms=148, smem_bytes=227 * 1024, l2_bytes=126 * 2**20, capability=100),
}

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")

CARD = pytest.param("hopper", marks=pytest.mark.gpu)
TRITON_CARD = pytest.param("triton", marks=pytest.mark.gpu)
XLA_SLOW = pytest.param("xla", marks=pytest.mark.slow)
INTERPRETED_SLOW = pytest.param("interpreted", marks=pytest.mark.slow)
TRITON_INTERPRETED = pytest.param("triton_interpreted", marks=needs_triton)
TRITON_SLOW = pytest.param("triton_interpreted", marks=[needs_triton, pytest.mark.slow])
TRITON = TRITON_SLOW, TRITON_CARD
TARGETS = ["xla", "interpreted", CARD, *TRITON]


def on(*targets):
    """Runs a test that takes the `backend` fixture on these targets."""
    return pytest.mark.parametrize("backend", targets, indirect=True)


with_reference = on("reference", *TARGETS)
slowly_interpreted = on("xla", INTERPRETED_SLOW, CARD, *TRITON)
on_kernels = on("interpreted", CARD, *TRITON)


def kernels_of(backend):
    return BACKENDS[backend].kernels("bfloat16")


@contextlib.contextmanager
def interpreted(*, detect_races=False):
    with (
        jax.default_device(jax.devices("cpu")[0]),
        assume_device(Device("interpreter", is_gpu=True, gpu=SMALL_GPU)),
        interpret(detect_races=detect_races),
    ):
        yield


@contextlib.contextmanager
def triton_interpreted(card="H100"):
    from moe_jax._backends.triton.kernels.launch import launching_with
    from tests.support import triton_interpreter

    small = dataclasses.replace(CARDS[card], sms=SMALL_GPU.sms)
    with (
        jax.default_device(jax.devices("cpu")[0]),
        assume_device(Device("interpreter", is_gpu=True, gpu=small)),
        launching_with(triton_interpreter.call),
    ):
        yield


def assume_h100():
    return assume_device(Device("NVIDIA H100 80GB HBM3", True, H100))


def mistaken_for_an_h100():
    """Tracing takes the CPU for a card. Unlike with `assume_h100`, lowering then looks again."""
    return mock.patch("moe_jax._base.device._describe", lambda _: Device("H100", True, H100))


def assume_card(name):
    return assume_h100() if name == "H100" else assume_device(Device(name, True, gpu=CARDS[name]))
