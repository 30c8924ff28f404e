"""Tests of ./run, against fake programs so that nothing is installed."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="./run needs bash")

ROOT = Path(__file__).parents[1]

# Logs its arguments, fails if they contain $FAIL_ON, and waits for input if they contain $PAUSE_ON.
PYTHON = """
echo "python $*" >>"$LOG"
case "$*" in
  *"${FAIL_ON:-nothing}"*) exit 1 ;;
  *"${PAUSE_ON:-nothing}"*) echo paused >&2; read -r line ;;
  *fcntl*) exec "$REAL_PYTHON" "$@" ;;
esac
if [ "$1 $2" = "-m venv" ]; then mkdir -p "$4/bin" && cp "$0" "$4/bin/python"; fi
"""


class Machine:
    """A copy of ./run, and a PATH that holds only basic tools and fakes."""

    def __init__(self, folder):
        self.home = folder
        self.checkout = folder / "a checkout"
        shutil.copytree(ROOT / "requirements", self.checkout / "requirements")
        shutil.copy(ROOT / "run", self.checkout)
        (folder / "bin").mkdir()
        for tool in ("bash", "cksum", "cp", "dirname", "mkdir", "rm"):
            (folder / "bin" / tool).symlink_to(shutil.which(tool))
        self.fake("bin/uname", "echo Linux")
        self.fake("bin/nproc", "echo 64")
        self.fake("bin/python3", PYTHON)

    def fake(self, path, script):
        program = self.home / path
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    @property
    def log(self):
        """The fakes' calls."""
        return (self.home / "log").read_text()

    def run(self, *args, **variables):
        """Runs ./run from another folder, with an empty log."""
        (self.home / "log").write_text("")
        options = self._options(variables)
        return subprocess.run([self.checkout / "run", *args], capture_output=True, **options)

    @contextlib.contextmanager
    def started(self, **variables):
        command, pipe = [self.checkout / "run", "benchmark"], subprocess.PIPE
        options = self._options(variables) | {"start_new_session": True}
        with subprocess.Popen(command, stdin=pipe, stderr=pipe, **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def _options(self, variables):
        env = {"PATH": self.home / "bin", "HOME": self.home, "LOG": self.home / "log"}
        env |= {"REAL_PYTHON": sys.executable, **variables}
        return {"cwd": self.home, "env": env, "text": True}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("args", [(), ("bench",)])
def test_missing_or_unknown_command_prints_usage(machine, args):
    result = machine.run(*args)
    assert result.returncode == 2
    assert "./run benchmark" in result.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"FAIL_ON": "version_info"}, "pyenv install 3.12"),
        ({"FAIL_ON": "ensurepip"}, "apt install python3-venv"),
        ({"MOE_JAX_PYTHON": "absent"}, "absent is not Python 3.12"),
        ({"MOE_JAX_LOCK": "old"}, "use newest or oldest"),
        ({"MOE_JAX_CUDA": "11"}, "use 12, 13 or none"),
    ],
)
def test_says_what_would_work(machine, variables, message):
    result = machine.run("test", **variables)
    assert result.returncode == 1
    assert message in result.stderr
    assert "install" not in machine.log


def test_finds_python_behind_a_failing_pyenv_shim(machine):
    machine.fake("bin/python3", "exit 1")
    machine.fake("bin/python3.12", "exit 127")
    machine.fake(".pyenv/versions/3.12.1/bin/python3", PYTHON)
    assert machine.run("benchmark", "--top_k=2").returncode == 0
    assert machine.log.endswith("-m benchmarks.layer --top_k=2\n")


@pytest.mark.parametrize(
    ("command", "gpu", "requirements", "venv"),
    [
        ("benchmark", None, ".[dev,docs]", "cpu"),
        ("benchmark", "No devices were found", ".[dev,docs]", "cpu"),
        ("test", None, ".[dev,cuda13]", "cuda13"),
        ("benchmark", "580.65.06, 9.0", ".[dev,cuda13]", "cuda13"),
        ("benchmark", "580.65.06, 12.0", ".[dev,cuda13]", "cuda13"),
        ("benchmark", "580.65.06, 7.0", ".[dev,cuda12]", "cuda12"),
        ("test", "575.57.08, 9.0", ".[dev,cuda12]", "cuda12"),
        ("docs", "580.65.06, 9.0", ".[dev,docs]", "cpu"),
    ],
)
def test_wheels_suit_the_gpu(machine, command, gpu, requirements, venv):
    if gpu:
        machine.fake("bin/nvidia-smi", f"echo '{gpu}'; echo '{gpu}'")
    assert machine.run(command).returncode == 0
    assert f"-c requirements/newest.txt -e {requirements}\n" in machine.log
    assert (machine.checkout / f".venv-newest-{venv}").is_dir()


def test_variables_choose_the_lock_and_wheels(machine):
    machine.run("test", MOE_JAX_LOCK="oldest", MOE_JAX_CUDA="12")
    assert "-c requirements/oldest.txt -e .[dev,cuda12]\n" in machine.log
    assert (machine.checkout / ".venv-oldest-cuda12").is_dir()


def test_reuses_only_a_finished_install_of_the_same_lock(machine):
    def installs():
        assert machine.run("benchmark").returncode == 0
        return "pip install" in machine.log

    assert machine.run("benchmark", FAIL_ON="pip install").returncode == 1
    assert "benchmarks.layer" not in machine.log
    assert installs()
    assert not installs()
    (machine.checkout / "requirements/newest.txt").write_text("jax==99\n")
    assert installs()


@pytest.mark.parametrize("first_is_killed", [False, True])
def test_a_second_first_run_waits_and_builds_only_if_the_first_died(machine, first_is_killed):
    with machine.started(PAUSE_ON="pip install") as first:
        assert "paused\n" in iter(first.stderr.readline, "")
        with machine.started() as second:
            assert "waiting for another run" in second.stderr.readline()
            assert machine.log.count("-m venv") == 1
            if first_is_killed:
                os.killpg(first.pid, signal.SIGKILL)
            else:
                first.communicate("\n")
            assert second.wait() == 0
    assert machine.log.count("-m venv") == 1 + first_is_killed
    assert machine.log.count("-m benchmarks.layer") == 2 - first_is_killed


def test_the_lock_is_not_held_while_the_command_runs(machine):
    with machine.started(PAUSE_ON="benchmarks.layer", MOE_JAX_VENVS="new/folder") as first:
        assert "paused\n" in iter(first.stderr.readline, "")
        (machine.checkout / "new/folder/.venv-newest-cpu/stamp").unlink()
        with machine.started(MOE_JAX_VENVS="new/folder") as second:
            assert "building" in second.stderr.readline()


@pytest.mark.parametrize("uv_works", [True, False])
def test_uses_pip_only_if_uv_fails(machine, uv_works):
    machine.fake("bin/uv", "exit 0" if uv_works else "exit 1")
    result = machine.run("benchmark")
    assert result.returncode == 0
    assert ("-m pip install" in machine.log) != uv_works
    assert ("uv failed" in result.stderr) != uv_works


def test_docs_shares_an_environment_and_fails_on_a_warning(machine):
    assert machine.run("lint").returncode == 0
    assert machine.run("docs", "--quiet").returncode == 0
    assert "pip install" not in machine.log
    assert machine.log.endswith("--fail-on-warning --conf-dir docs --quiet . build/docs\n")


@pytest.mark.parametrize(
    ("command", "tool"), [("test", "-m pytest"), ("lint", "ruff check"), ("docs", "-m sphinx")]
)
def test_failures_reach_the_exit_status(machine, command, tool):
    assert machine.run(command).returncode == 0
    assert machine.run(command, FAIL_ON=tool).returncode == 1


def test_locks_follow_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    newest, oldest = ((ROOT / f"requirements/{x}.txt").read_text() for x in ("newest", "oldest"))
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in group:
            name = re.match(r"[\w-]+", requirement)[0].replace("_", "-")
            if name != project["name"]:
                assert f"\n{name}==" in newest and f"\n{name}==" in oldest, "run scripts/lock"
    for requirement in project["dependencies"]:
        if requirement.startswith(("flax>=", "jax>=")):
            least = requirement.split(",")[0].replace(">=", "==")
            assert f"\n{least}\n" in oldest, "update oldest.in"
