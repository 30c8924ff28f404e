"""Trains `examples.train`'s transformer with EP × FSDP, and resumes from its last checkpoint.

  python -m examples.train_sharded --folder=run --expert=4 --fsdp=2

It may be stopped at any time, and started again with another mesh. For several processes, start it
in each, with --coordinator=HOST:PORT, --processes and --process_id. All must see the same folder.
"""

from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import app, flags
from flax import nnx

import moe_jax
from examples.train import Transformer, train_step

_FOLDER = flags.DEFINE_string("folder", None, "Where the checkpoints go.", required=True)
_EXPERT = flags.DEFINE_integer("expert", 1, "Devices that share out the experts.", lower_bound=1)
_FSDP = flags.DEFINE_integer("fsdp", 1, "Devices that share out each matrix.", lower_bound=1)
_LAST = flags.DEFINE_integer("until", 600, "The step to stop at.", lower_bound=1)
_EVERY = flags.DEFINE_integer("save_every", 100, "Steps between checkpoints.", lower_bound=1)
_COORDINATOR = flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0.")
_PROCESSES = flags.DEFINE_integer("processes", None, "How many there are.", lower_bound=1)
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "This one's number.", lower_bound=0)


def build() -> tuple[Transformer, nnx.Optimizer]:
    parallel = moe_jax.Parallel(expert_axis="expert", fsdp_axis="fsdp")
    model = Transformer(nnx.Rngs(0), parallel)
    return model, nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)


def restore_or_build(
    manager: ocp.CheckpointManager, mesh: jax.sharding.Mesh
) -> tuple[Transformer, nnx.Optimizer]:
    if manager.latest_step() is None:
        return nnx.jit(build)()
    # The target says how this mesh splits each array, so the mesh that wrote them does not matter.
    graph, target = nnx.get_abstract_model(build, mesh)
    return nnx.merge(graph, manager.restore(None, args=ocp.args.StandardRestore(target)))


def main(_: list[str]) -> None:
    if _COORDINATOR.value:
        jax.distributed.initialize(_COORDINATOR.value, _PROCESSES.value, _PROCESS_ID.value)
    if _FSDP.value * _EXPERT.value != jax.device_count():
        raise app.UsageError(f"--fsdp × --expert must be the {jax.device_count()} devices.")
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (_FSDP.value, -1)), ("fsdp", "expert"))
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    manager = ocp.CheckpointManager(Path(_FOLDER.value).absolute(), options=options)
    with manager, jax.set_mesh(mesh):
        model, optimizer = restore_or_build(manager, mesh)
        for step in range(manager.latest_step() or 0, _LAST.value):
            # A step's batch depends on its number alone, so a resumed run sees the same data.
            loss = train_step(model, optimizer, jax.random.key(step))[0]
            if jax.process_index() == 0:
                print(f"step {step:4}  loss {float(loss):.5f}", flush=True)
            if (step + 1) % _EVERY.value == 0:
                manager.save(step + 1, args=ocp.args.StandardSave(nnx.state((model, optimizer))))


if __name__ == "__main__":
    app.run(main)
