"""The devices that a problem spreads over: GPUs or virtual CPUs, in one process or several."""

import contextlib
import math

import jax

from benchmarks._flags import Flag, Options
from benchmarks._values import UsageError, checked, whole

MAX_DEVICES = 1024
FLAGS = {
    "coordinator": Flag(None, "host:port of process 0, for several."),
    "processes": Flag(None, "With --coordinator, how many there are.", whole()),
    "process_id": Flag(None, "With --coordinator, which one this is.", whole(0)),
}


def has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def start(options: Options, cpu_devices: int) -> None:
    """Joins the other processes, if any. With no GPU, they make `cpu_devices` between them."""
    group, processes = [getattr(options, name) for name in FLAGS], options.processes or 1
    if 0 < group.count(None) < len(group):
        raise UsageError("--coordinator, --processes and --process_id go together.")
    checked("The number of devices", whole(1, MAX_DEVICES), cpu_devices)
    # If JAX has started already, `make_mesh` finds out whether its devices are enough.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", math.ceil(cpu_devices / processes))
    if options.coordinator is not None:
        checked("--process_id", whole(0, processes - 1), options.process_id)
        jax.distributed.initialize(*group)


def make_mesh(**sizes: int) -> jax.sharding.Mesh:
    if (needed := math.prod(sizes.values())) > jax.device_count():
        raise UsageError(
            f"This needs {needed} devices, but there are {jax.device_count()}. "
            "Set JAX_PLATFORMS=cpu for virtual ones."
        )
    types = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices()[:needed])
