import functools

import numpy as np
import pytest

import moe_jax
from benchmarks import gemm
from benchmarks._problems import gemm as gemm_problem
from tests.support.targets import CARD, INTERPRETED_SLOW, TRITON, assume_h100, on


@pytest.fixture
def run(command):
    return functools.partial(command, gemm, "--m=5", "--n=64", "--k=128", "--groups=3")


def test_a_batch_with_alpha_and_beta(run, tmp_path):
    flags = "--alpha=0.5", "--beta=-2", "--layout=nk", "--save_workspace=always"
    result = run(*flags, f"--workspace={tmp_path}")
    assert [(row["implementation"], row["disposition"]) for row in result.rows] == [
        ("moe_jax", "passed"),
        ("xla_dot", "passed"),
    ]
    assert result.row()["flops"] == 2 * 15 * 64 * (128 + 1)
    assert result.row()["bytes"] == 2 * (15 * 128 + 3 * 128 * 64 + 2 * 15 * 64)
    with np.load(next(tmp_path.glob("*.npz"))) as saved:
        product = (saved["a"].reshape(3, 5, 128).astype(float) @ saved["b"]).reshape(15, 64)
        for name, tolerance in ("host", 1e-9), ("device", 1e-4), ("d", 0.2):
            assert saved[name] == pytest.approx(0.5 * product - 2 * saved["c"], abs=tolerance)


@pytest.mark.slow
def test_uneven_groups_in_a_format_with_a_sample_on_the_host(run, monkeypatch):
    monkeypatch.setattr(gemm_problem, "HOST_FLOPS", 4 * 2 * 64 * 128)
    result = run("--groups=9", "--m=1", "--group_sizes=skewed", "--dtype=fp8_block")
    assert [row["disposition"] for row in result.rows] == ["passed"]
    assert result.row()["bytes"] < 9 * 64 * 128


def test_a_mismatch_prints_statistics_and_saves_the_arrays(run, monkeypatch, tmp_path):
    honest = moe_jax.grouped_matmul
    monkeypatch.setattr(
        moe_jax, "grouped_matmul", lambda *a, **k: honest(*a, **k).at[0, 0].set(np.nan)
    )
    result = run("--save_workspace=incorrect", f"--workspace={tmp_path}")
    assert (result.status, result.row()["disposition"]) == (1, "incorrect")
    assert "result: 960 values, 1 NaN, 0 inf" in result.text
    assert "host: 960 values, 0 NaN, 0 inf" in result.text
    assert len(list(tmp_path.glob("*.npz"))) == 1


def test_zeros_verify_nothing(run):
    result = run("--dist=uniform,min:-0.4,max:0.4,scale:0")
    assert [row["disposition"] for row in result.rows] == ["not_verified"] * 2
    assert "all zeros" in result.row()["reason"]


@pytest.mark.parametrize(("factor", "disposition"), [(1, "passed"), (1.01, "incorrect")])
def test_a_c_that_nearly_cancels_the_product(run, monkeypatch, factor, disposition):
    honest = moe_jax.grouped_matmul
    monkeypatch.setattr(moe_jax, "grouped_matmul", lambda *a, **k: honest(*a, **k) * factor)
    result = run("--dist=uniform,min:0.9,max:1.1,scale:-1", "--beta=-128", "--nobaseline")
    assert result.row()["disposition"] == disposition


def test_dispositions(run):
    result = run(
        "--verify=", "--nobaseline", "--groups=1,99999", "--dtype=bf16,int8", "--layout=nk"
    )
    assert result.column("disposition") == [
        *("not_verified", "invalid_problem", "not_supported", "invalid_problem")
    ]


def test_a_dry_run_lists_the_problems_and_their_tactics(run):
    with assume_h100():
        sweep = run("--dry_run", "--m=8:24:8", "--n=64,128")
        fields = run("--dry_run", "--n=512", "--tile_rows=128,24", "--swap=0", "--stages=3,30")
    assert (sweep.status, set(sweep.column("disposition"))) == (0, {"not_run"})
    assert sweep.column("m") == [8, 8, 16, 16, 24, 24]
    assert fields.column("tactic")[0] == "128x64x64/s3/b800"
    assert fields.column("reason")[1:3] == [
        "128x64x64/s8/b800 can have at most 8 stages",
        "no tactic has tile_rows=24, swap=0",
    ]


@on(INTERPRETED_SLOW, CARD, *TRITON)
def test_on_the_kernels(backend, run):
    flags = "--layout=kn,nk", "--tactic=1", "--group_sizes=uniform", "--beta=1"
    result = run(*flags, f"--backend={backend}")
    assert result.column("disposition") == ["passed"] * 2
    assert result.column("backend") == [backend] * 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--dist=cauchy", "--dist must be one of gaussian"),
        ("--dist=uniform,mean:1", "key of --dist=uniform must be one of min"),
        ("--dist=uniform,min:5", "min ≤ max"),
        ("--alpha=nan", "--alpha must be a finite number"),
        ("--m=1:9999 --n=1:9999", "limit is 10,000"),
        ("--groups=99999", "--groups must be a whole number from 1 to 65,536"),
        ("--tactic=1 --stages=3", "cannot go with"),
    ],
)
def test_bad_flags_name_their_cause(run, argument, message):
    with pytest.raises(ValueError, match=message):
        run(*argument.split())
