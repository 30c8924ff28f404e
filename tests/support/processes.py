"""Python in processes of its own, on the CPU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

# On CPUs, a job of several processes can hang in a program from JAX's persistent cache.
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}


def launch(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | _ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def outputs_of(processes):
    """The (stdout, stderr) of each. All must succeed."""
    try:
        outputs = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), outputs
    return outputs


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def torch_python():
    """An interpreter with torch and transformers."""
    python = os.environ.get("MOE_JAX_TORCH_PYTHON", sys.executable)
    probe = subprocess.run([python, "-c", "import torch, transformers"], capture_output=True)
    if probe.returncode:
        pytest.fail(
            f"{python} cannot import torch and transformers. Install them, or set "
            f"MOE_JAX_TORCH_PYTHON to an interpreter that has them.\n{probe.stderr.decode()}",
            pytrace=False,
        )
    return python
