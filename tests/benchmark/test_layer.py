import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags
from absl.testing import flagsaver

import moe_jax
from benchmarks import baselines, layer, runner
from benchmarks.limits import Limits
from benchmarks.result import Result
from benchmarks.workload import ROUTINGS, Workload

TINY = "--experts=4", "--top_k=2", "--hidden=64", "--intermediate=64", "--tokens=5"
OLMOE = Workload(64, 8, 2048, 1024, jnp.dtype("bfloat16"), "swiglu", "uniform")
H100 = Limits(750e12, 3.35e12, dense_flops=800e12, is_measured=False)


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command, and returns its exit status and what it printed."""

    def run(*arguments, find_limits=lambda *_: H100):
        monkeypatch.setattr(layer, "find_limits", find_limits)
        with flagsaver.flagsaver():
            status = layer.main(flags.FLAGS(["layer", "--baselines=", *TINY, *arguments]))
        return status, capsys.readouterr().out

    return run


def row(output, name):
    (line,) = [line for line in output.splitlines() if f"  {name}  " in line]
    return line


def test_prints_a_checked_row_for_each_implementation(run):
    status, output = run("--baselines=ragged_dot", find_limits=layer.find_limits)
    assert status == 0
    assert all(word in output for word in ("device:", "back end:", "tokens/s", "TFLOP/s", "GB/s"))
    assert all(row(output, name).endswith("passed") for name in ("moe_jax", "ragged_dot"))


def test_other_settings(run):
    status, output = run("--dtype=FP16", "--activation=relu2", "--routing=skewed", "--backend=xla")
    assert status == 0
    assert "float16, relu2, skewed routing" in output


@pytest.mark.parametrize("dtype", ["bf16", "int4"])
def test_training_checks_the_gradients_and_reports_memory(run, dtype):
    status, output = run("--train", f"--dtype={dtype}", "--baselines=ragged_dot")
    assert status == 0
    assert "forward and backward" in output
    assert row(output, "moe_jax").split()[-3].isdecimal()


@pytest.mark.parametrize("flag", ["--dispatch=ring", "--rank=3"])
def test_on_a_mesh_or_as_one_of_its_ranks(run, flag):
    if flag != "--rank=3" and jax.device_count() < 4:
        pytest.skip("needs four devices")
    status, output = run("--ep=2", "--tp=2", "--intermediate=128", flag)
    assert status == 0
    assert "EP 2 × TP 2" in output
    assert row(output, "moe_jax").endswith("passed")


def test_the_ranks_shares_add_up_to_the_layers_work():
    shares = [OLMOE.share(4, 2, rank) for rank in range(8)]
    assert sum(share.flops(32) for share in shares) == OLMOE.flops(32)
    whole, *parts = (each.active_bytes(each.make_routes(4)) for each in (OLMOE, *shares))
    assert sum(parts) == whole


def test_a_wrong_gradient_fails_the_run(run, monkeypatch):
    honest = moe_jax.apply_experts

    def frozen_weights(x, ids, weights, *args, backend, **kwargs):
        weights = weights if backend == "reference" else jax.lax.stop_gradient(weights)
        return honest(x, ids, weights, *args, backend=backend, **kwargs)

    monkeypatch.setattr(moe_jax, "apply_experts", frozen_weights)
    assert row(run("--train")[1], "moe_jax").endswith("incorrect")


@pytest.mark.parametrize("name", ["fp8_block", "int4"])
def test_weight_formats(run, name):
    status, output = run(f"--dtype={name}", "--baselines=ragged_dot")
    assert status == 0
    assert row(output, "moe_jax").endswith("passed")
    assert row(output, "ragged_dot").endswith("skipped: it does not take quantised weights")


def test_quantised_bytes_include_the_scales():
    assert (
        dataclasses.replace(OLMOE, weight_format="mxfp4").expert_bytes
        == OLMOE.expert_size * 17 / 32
    )


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_result_fails_the_run(run, monkeypatch, factor):
    honest = moe_jax.apply_experts

    def slightly_wrong(*args, backend, **kwargs):
        return honest(*args, backend=backend, **kwargs) * (1 if backend == "reference" else factor)

    monkeypatch.setattr(moe_jax, "apply_experts", slightly_wrong)
    status, output = run()
    assert status == 1
    assert row(output, "moe_jax").endswith("incorrect")


def test_a_baseline_that_would_not_fit_is_skipped(run, monkeypatch):
    def greedy(lhs, rhs, sizes):
        return jnp.sort(jnp.tile(lhs @ rhs[0], (2**14, 1, 1)), axis=0)[0]

    monkeypatch.setattr(baselines, "load_ragged_dot", lambda name: greedy)
    monkeypatch.setattr(runner, "free_bytes", lambda: 10**7)
    status, output = run("--baselines=ragged_dot")
    assert status == 0
    assert "skipped: needs" in row(output, "ragged_dot")


def test_a_baseline_that_is_not_installed_is_skipped(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokamax", None)
    assert "skipped" in row(run("--baselines=tokamax")[1], "tokamax")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--top_k=5", "--top_k must be between 1 and 4"),
        ("--tokens=1,x", "--tokens takes positive integers"),
        ("--tokens=0", "--tokens takes positive integers"),
        ("--tokens=9999999999", "32-bit"),
        ("--hidden=0", "--hidden must be at least 1"),
        ("--hidden=64000000000", "GB of memory"),
        ("--baselines=torch", "ragged_dot, tokamax"),
        ("--backend=hopper --dtype=float32", "backend='hopper' cannot run this"),
        ("--ep=3", "would work: 1, 2, 4"),
        ("--ep=2 --rank=2", "--rank must be between 0 and 1"),
        ("--tp=64", "needs 64 devices"),
        ("--processes=2", "go together"),
        ("64", "Unexpected argument"),
    ],
)
def test_bad_flags_give_one_line(run, argument, message):
    with pytest.raises(SystemExit, match=message):
        run(*argument.split())


def test_a_rows_figures():
    nbytes = OLMOE.active_bytes(OLMOE.make_routes(8192))
    result = Result(8192, "moe_jax", "passed", "", 1500.0, 3e-3, OLMOE.flops(8192), nbytes)
    expected = "8192 moe_jax 1,500.0 1,600.0 5,461,333 550 537 73.3% - 3.0e-03 passed"
    assert result.row(H100).split() == expected.split()


def test_a_memory_bound_time_is_not_scaled():
    flops, nbytes = OLMOE.flops(1), OLMOE.active_bytes(OLMOE.make_routes(1))
    assert H100.clock_scale(flops, nbytes) == 1
    assert H100.microseconds(flops, nbytes) == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routings_choose_distinct_experts(routing):
    ids, _ = dataclasses.replace(OLMOE, routing=routing).make_routes(1024)[0]
    assert all(len(set(token)) == 8 for token in ids.tolist())
    loads = np.bincount(np.ravel(ids), minlength=64)
    low, high = {"balanced": (1, 1), "uniform": (1.05, 1.5), "skewed": (4, 8)}[routing]
    assert low <= loads.max() / loads.mean() <= high
