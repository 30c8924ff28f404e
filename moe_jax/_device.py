"""What JAX's default device is, as far as choosing a back end and a tactic needs."""

import contextlib
import ctypes
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import jax

from moe_triton import Card
from pallas_kernels import Gpu

_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    is_gpu: bool
    hopper: Gpu | None = None  # None on anything but compute capability 9.0.
    card: Card | None = None  # None on anything but an NVIDIA GPU.


_assumed = jax.make_user_context(None)


@contextlib.contextmanager
def assume_device(device: Device) -> Iterator[None]:
    """Traces as if for `device`: to compile for an absent GPU, or to interpret its kernels."""
    with _assumed(device):
        yield


def current_device() -> Device:
    if _assumed.value is not None:
        return _assumed.value
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        default = jax.local_devices(backend=default)[0]
    return _describe(default)


@functools.cache
def _describe(device: Any) -> Device:
    version = re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", ""))
    if version is None:
        return Device(device.device_kind, is_gpu=device.platform == "gpu")
    sizes = device.core_count, device.shared_memory_per_block_optin, l2_bytes(device)
    card = Card(*sizes, capability=int("".join(version.groups())))
    return Device(device.device_kind, True, Gpu(*sizes) if card.capability == 90 else None, card)


def l2_bytes(device: Any) -> int:
    size = ctypes.c_int()
    _ask_driver(device, "cuDeviceGetAttribute", size, _CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
    return size.value


def memory_bytes(device: Any) -> int:
    size = ctypes.c_size_t()
    _ask_driver(device, "cuDeviceTotalMem_v2", size)
    return size.value


def _ask_driver(device: Any, function: str, answer: Any, *arguments: int) -> None:
    """For what JAX does not report. It has loaded the driver already."""
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    status = driver.cuDeviceGet(ctypes.byref(handle), device.local_hardware_id)
    if status := status or getattr(driver, function)(ctypes.byref(answer), *arguments, handle):
        raise RuntimeError(f"CUDA error {status} in {function} for {device}.")
