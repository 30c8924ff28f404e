"""The devices that a benchmark spreads over: GPUs or virtual CPUs, in one process or several."""

import contextlib
import math

import jax
from absl import flags

from moe_jax import _checks

_COORDINATOR = flags.DEFINE_string("coordinator", None, "host:port of process 0, for several.")
_PROCESSES = flags.DEFINE_integer("processes", None, "With --coordinator, how many there are.")
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "With --coordinator, which one this is.")
MAX_DEVICES = 1024


def start(cpu_devices: int) -> None:
    """Joins the other processes, if any. With no GPU, they make `cpu_devices` between them."""
    given = [flag.value is not None for flag in (_COORDINATOR, _PROCESSES, _PROCESS_ID)]
    if any(given) and not all(given):
        raise ValueError("--coordinator, --processes and --process_id go together.")
    processes = _PROCESSES.value if all(given) else 1
    _checks.count("--processes", processes)
    _checks.count("The number of devices", cpu_devices, most=MAX_DEVICES)
    # If JAX has started already, `make_mesh` finds out whether its devices are enough.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", math.ceil(cpu_devices / (processes or 1)))
    if all(given):
        jax.distributed.initialize(_COORDINATOR.value, _PROCESSES.value, _PROCESS_ID.value)


def make_mesh(**sizes: int) -> jax.sharding.Mesh:
    if (needed := math.prod(sizes.values())) > jax.device_count():
        raise ValueError(
            f"This needs {needed} devices, but there are {jax.device_count()}. "
            "Set JAX_PLATFORMS=cpu for virtual ones."
        )
    types = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices()[:needed])


def say(text: str) -> None:
    """Prints once, however many processes there are."""
    if jax.process_index() == 0:
        print(text, flush=True)
