"""`moe-jax layer --estimate`, beside figures that were measured or compiled."""

import re

import pytest

from benchmarks import layer, suite
from benchmarks._problems.cards import CARDS
from benchmarks._problems.estimate import estimate
from benchmarks._problems.layer import Entry, Module, Workload
from benchmarks._problems.layer_flags import PRESETS
from benchmarks._results import files
from tests.support.docs import ROOT


def on_h100(preset, tokens, is_training=False, dtype="bfloat16", **mesh):
    shape = *PRESETS[preset][:4], "swiglu", dtype
    entry = Entry(Workload(*shape, is_training=is_training, module=Module()), (tokens,), **mesh)
    return estimate(entry, tokens, CARDS["h100"])


def test_it_agrees_with_the_measured_rows():
    rows = [r for r in files.read(ROOT / "docs/h100.csv") if r["implementation"] == "moe_jax"]
    assert len(rows) >= 27
    for row in rows:
        found = on_h100(row["name"], int(row["tokens"]), row["pass"] == "train", row["dtype"])
        assert found.limit_microseconds == pytest.approx(row["limit_microseconds"], rel=0.02)
        assert 1 < row["microseconds"] / found.limit_microseconds < 2.1
        if row["peak_bytes"]:
            assert 1 <= (found.total - found.optimizer) / row["peak_bytes"] < 1.15


def test_it_never_promises_a_measured_training_step_much_less_memory_than_it_took():
    rows, layers = files.read(ROOT / "docs/h100_training.csv"), suite.TABLES["training"].rows
    assert {row["name"] for row in rows} == layers.keys()
    for row in rows:
        own = layers[row["name"]]
        settings = {"module": Module()} | own.settings
        workload = Workload(*PRESETS[own.preset][:4], "swiglu", own.dtype, **settings)
        found = estimate(Entry(workload, own.tokens), *own.tokens, CARDS["h100"])
        assert 0.995 < (found.total - found.optimizer) / row["peak_bytes"] < 1.2


@pytest.mark.parametrize(
    ("preset", "tokens", "ranks", "is_training", "compiled"),
    [
        ("olmoe", 81920, 1, False, 4.079e9),
        ("deepseek-v3", 4096, 32, False, 1.88e9),
        ("deepseek-v3", 4096, 32, True, 4.97e9),
    ],
)
def test_it_agrees_with_compiled_scratch(preset, tokens, ranks, is_training, compiled):
    arguments_and_results = (2 + 2 * is_training) * tokens * PRESETS[preset][2] * 2
    found = on_h100(preset, tokens * ranks, is_training, ep=ranks)
    assert found.scratch == pytest.approx(compiled + arguments_and_results, rel=0.06)


def test_it_says_on_how_many_cards_a_model_fits(capsys):
    flags = "--preset=mixtral --train --tokens=131072 --ep=1,3,8 --fsdp=1,2 --blocks=32"
    assert layer.main([*flags.split(), "--estimate=H100"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("ESTIMATE")
    rows = {row[0]: row[3:] for row in (re.split(r"\s\s+", line) for line in lines[7:11])}
    weights = 32 * 3 * 4096 * 14336 * 2 / 1e9
    stored = [float(cell) for cell in rows["EP 8 × TP 1"][:3]]
    assert stored == pytest.approx([weights, weights, 4 * weights], abs=0.02)
    assert float(rows["FSDP 2 × EP 8 × TP 1"][0]) == pytest.approx(weights / 2, abs=0.01)
    assert [row[-2] for row in rows.values()] == ["no", "no", "no", "with remat"]
    assert all("cannot split the number of experts" in line for line in lines[11:13])


def test_adapters_need_little_beside_their_frozen_base(capsys):
    flags = "--preset=olmoe --train --tokens=1 --dtype=mxfp4 --lora_rank=16 --blocks=1000"
    layer.main([*flags.split(), "--estimate=l40s"])
    cells = re.split(r"\s\s+", capsys.readouterr().out.splitlines()[-1])
    base, adapters = 64 * 3 * 2048 * 1024, 64 * 3 * 16 * (2048 + 1024)
    expected = [base * 17 / 32 + 2048 * 64 * 2 + 4 * adapters, 4 * adapters, 8 * adapters]
    assert [1e6 * float(cell) for cell in cells[3:6]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--estimate=tpu", "--estimate must be one of h100, "),
        ("--estimate=h100 --output=rows.csv", "--output cannot go with --estimate"),
        ("--estimate=h100 --ep=3", "would work: 1, 2, 4"),
        ("--estimate=h100 --scan", "--scan cannot go with --estimate"),
    ],
)
def test_bad_flags_name_their_cause(flags, message):
    with pytest.raises(ValueError, match=message):
        layer.main(flags.split())


def test_fp8_activations_get_the_limit_of_the_fp8_cores():
    names = "mxfp4", "mxfp4_fp8", "mxfp4+fp8"
    plain, mx, fast = (on_h100("mixtral", 8192, dtype=name).limit_microseconds for name in names)
    assert plain == mx == pytest.approx(fast * 1400 / 750)
