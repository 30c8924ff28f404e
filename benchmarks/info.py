"""Prints what a bug report needs: versions, devices, and the back end that they would get.

python -m benchmarks.info
"""

import importlib.metadata
import os
import platform
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from benchmarks import command, devices
from moe_jax import tuning
from moe_jax._backends import BACKENDS, Problem
from moe_jax._measure.rotation import cache_bytes
from moe_jax._tuning.table import Table, TableError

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
    yield "versions", f"{devices.versions()}, Python {platform.python_version()}"
    for package in _PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            yield package, found.version
    yield "system", platform.platform()
    device = jax.local_devices()[0]
    yield "devices", f"{jax.device_count()} × {device.device_kind}"
    yield "platform", " ".join(device.client.platform_version.split())
    if device.platform == "gpu":
        yield from ((name, getattr(device, name, "unknown")) for name in _PROPERTIES)
        yield "L2 bytes", cache_bytes()
        yield "bytes that JAX may use", (device.memory_stats() or {}).get("bytes_limit", "unknown")
    for dtype in jnp.bfloat16, jnp.float16, jnp.float32:
        name = jnp.dtype(dtype).name
        reasons = {key: each.obstacle(Problem(1, {"x": name})) for key, each in BACKENDS.items()}
        chosen = next(key for key, reason in reasons.items() if not reason)
        yield f"back end for {name}", "; ".join(filter(None, [chosen, *reasons.values()]))
    yield "tuning table", _describe_table()
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)


def _describe_table() -> str:
    path = tuning.default_path()
    try:
        return f"{path}: {len(Table.read(path).entries)} entries"
    except (OSError, TableError) as error:
        return f"{path}: {getattr(error, 'strerror', error)}"


def main(argv: Sequence[str]) -> int:
    command.parse(argv, __doc__)
    for name, value in _facts():
        print(f"{name + ':':<31}{value}")
    return 0


if __name__ == "__main__":
    command.run(main)
