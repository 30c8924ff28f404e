"""`moe-jax layer` on the whole module."""

import functools

import jax
import numpy as np
import pytest

import moe_jax
from benchmarks import layer
from benchmarks._problems.layer import Module, Workload
from benchmarks._problems.stack import Stack
from moe_jax._benchmarking import instruments
from moe_jax._layer import forward
from moe_jax._tuning import timer
from tests.support.docs import ROOT

TINY = "--experts=4", "--top_k=2", "--hidden=64", "--intermediate=64", "--tokens=5"
EXPERT, ROUTER = 3 * 64 * 64, 64 * 4
DEEPSEEK = ROOT / "tests/checkpoints/tiny_families/deepseek_v3/original"


@pytest.fixture
def run(command):
    return functools.partial(command, layer, *TINY)


@pytest.mark.slow
def test_a_training_step_with_float32_parameters_biases_and_a_shared_expert(run):
    row = run("--train", "--param_dtype=fp32", "--bias", "--shared=64").row()
    assert (row["disposition"], row["module"], row["param_dtype"]) == ("passed", 1, "float32")
    assert row["flops"] == 3 * 2 * 5 * (3 * EXPERT + ROUTER)
    assert row["peak_bytes"] > 2 * row["weight_bytes"] > 2 * 4 * 5 * EXPERT


@pytest.mark.slow
def test_adapters_on_frozen_experts(run):
    row = run("--train", "--dtype=mxfp4", "--lora_rank=4").row()
    adapters = 3 * 4 * (64 + 64)
    assert row["disposition"] == "passed"
    assert row["flops"] == 2 * 5 * (2 * (2 * EXPERT + ROUTER) + 3 * 2 * adapters)


@pytest.mark.slow
def test_micro_batches_on_a_mesh(run):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    result = run("--train", "--micro_batches=2", "--dp=2", "--fsdp=2", "--tokens=8")
    assert "DP 2 × FSDP 2 × EP 1 × TP 1" in result.text
    assert result.row()["disposition"] == "passed"
    assert result.row()["flops"] == 3 * 2 * 8 * (2 * EXPERT + ROUTER)


@pytest.mark.parametrize("flag", ["--scan", "--noscan"])
@pytest.mark.slow
def test_times_and_launches_are_those_of_one_block(run, monkeypatch, flag):
    kernels = [timer.Kernel(2000 * i, 2000 * (i + 1), "moe_up") for i in range(2 * 3 * 4)]
    monkeypatch.setattr(instruments, "_has_gpu", lambda: True)
    monkeypatch.setattr(timer, "trace", lambda _, runs: [kernels] * runs)
    row = run("--blocks=3", flag).row()
    assert (row["disposition"], row["blocks"], row["scan"]) == ("passed", 3, flag == "--scan")
    assert (row["microseconds"], row["launches"]) == (8, 4)
    assert row["flops"] == 2 * 5 * (2 * EXPERT + ROUTER)
    assert row["peak_bytes"] > 3 * row["weight_bytes"]


@pytest.mark.slow
def test_each_block_has_weights_of_its_own():
    stack = Stack(Workload(4, 2, 64, 64, "swiglu", "bfloat16", module=Module(blocks=2)))
    first, second = jax.jit(stack.make_weights)(0)
    assert np.mean(first.w_up[...] == second.w_up[...]) < 0.01


def test_the_shared_expert_takes_the_weight_format_unless_told_not_to(run):
    flags = "--dry_run", "--shared=64", "--dtype=bf16,int4"
    assert run(*flags).column("shared_format") == ["", "int4"]
    assert run(*flags, "--noquantize_shared").column("shared_format") == ["", ""]


@pytest.mark.slow
def test_a_router_that_chooses_wrongly_fails_the_run(run, monkeypatch):
    def upside_down(_, logits, top_k, rule, bias, backend, expert_ids, batch_invariant):
        if backend != "reference":
            expert_ids = moe_jax.route(-logits, top_k, rule, bias)[0]
        return moe_jax.route(logits, top_k, rule, bias, backend=backend, expert_ids=expert_ids)

    monkeypatch.setattr(forward, "route_projected", upside_down)
    result = run("--module")
    assert result.status == 1
    assert result.row()["reason"] == "5 tokens chose other experts than the reference"


@pytest.mark.slow
def test_a_models_formats_side_by_side(command, tmp_path):
    (tmp_path / "config.json").write_bytes((DEEPSEEK / "config.json").read_bytes())
    settings = moe_jax.load_settings(tmp_path)
    result = command(layer, f"--model={tmp_path}", "--dtype=int4,bf16", "--tokens=5")
    plain, small = result.rows
    assert [plain["dtype"], plain["disposition"], small["disposition"]] == [
        "bfloat16",
        *["passed"] * 2,
    ]
    assert (plain["experts"], plain["shared"]) == (
        settings["num_experts"],
        settings["shared_intermediate_size"],
    )
    assert 0.05 < small["format_error"] < 0.3
    assert result.text.count("speed-up  ") == 1
    cells = result.text.splitlines()[-3].split()
    assert cells[4] == f"{plain['microseconds'] / small['microseconds']:.2f}"
    assert cells[8] == f"{small['format_error']:.1%}"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--micro_batches=2", "needs --train"),
        ("--dtype=int4 --compute_format=fp8_block", "needs floats, but --dtype is int4"),
        ("--module --routing=skewed", "the router chooses"),
        ("--module --baselines=dense", "no whole module"),
        ("--module --nofinal_scale", "always multiplies"),
        ("--param_dtype=int4", "--param_dtype must be one of bf16"),
        ("--model=a/b --preset=olmoe", "not both"),
        ("--scan", "needs --blocks of 2 or more"),
        ("--blocks=2 --train", "only the forward pass"),
        ("--dp=2 --rank=0", "not with --dp"),
        ("--fsdp=3", "cannot split .* 64"),
        ("--dp=2 --jobs=2", "--jobs is for rows on one device"),
    ],
)
def test_bad_flags_name_their_cause(run, monkeypatch, argument, message):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "default")
    with pytest.raises(ValueError, match=message):
        run(*argument.split())
