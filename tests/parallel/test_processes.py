"""The benchmarks as commands: in one process, and in two that talk over loopback."""

import json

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
