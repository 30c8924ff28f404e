"""Prints what a bug report needs: versions, devices, and the back end that they would get.

python -m benchmarks.info
"""

import importlib.metadata
import os
import platform
from collections.abc import Iterator, Sequence

import jax

from benchmarks._flags import parse_flags, run_command
from benchmarks._results.table import versions
from moe_jax._benchmarking import instruments

_PACKAGES = "jaxlib", "flax", "jax-cuda12-plugin", "jax-cuda13-plugin", "tokamax", "torch"
_PROPERTIES = "compute_capability", "core_count", "shared_memory_per_block_optin"
_VARIABLES = (
    "MOE_JAX_TUNING",
    "JAX_PLATFORMS",
    "XLA_FLAGS",
    "CUDA_VISIBLE_DEVICES",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)


def _facts() -> Iterator[tuple[str, object]]:
    yield "versions", f"{versions()}, Python {platform.python_version()}"
    for package in _PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            yield package, found.version
    yield "system", platform.platform()
    device = jax.local_devices()[0]
    yield "devices", f"{jax.device_count()} × {device.device_kind}"
    yield "platform", " ".join(device.client.platform_version.split())
    if device.platform == "gpu":
        yield from ((name, getattr(device, name, "unknown")) for name in _PROPERTIES)
        yield "bytes that JAX may use", (device.memory_stats() or {}).get("bytes_limit", "unknown")
    yield from instruments.facts()
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)


def main(argv: Sequence[str]) -> int:
    parse_flags(argv, __doc__, {})
    for name, value in _facts():
        print(f"{name + ':':<31}{value}")
    return 0


if __name__ == "__main__":
    run_command(main)
