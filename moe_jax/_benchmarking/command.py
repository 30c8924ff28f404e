"""The `moe-jax` command, which runs one of the benchmarks."""

import argparse
import importlib.util
import pickle
import runpy
import sys
from pathlib import Path

COMMANDS = "layer", "suite", "gemm", "dispatch", "tune", "report", "info"


def main() -> None:
    parser = argparse.ArgumentParser("moe-jax", description="Benchmarks and tunes moe-jax.")
    parser.add_argument("command", choices=COMMANDS, help="add --help to list its flags")
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    find_benchmarks()
    runpy.run_module(f"benchmarks.{command}", run_name="__main__")


def find_benchmarks() -> None:
    """By their path: many projects have a `benchmarks` of their own, which would be found first."""
    path = Path(__file__).parents[2] / "benchmarks" / "__init__.py"
    spec = importlib.util.spec_from_file_location("benchmarks", path)
    assert spec is not None
    sys.modules["benchmarks"] = importlib.util.module_from_spec(spec)


def call_pickled(function: bytes, *arguments: object) -> None:
    """For a new process, which must find the benchmarks before it unpickles one of theirs."""
    find_benchmarks()
    pickle.loads(function)(*arguments)
