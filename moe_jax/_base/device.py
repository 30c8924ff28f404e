"""The device that a program is for, as far as choosing a back end and a tactic needs."""

import contextlib
import ctypes
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from moe_jax._base.meshes import mesh_of
from pallas_kernels.contract import Gpu

_CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38
# For cards that are absent, of which JAX tells only the name and the SMs: the compute capability,
# a block's shared memory in KiB, and the L2 cache in MiB. The cache only tunes the order of tiles,
# so one size serves a family.
_FAMILIES = {
    r"A100|A800|A30": (80, 163, 40),
    r"RTX PRO \d+|RTX 50[5-9]0": (120, 99, 96),
    r"L4|L20|L40S?|RTX 40[5-9]0|Ada": (89, 99, 96),
    r"A10G?|A16|A40|RTX A\d+|RTX 30[5-9]0": (86, 99, 6),
    r"H100|H800": (90, 227, 50),
    r"G?H200|H20": (90, 227, 60),
    r"G?B200|B100": (100, 227, 126),
    r"G?B300": (103, 227, 126),
}


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    is_gpu: bool
    gpu: Gpu | None = None  # None on anything but an NVIDIA card that we know.
    is_for_export: bool = False  # Whether `jax.export` is lowering the program.

    @property
    def is_hopper(self) -> bool:
        return self.gpu is not None and self.gpu.capability == 90


_assumed = jax.make_user_context(None)


@contextlib.contextmanager
def assume_device(device: Device) -> Iterator[None]:
    """Traces as if for `device`: to compile for an absent GPU, or to interpret its kernels."""
    with _assumed(device):
        yield


def is_device_assumed() -> bool:
    return _assumed.value is not None


def current_device(*operands: Any, mesh: Any = None) -> Device:
    """That of the mesh, or else of the operands, or else JAX's default."""
    if _assumed.value is not None:
        return _assumed.value
    if (abstract := (mesh or mesh_of(operands)).abstract_mesh.abstract_device) is not None:
        return _named(abstract.device_kind, abstract.platform, abstract.num_cores)
    for array in jax.tree.leaves(operands):
        if not isinstance(array, jax.core.Tracer) and getattr(array, "committed", False):
            return _describe(next(iter(array.devices())))
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        default = jax.local_devices(backend=default)[0]
    return _describe(default)


def lowered_for(platforms: Sequence[str], devices: Sequence[Any], traced_for: Device) -> Device:
    """The device of a program that is lowered for `platforms`, by a client that has `devices`."""
    if not set(platforms) <= {"cuda", "rocm"}:
        return Device(" and ".join(platforms), is_gpu=False)
    gpus = [_describe(device) for device in devices if device.platform == "gpu"]
    if traced_for.is_gpu and (not gpus or traced_for.name in (gpu.name for gpu in gpus)):
        return traced_for
    return gpus[0] if gpus else Device("a GPU that is not named", is_gpu=True)


@functools.cache
def _named(kind: str, platform: str, sms: int | None) -> Device:
    for device in jax.local_devices():
        if device.device_kind == kind:
            return _describe(device)
    return _absent(kind, platform, sms)


def _absent(kind: str, platform: str, sms: int | None) -> Device:
    for pattern, (capability, smem_kib, l2_mib) in _FAMILIES.items():
        if sms and re.search(rf"\b({pattern})\b", kind):
            return Device(kind, True, Gpu(sms, smem_kib * 2**10, l2_mib * 2**20, capability))
    return Device(kind, is_gpu=platform in ("gpu", "cuda", "rocm"))


@functools.cache
def _describe(device: Any) -> Device:
    version = re.fullmatch(r"(\d+)\.(\d)", getattr(device, "compute_capability", ""))
    if version is None:
        return Device(device.device_kind, is_gpu=device.platform == "gpu")
    if device.local_hardware_id is None:  # It is there only to be compiled for.
        return _absent(device.device_kind, device.platform, device.core_count)
    sizes = device.core_count, device.shared_memory_per_block_optin, l2_bytes(device)
    return Device(device.device_kind, True, Gpu(*sizes, capability=int("".join(version.groups()))))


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
