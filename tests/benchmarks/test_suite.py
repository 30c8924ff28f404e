import os
from unittest import mock

import pytest

from benchmarks import suite
from benchmarks._problems import devices, layer_flags
from tests.support.targets import assume_h100


def test_lists_each_layer_with_the_peers_that_take_its_weights(command):
    with assume_h100():
        result = command(suite, "--dry_run")
    assert result.status == 0
    assert result.column("backend") == ["hopper"] * 27
    assert set(result.column("activation")) == {"swiglu"}
    assert result.column("pass", "tokamax") == ["forward"] * 12
    assert result.column("dtype", "tokamax") == ["bfloat16"] * 12
    assert result.column("dtype", "pytorch") == ["bfloat16"] * 15
    assert result.column("dtype", "humming") == ["fp8_block"] * 8 + ["mxfp4"] * 4


def test_refuses_to_run_with_no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: False)
    with pytest.raises(ValueError, match="no GPU"):
        suite.main([])


def test_runs_a_chosen_layer(command, monkeypatch):
    monkeypatch.setitem(layer_flags.PRESETS, "olmoe", (4, 2, 64, 64, "swiglu"))
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    result = command(suite, "--layers=olmoe-train", "--tokens=3", "--baselines=dense,humming")
    rows = [(row["implementation"], row["pass"], row["disposition"]) for row in result.rows]
    passed = [(name, "train", "passed") for name in ("moe_jax", "router alone", "dense")]
    assert rows == [*passed, ("humming", "train", "not_supported")]


@pytest.mark.parametrize(("baselines", "allocator"), [("pytorch", "platform"), ("tokamax", None)])
def test_jax_gives_its_memory_back_for_pytorch(command, baselines, allocator):
    with mock.patch.dict(os.environ):
        os.environ.pop("XLA_PYTHON_CLIENT_ALLOCATOR", None)
        command(suite, "--dry_run", "--layers=olmoe", f"--baselines={baselines}")
        assert os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") == allocator
