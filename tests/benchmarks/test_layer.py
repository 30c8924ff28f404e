import functools
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from benchmarks import layer
from benchmarks._problems.layer import Entry, Module, Workload
from moe_jax._benchmarking import instruments
from tests.support.processes import torch_python
from tests.support.targets import CARD, INTERPRETED_SLOW, TRITON, assume_h100, on

TINY = "--experts=4", "--top_k=2", "--hidden=64", "--intermediate=64", "--tokens=5"


@pytest.fixture
def run(command):
    return functools.partial(command, layer, "--baselines=", *TINY)


def test_prints_a_checked_row_for_each_implementation(run):
    result = run("--baselines=ragged_dot,dense", "--bias")
    assert result.status == 0
    assert all(word in result.text for word in ("device:", "1/1", "tokens/s", "TFLOP/s", "GB/s"))
    names = "moe_jax", "router alone", "ragged_dot", "dense"
    assert [(r["implementation"], r["disposition"]) for r in result.rows] == [
        (name, "passed") for name in names
    ]


@pytest.mark.slow
def test_other_settings(run, tmp_path):
    flags = "--dtype=FP16", "--activation=relu2", "--selected_experts=3,3", "--nofinal_scale"
    result = run(*flags, "--backend=xla", "--nocuda_graphs", "--buffers=3", f"--trace={tmp_path}")
    assert result.status == 0
    assert "float16, relu2, explicit routing, forward, no final scale" in result.text
    assert result.row()["bytes"] == 2 * 64 * 64 * 2
    (trace,) = tmp_path.glob("0001-moe_jax*/**/*.xplane.pb")
    assert b"moe_jax at 5 tokens" in trace.read_bytes()


def test_with_the_router(run, monkeypatch):
    monkeypatch.setattr(moe_jax, "route", route := mock.Mock(wraps=moe_jax.route))
    assert run("--router", "--backend=xla").column("disposition") == ["passed"]
    assert {call.kwargs["backend"] for call in route.call_args_list} == {"xla"}


def test_one_expert_for_each_token(run):
    assert [row["disposition"] for row in run("--top_k=1").rows] == ["passed"] * 2


def test_rows_tell_apart_routings_and_methods(run):
    def row(*flags):
        return run("--dry_run", *flags).row()

    even = row("--expert_distribution=1,1,1,1")
    assert even == row("--expert_distribution=1,1,1,1.0") != row("--expert_distribution=9,9,0,0")
    assert row() != row("--nocuda_graphs")
    assert row() != row("--buffers=2")


@pytest.mark.parametrize("dtype", ["bf16", "int4"])
@pytest.mark.slow
def test_training_checks_the_gradients_and_reports_memory(run, dtype, monkeypatch):
    monkeypatch.setattr(instruments, "calls_that_fit", lambda *_: 1)
    result = run("--train", f"--dtype={dtype}", "--baselines=ragged_dot")
    assert result.status == 0
    assert "forward and backward" in result.text
    assert result.row()["peak_bytes"] > 3 * 4 * 64 * 64 / 2


@pytest.mark.parametrize("flag", ["--dispatch=ring", "--rank=3"])
@pytest.mark.slow
def test_on_a_mesh_or_as_one_of_its_ranks(run, flag):
    if flag != "--rank=3" and jax.device_count() < 4:
        pytest.skip("needs four devices")
    result = run("--ep=2", "--tp=2", "--intermediate=128", flag)
    assert "EP 2 × TP 2" in result.text
    assert result.row()["disposition"] == "passed"


def test_a_wrong_gradient_fails_the_run(run, monkeypatch):
    honest = moe_jax.apply_experts

    def frozen_weights(x, ids, weights, *args, **kwargs):
        return honest(x, ids, jax.lax.stop_gradient(weights), *args, **kwargs)

    monkeypatch.setattr(moe_jax, "apply_experts", frozen_weights)
    assert run("--train").row()["disposition"] == "incorrect"


@pytest.mark.parametrize("name", ["fp8_block", "int4"])
def test_weight_formats(run, name):
    result = run(f"--dtype={name}", "--baselines=ragged_dot")
    assert result.status == 0
    assert result.row()["disposition"] == "passed"
    assert "not_supported: it does not take quantised weights" in result.text


@pytest.mark.slow
def test_four_bit_weights_with_fp8_activations(run):
    row = run("--dtype=mxfp4+fp8").row()
    assert (row["disposition"], row["limit_tflops_per_s"]) == ("passed", 1400)


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_result_fails_the_run(run, monkeypatch, factor):
    honest = moe_jax.apply_experts
    monkeypatch.setattr(moe_jax, "apply_experts", lambda *a, **k: honest(*a, **k) * factor)
    result = run()
    assert (result.status, result.row()["disposition"]) == (1, "incorrect")


def test_a_baseline_that_would_not_fit_or_is_not_installed_is_not_run(run, monkeypatch):
    def greedy(lhs, rhs, sizes):
        return jnp.sort(jnp.tile(lhs @ rhs[0], (2**14, 1, 1)), axis=0)[0]

    monkeypatch.setattr(jax.lax, "ragged_dot", greedy)
    monkeypatch.setattr(instruments.rotation, "free_bytes", lambda: 10**7)
    monkeypatch.setitem(sys.modules, "tokamax", None)
    result = run("--baselines=ragged_dot,tokamax,pytorch", "--torch_python=/no/such/python")
    assert result.status == 0
    assert [row["disposition"] for row in result.rows[2:]] == ["not_run"] * 3
    assert "GB of memory" in result.row("ragged_dot")["reason"]


def test_tokamax_is_no_default_baseline_in_training(command, monkeypatch, tmp_path):
    (tmp_path / "tokamax.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert command(layer, *TINY, "--dry_run").column("pass", "tokamax") == ["forward"]
    assert command(layer, *TINY, "--dry_run", "--train").column("pass", "tokamax") == []


@pytest.mark.parametrize(
    ("module", "calls"),
    [(None, 7), (Module(param_dtype="float32"), 3), (Module(lora_rank=4), 8)],
    ids=["experts", "float32", "adapters"],
)
def test_training_takes_fewer_calls_when_their_gradients_would_not_fit(monkeypatch, module, calls):
    expert_bytes = 4 * 3 * 64 * 64 * 2
    monkeypatch.setattr(instruments.rotation, "free_bytes", lambda: 14 * expert_bytes)
    workload = Workload(4, 2, 64, 64, "swiglu", "bfloat16", is_training=True, module=module)
    assert Entry(workload, (5,)).calls_that_fit(8) == calls


def test_a_sweep_goes_on_past_rows_that_cannot_run(run):
    result = run("--experts=1,4", "--hidden=64000000000,64")
    assert result.status == 1
    assert result.column("disposition") == ["invalid_problem"] * 2 + ["failed", "passed"]
    assert "GB of memory" in result.column("reason")[2]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--backend=hopper", "backend='hopper' cannot run this"),
        ("--up_tactic=all", "xla back end has no tactics"),
        ("--part=up", "does not run the projections apart"),
        ("--train --router", "with no router"),
    ],
)
def test_what_is_not_supported_says_why(run, flags, reason):
    result = run("--dtype=float32", *flags.split())
    assert (result.status, result.row()["disposition"]) == (1, "not_supported")
    assert reason in result.row()["reason"]


def test_presets_and_ranges(command):
    flags = "--preset=Mixtral,gpt-oss-20b", "--tokens=1,4:16:x2", "--top_k=1:2", "--dry_run"
    result = command(layer, *flags)
    assert result.status == 0
    assert result.column("tokens") == [1, 4, 8, 16] * 4
    assert result.column("intermediate") == [14336] * 8 + [2880] * 8
    assert result.column("top_k")[::4] == [1, 2, 1, 2]


def test_picking_tactics(command):
    def tactics(*flags):
        with assume_h100():
            result = command(layer, "--preset=olmoe", "--tokens=1", "--dry_run", *flags)
        return [t or r for t, r in zip(*map(result.column, ("tactic", "reason")), strict=True)]

    assert tactics() == ["up #4 16x64x64T/s4/b400, down #3 16x128x64T/s4/b800"]
    assert len(set(tactics("--up_tactic=all"))) == 44
    assert len(tactics("--up_tactic=all", "--down_tactic=0")) == 8
    both, mismatch, missing = tactics("--up_tactic=1,43,44", "--down_tactic=0")
    assert both == "up #1 16x128x64T/s6/b400, down #0 16x256x64T/s3/b800"
    assert "differ in form" in mismatch
    assert "the last is 43" in missing


@on(INTERPRETED_SLOW, CARD)
def test_one_projection_with_a_picked_tactic(backend, run, monkeypatch):
    if jax.default_backend() != "gpu":  # There is no trace to read.
        timing = instruments.Timing(20, {"moe_up": 12, "moe_down": 8})
        monkeypatch.setattr(instruments, "time_program", lambda _: timing)
    result = run("--part=down", "--down_tactic=3", "--breakdown")
    row, kernels = result.row(), dict(k.split("=") for k in result.row()["kernels"].split("; "))
    assert (row["disposition"], row["flops"]) == ("passed", 2 * 5 * 2 * 64 * 64)
    assert row["microseconds"] == pytest.approx(float(kernels["moe_down"]), abs=0.01)
    assert "down #3 32x64x64T" in row["tactic"]
    assert "µs  moe_up" in result.text


@on(*TRITON)
def test_a_training_step_with_a_picked_tactic(backend, run):
    row = run(f"--backend={backend}", "--train", "--down_tactic=1").row()
    assert (row["disposition"], row["backend"]) == ("passed", "triton")
    assert "down #1 64x64x64/w4/s3" in row["tactic"]


@pytest.mark.slow
def test_pytorch(run):
    flags = "--train", "--bias", "--activation=clamped_swiglu", f"--torch_python={torch_python()}"
    row = run("--baselines=pytorch", *flags).row("pytorch")
    assert (row["disposition"], row["reason"]) == ("passed", "")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--top_k=5", "--top_k must be a whole number from 1 to 4"),
        ("--tokens=1,x", "--tokens must be a whole number from 1"),
        ("--tokens=0", "--tokens must be a whole number from 1"),
        ("--tokens=8:1", "--tokens must be a range that rises"),
        ("--tokens=1:8:0", "--tokens must be a range that rises"),
        ("--tokens=1:8:x1", "--tokens must be a range that rises"),
        ("--tokens=9999999999", "--tokens × --top_k must be .* to 1,073,741,824"),
        ("--tokens=1:999999999999", "limit is 10,000"),
        ("--tokens=1:99 --hidden=1:99 --intermediate=1:9999", "limit is 10,000"),
        ("--hidden=0", "--hidden must be a whole number from 1"),
        ("--baselines=torch", "ragged_dot, tokamax"),
        ("--ep=3", "would work: 1, 2, 4"),
        ("--ep=2 --rank=2", "--rank must be a whole number from 0 to 1"),
        ("--tp=64", "needs 64 devices"),
        ("--processes=2", "go together"),
        ("--expert_distribution=1,0,0,0", "has 1 positive weights"),
        ("--selected_experts=0,4", "has the id 4, but the last expert is 3"),
        ("--router --routing=skewed", "the router chooses"),
        ("--input_file=any.json", "cannot go with --input_file"),
        ("--output=rows.txt", "must end in .csv or .json"),
        ("--buffers=x", "--buffers must be a whole number from 1 to 64"),
        ("--up_tactic=first", "--up_tactic must be indices, auto or all"),
        ("--tokns=1", "Unknown command line flag"),
        ("64", "Unexpected argument"),
    ],
)
def test_bad_flags_name_their_cause(run, argument, message):
    with pytest.raises(ValueError, match=message):
        run(*argument.split())
