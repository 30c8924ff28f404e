"""What all commands share, and the `moe-jax` command that runs them."""

import importlib
import json
import os
import re
import subprocess
import sys
import tomllib
from unittest import mock

import pytest

from benchmarks import dispatch, gemm, info, layer, report, suite, tune
from benchmarks._flags import run_command
from moe_jax._benchmarking import command as console
from moe_jax._tuning import timer
from tests.support.docs import ROOT

# Stands in for PyTorch as far as the baseline's own module.
TORCH = """
import sys
from unittest import mock

torch = sys.modules["torch"] = mock.MagicMock()
sys.modules["torch.nn"] = torch.nn
torch.compile.side_effect = RuntimeError("the baseline was reached")
"""


@pytest.mark.parametrize("module", [layer, suite, gemm, dispatch, tune, report, info])
def test_every_command_has_help_and_gives_one_line_for_a_bad_flag(module, monkeypatch, capsys):
    for flag in "--help", "--no_such_flag":
        monkeypatch.setattr(sys, "argv", ["command", flag])
        with pytest.raises(SystemExit) as ending:
            run_command(module.main)
    assert f"python -m {module.__name__}" in capsys.readouterr().out
    assert ending.value.code.splitlines() == [
        "Unknown command line flag 'no_such_flag'. --help lists the flags."
    ]


def test_info(capsys):
    assert info.main([]) == 0
    facts = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert facts["back end for float32"].split()[0] == "xla;"


def test_the_console_command_names_every_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["moe-jax", "profile"])
    with pytest.raises(SystemExit, match="2"):
        console.main()
    message = capsys.readouterr().err
    assert all(path.stem in message for path in ROOT.glob("benchmarks/[a-z]*.py"))


@pytest.mark.slow
def test_the_console_command_is_not_hidden_by_a_users_own_benchmarks(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").write_text("raise ImportError('not ours')")
    (tmp_path / "torch.py").write_text(TORCH)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    script = "from {} import {} as main; main()".format(*project["scripts"]["moe-jax"].split(":"))
    flags = "--experts=2 --top_k=2 --hidden=8 --intermediate=8 --tokens=1 --baselines=pytorch"
    subprocess.run(
        [sys.executable, "-c", script, "layer", *flags.split(), "--output=rows.json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "JAX_PLATFORMS": "cpu"},
        check=True,
    )
    ours, _, peer = json.loads((tmp_path / "rows.json").read_text())
    assert ours["disposition"] == "passed"
    assert peer["reason"] == "RuntimeError: the baseline was reached"


@pytest.mark.slow
@pytest.mark.usefixtures("command")
def test_the_guides_examples_run(tmp_path, monkeypatch):
    """The shell only writes down each command, which spares a process for each."""
    text = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    script = "\n".join(['moe-jax() { echo "$@"; }', *blocks])
    lines = subprocess.check_output(["bash", "-ec", script], text=True).splitlines()
    with mock.patch.dict(os.environ):
        for name, *flags in map(str.split, lines):
            assert importlib.import_module(f"benchmarks.{name}").main(flags) == 0, flags
    assert (tmp_path / "report/report.md").exists()


def test_a_profiler_that_sees_nothing_gives_one_line_with_the_cure():
    with pytest.raises(SystemExit, match=r"needs CUPTI.*pip install --upgrade nvidia-cuda-cupti"):
        run_command(lambda _: timer.split_runs([], 10))
