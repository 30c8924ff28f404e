import itertools
import os
from unittest import mock

import pytest

import moe_jax
from benchmarks import suite
from benchmarks._problems import devices, layer_flags
from benchmarks._running import layer_case, method
from tests.benchmarks.results.samples import OURS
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


@pytest.mark.slow
def test_runs_a_chosen_layer(command, monkeypatch):
    monkeypatch.setitem(layer_flags.PRESETS, "olmoe", (4, 2, 64, 64, "swiglu"))
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    result = command(suite, "--layers=olmoe-train", "--tokens=3", "--baselines=dense,humming")
    rows = [(row["implementation"], row["pass"], row["disposition"]) for row in result.rows]
    passed = [(name, "train", "passed") for name in ("moe_jax", "router alone", "dense")]
    assert rows == [*passed, ("humming", "train", "not_supported")]


def test_lists_the_training_steps(command):
    with assume_h100():
        result = command(suite, "--table=training", "--dry_run")
    names = [*suite.TABLES["training"].rows]
    assert result.column("name") == [row["name"] for row in result.rows] == names
    assert set(result.column("pass")) == {"train"}
    assert result.column("module") == [1] * 10 + [0] * 12
    assert result.column("compute_format")[-10:] == ["", "fp8_block"] * 5
    with pytest.raises(ValueError, match="--layers must be one of step, "):
        command(suite, "--table=training", "--layers=olmoe")


def test_lists_the_serving_rows(command):
    with assume_h100(), mock.patch.dict(os.environ):
        result = command(suite, "--table=serving", "--dry_run")
    assert result.column("blocks") == [6] * 6 + [1] * 8
    assert result.column("scan")[:6] == [0, 0, 1, 0, 0, 0]
    assert result.column("shared_format")[5] == "fp8_block"
    assert result.column("tokens", "humming") == result.column("tokens")[6:]
    assert {row["disposition"] for row in result.rows} == {"not_run"}


def test_the_sweep_is_fine_and_has_both_routings(command):
    result = command(suite, "--table=sweep", "--layers=kimi-rank-int4", "--dry_run")
    assert result.column("routing") == ["uniform", "real"] * 48
    tokens = result.column("tokens")[::2]
    assert (tokens[0], tokens[-1]) == (1, 8192)
    assert all(a < b <= max(a + 1, 1.25 * a) for a, b in itertools.pairwise(tokens))


def test_a_sweep_draws_its_weights_once_and_compiles_a_count_once(command, monkeypatch):
    monkeypatch.setitem(layer_flags.PRESETS, "olmoe", (4, 2, 64, 64, "swiglu"))
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(moe_jax, "apply_experts", traced := mock.Mock(wraps=moe_jax.apply_experts))
    monkeypatch.setattr(layer_case, "Program", built := mock.Mock(wraps=layer_case.Program))
    result = command(suite, "--table=sweep", "--layers=olmoe", "--tokens=1,5")
    assert result.column("disposition") == ["passed"] * 4
    assert len(set(result.column("error"))) == 4
    assert [call.args[0].shape[0] for call in traced.call_args_list] == [1, 1, 5, 5]  # Two calls.
    assert sum("_make_experts" in repr(call) for call in built.call_args_list) == 1


def test_each_training_row_is_set_against_its_base(command, monkeypatch):
    times = iter([100.0, 125.0, 300.0, 200.0, 50.0])
    monkeypatch.setattr(
        method.Method, "attempt", lambda *_: OURS._replace(microseconds=next(times))
    )
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    names = "mixtral-train-fp8,olmoe-train-fp8,olmoe-train,fp32-params-2048,step"
    result = command(suite, "--table=training", f"--layers={names}")
    ratios = [line.split()[6] for line in result.text.splitlines() if "/5 " in line]
    assert ratios == ["1.00", "1.25", "1.00", "1.50", "-"]
    assert result.column("limit_tflops_per_s") == [750, 750, 750, 1400, 1400]


@pytest.mark.slow
def test_rows_that_other_processes_prepare(command, monkeypatch):
    monkeypatch.setitem(layer_flags.PRESETS, "olmoe", (2, 2, 128, 128, "swiglu"))
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    with mock.patch.dict(os.environ):
        flags = "--table=training", "--layers=step,olmoe-train-fp8", "--tokens=8", "--jobs=2"
        result = command(suite, *flags)
    assert result.column("name") == ["step", "olmoe-train-fp8"]
    assert result.column("disposition") == ["passed"] * 2


@pytest.mark.parametrize(("baselines", "allocator"), [("pytorch", "platform"), ("tokamax", None)])
def test_jax_gives_its_memory_back_for_pytorch(command, baselines, allocator):
    with mock.patch.dict(os.environ):
        os.environ.pop("XLA_PYTHON_CLIENT_ALLOCATOR", None)
        command(suite, "--dry_run", "--layers=olmoe", f"--baselines={baselines}")
        assert os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") == allocator
