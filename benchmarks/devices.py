"""The devices that a benchmark spreads over: GPUs or virtual CPUs, in one process or several."""

import contextlib
import functools
import importlib.metadata
import math
from typing import Any

import jax
from absl import flags

from benchmarks.command import Flags
from moe_jax import _checks

MAX_DEVICES = 1024


def define_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    flags.DEFINE_string("coordinator", None, "host:port of process 0, for several.", **own)
    flags.DEFINE_integer("processes", None, "With --coordinator, how many there are.", **own)
    flags.DEFINE_integer("process_id", None, "With --coordinator, which one this is.", **own)


def start(options: Flags, cpu_devices: int) -> None:
    """Joins the other processes, if any. With no GPU, they make `cpu_devices` between them."""
    group = options.coordinator, options.processes, options.process_id
    if 0 < group.count(None) < len(group):
        raise ValueError("--coordinator, --processes and --process_id go together.")
    processes = 1 if options.processes is None else options.processes
    _checks.count("--processes", processes)
    _checks.count("The number of devices", cpu_devices, most=MAX_DEVICES)
    # If JAX has started already, `make_mesh` finds out whether its devices are enough.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", math.ceil(cpu_devices / processes))
    if options.coordinator is not None:
        _checks.count("--process_id", options.process_id, least=0, most=processes - 1)
        jax.distributed.initialize(*group)


def make_mesh(**sizes: int) -> jax.sharding.Mesh:
    if (needed := math.prod(sizes.values())) > jax.device_count():
        raise ValueError(
            f"This needs {needed} devices, but there are {jax.device_count()}. "
            "Set JAX_PLATFORMS=cpu for virtual ones."
        )
    types = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices()[:needed])


@functools.cache
def versions() -> str:
    own = next(iter(importlib.metadata.distributions(name="moe-jax")), None)
    return f"moe-jax {own.version if own else '(not installed)'}, JAX {jax.__version__}"


def say(text: str) -> None:
    """Prints once, however many processes there are."""
    if jax.process_index() == 0:
        print(text, flush=True)
