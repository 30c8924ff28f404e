"""The `moe-jax` command, which runs one of the benchmarks."""

import argparse
import importlib.util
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
