"""The benchmarks as commands: in one process, and in two that talk over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SMALL = "--tokens=24", "--experts=8", "--top_k=2", "--hidden=64"


def launch(name, *flags):
    return subprocess.Popen(
        [sys.executable, "-m", f"benchmarks.{name}", *SMALL, *flags],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def in_two_processes(name, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    group = f"--coordinator={address}", "--processes=2"
    processes = [launch(name, *flags, *group, f"--process_id={i}") for i in range(2)]
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs[0][0]


def test_the_dispatch_benchmark_in_two_processes():
    output = in_two_processes("dispatch", "--ep=4", "--routing=static")
    rows = {line.split()[1]: line.split() for line in output.splitlines() if "passed" in line}
    sent = {name: int(row[3].replace(",", "")) for name, row in rows.items()}
    assert 0 < sent.pop("ragged") < sent["ring"] / 1.5
    row_bytes = 64 * 2 * 2 + 2 * 8
    assert sent == {
        "all_to_all": 3 * 24 * row_bytes,
        "ring": 3 * 24 * row_bytes,
        "all_gather": 3 * 24 * (row_bytes + 64 * 2),
    }


@pytest.mark.slow
def test_training_in_two_processes():
    output = in_two_processes("layer", "--ep=2", "--tp=2", "--train", "--dispatch=ragged")
    assert "passed" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [("--ep=3", "multiple of the 3 ranks"), ("--dispatch=x", "one of all_to_all")],
)
def test_bad_flags_give_one_line(flag, message):
    process = launch("dispatch", flag)
    assert message in process.communicate()[1].splitlines()[-1]
    assert process.returncode == 1
