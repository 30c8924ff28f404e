"""The benchmarks as commands: in one process, and in two that talk over loopback."""

import json
import re

import pytest

from tests.support import processes

SMALL = "--tokens=24", "--experts=8", "--top_k=2", "--hidden=64"


def launch(name, *flags):
    return processes.launch("-m", f"benchmarks.{name}", *SMALL, *flags)


def in_two_processes(name, *flags):
    group = f"--coordinator={processes.free_address()}", "--processes=2"
    started = [launch(name, *flags, *group, f"--process_id={i}") for i in range(2)]
    return processes.outputs_of(started)[0][0]


@pytest.mark.slow
def test_the_dispatch_benchmark_in_two_processes(tmp_path):
    in_two_processes("dispatch", "--ep=4", "--routing=static", f"--output={tmp_path}/rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())
    sent = {row["implementation"]: row["bytes"] for row in rows if row["disposition"] == "passed"}
    assert sent.pop("direct") == sent.pop("direct_ring") == sent["ragged"]
    assert 0 < sent.pop("ragged") < sent["ring"] / 1.5
    row_bytes = 64 * 2 * 2 + 2 * 8  # Fitted buffers hold 23 of the 24 tokens.
    assert sent == {
        "all_to_all": 3 * 23 * row_bytes,
        "ring": 3 * 23 * row_bytes,
        "all_gather": 3 * 24 * (row_bytes + 64 * 2),
    }


@pytest.mark.slow
def test_training_in_two_processes():
    output = in_two_processes("layer", "--ep=2", "--tp=2", "--train", "--dispatch=ragged")
    assert "passed" in output


@pytest.mark.slow
def test_the_example_resumes_on_another_mesh_with_the_same_loss(tmp_path):
    def losses(*mesh):
        flags = f"--folder={tmp_path}", "--until=5", "--save_every=3", "--processes=2", *mesh
        command = "-m", "examples.train_sharded", f"--coordinator={processes.free_address()}"
        started = [
            processes.launch(*command, *flags, f"--process_id={i}", JAX_NUM_CPU_DEVICES="2")
            for i in range(2)
        ]
        lines = re.findall(r"step +(\d+) +loss (\S+)", processes.outputs_of(started)[0][0])
        return {int(step): float(loss) for step, loss in lines}

    stopped, resumed = losses("--fsdp=2", "--expert=2"), losses("--expert=4")
    assert stopped[4] < stopped[0]
    assert resumed == pytest.approx({step: stopped[step] for step in (3, 4)}, abs=1e-4)
