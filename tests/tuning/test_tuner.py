"""The tuner, with made-up kernels and times; and once with the real kernels."""

import contextlib
import csv
import dataclasses
import functools
import itertools
import math
import os
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import moe_jax
from benchmarks import tune as tune_command
from benchmarks._results import files
from benchmarks._running import turns
from moe_jax import tuning
from moe_jax._backends import reference
from moe_jax._backends.base import Recipe
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.hopper import Hopper
from moe_jax._tuning import bench, bucket, timer, trial
from moe_jax._tuning.lookup import plan_for
from moe_jax._tuning.search import search
from moe_jax._tuning.table import Table
from moe_jax._tuning.timer import Timing
from tests.support.data import assert_matches_reference, normal, random_experts, random_routes
from tests.support.docs import run_examples
from tests.support.targets import CARD, INTERPRETED_SLOW, TRITON, assume_h100, on
from tests.tuning.jobs import JOB


@contextlib.contextmanager
def pretending(monkeypatch):
    """Gives a function that installs a time for each plan, and a factor on each one's output."""

    def install(time_of, factor_of=lambda plan: 1):
        def run(_, routed, experts, recipe):
            y = reference.apply_experts(routed, experts, Recipe(recipe.activation))
            return y * factor_of(recipe.plan)

        monkeypatch.setattr(Hopper, "apply_experts", run)
        monkeypatch.setattr(bucket.Bucket, "_time", lambda _, plan, runs: Timing(time_of(plan), {}))

    monkeypatch.setattr(trial, "CALLS", 1)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # The other tests want theirs.
    with assume_h100():
        yield install


@pytest.fixture
def pretend(monkeypatch):
    with pretending(monkeypatch) as install:
        yield install


def tuned_plan(tokens):
    return plan_for(BACKENDS["hopper"].job(random_experts(2), 1, jnp.bfloat16, False), tokens)


@pytest.mark.parametrize("is_training", [False, True])
def test_the_search_finds_the_best_of_each_matmul_in_a_few_rounds(is_training):
    job, rounds = dataclasses.replace(JOB, is_training=is_training), []

    def cost(name, tactic):
        band, width = (1, 128) if name == "down" else (8, 64)
        return 100 + abs(tactic.tile_columns - width) + 10 * (tactic.band_tiles != band)

    def measure(plans):
        rounds.append(plans)
        for plan in plans:
            costs = {f"moe_{name}": cost(name, tactic) for name, tactic in plan.tactics.items()}
            yield Timing(sum(costs.values()) + 1e4 * plan.form.swap, costs)

    times = search(job, 1000, measure)
    best = min(times, key=times.get)
    assert job.allows(best)
    assert {cost(name, tactic) for name, tactic in best.tactics.items()} == {100}
    assert not best.form.swap
    assert len(times) == sum(map(len, rounds)) <= 12
    assert sum(map(bool, rounds)) <= 4


@pytest.mark.parametrize(("experts", "tries_taller"), [(5, True), (6, False)])
def test_the_search_tries_a_taller_tile_only_if_an_expert_could_fill_it(experts, tries_taller):
    job = dataclasses.replace(JOB, experts=experts, top_k=6)
    times = search(job, 40, lambda plans: [Timing(1, {})] * len(plans))
    first, *others = (plan.form.tile_rows for plan in times)
    assert (max(others) > first) == tries_taller


def test_only_a_right_plan_can_win_and_finished_buckets_are_not_redone(pretend, caplog):
    def factor_of(plan):
        if plan.form.tile_rows == 32:
            raise RuntimeError("no room\nfor this")
        return math.nan if plan.down.tile_columns == 128 else 1

    pretend(lambda p: 100 - p.up.stages - p.down.stages - p.form.tile_rows / 4, factor_of)
    experts = random_experts(2, 128, 64)
    (outcome,) = tuning.tune(experts, 1, tokens=[17])
    plan = plan_for(BACKENDS["hopper"].job(experts, 1, jnp.bfloat16, False), 17)
    assert outcome.tactics == str(plan) == "up 16x64x64T/s12/b6400, down 16x64x64T/s22/b12800"
    assert (outcome.microseconds, outcome.heuristic_microseconds) == (62, 84)
    assert (outcome.tried, outcome.rejected) == (5, 2)
    assert "no room" in caplog.text
    assert "its error is nan" in caplog.text

    lines = []
    assert tuning.tune(experts, 1, tokens=[17], progress=lines.append) == []
    assert "already in" in lines[0]


def test_a_lucky_time_does_not_displace_the_heuristic(pretend):
    luck = iter([100, 50])
    pretend(lambda plan: next(luck, 100 if plan.form.tile_rows == 16 else 99))
    (outcome,) = tuning.tune(random_experts(2), 1, tokens=[17])
    assert (outcome.tactics, tuned_plan(17).form.tile_rows) == ("heuristic", 16)


def test_the_budget_drops_the_bucket_in_hand_and_keeps_the_others(pretend, monkeypatch, path):
    pretend(lambda plan: 1)
    now, lines = [0], []
    monkeypatch.setattr(bench.time, "monotonic", lambda: now[0])
    settings = {"progress": lines.append, "on_outcome": lambda _: now.insert(0, 61)}
    outcomes = tuning.tune(random_experts(2), 1, tokens=[3, 4, 5], budget_seconds=60, **settings)
    assert [outcome.tokens for outcome in outcomes] == [3]
    assert len(Table.read(path).entries) == 1
    assert lines[-1].startswith("[2/3] 4 tokens: out of time")


def test_the_smallest_counts_share_their_programs_but_not_their_work(pretend, monkeypatch):
    traced, live_rows = [], set()

    def time_of(self, plan, runs):
        live_rows.update(int((ids >= 0).sum()) for ids, _ in self._arguments[1])
        return Timing(1, {})

    pretend(None, lambda plan: traced.append(plan) or 1)
    monkeypatch.setattr(bucket.Bucket, "_time", time_of)
    outcomes = tuning.tune(random_experts(2), 1, tokens=[2, 7, 16])
    assert len(traced) == outcomes[0].tried > 1
    assert live_rows == {2, 7, 16}


def test_the_command(pretend, tmp_path, capsys):
    pretend(lambda plan: 100 - plan.form.tile_rows)
    flags = [
        "--experts=4",
        "--ep=2",
        "--top_k=1",
        "--hidden=64",
        "--intermediate=64",
        "--tokens=34",
    ]
    flags.append(f"--table={tmp_path}/own.json")
    assert tune_command.main([*flags, f"--output={tmp_path}/rows.csv"]) == 0
    with open(tmp_path / "rows.csv", encoding="utf-8-sig") as file:
        rows = [
            (row["tokens"], row["implementation"], float(row["microseconds"]))
            for row in csv.DictReader(file)
        ]
    assert rows == [("34", "heuristic", 84), ("34", "tuned", 68)]
    assert tuned_plan(17).form.tile_rows == 32
    assert tune_command.main(flags) == 0
    assert "already in" in capsys.readouterr().out


def tune_together(path, *flags):
    """The exit status and the rows."""
    layers = "--top_k=1", "--hidden=64", "--intermediate=64", "--tokens=17", "--jobs=3"
    with mock.patch.dict(os.environ):
        status = tune_command.main([*layers, *flags, f"--output={path.parents[1]}/rows.csv"])
    return status, files.read(path.parents[1] / "rows.csv")


def in_another_process(task, fate, turn):
    if fate == "dies":
        os._exit(7)
    with pretending(pytest.MonkeyPatch()) as install:
        install(lambda plan: 100 - plan.form.tile_rows, lambda plan: 2 if fate == "is wrong" else 1)
        task(turn)


@pytest.mark.slow
def test_layers_that_are_tuned_together_share_a_table_and_survive_failures(path, monkeypatch):
    def run(tasks, jobs, run=turns.run):
        fates = zip(tasks, [None, "dies", None, "is wrong"], strict=True)
        own = [functools.partial(in_another_process, *pair) for pair in fates]
        return run(own, jobs)

    monkeypatch.setattr(turns, "run", run)
    with assume_h100():
        status, rows = tune_together(path, "--experts=2,3,4,5")
    tuned = {row["experts"]: row for row in rows if row["implementation"] == "tuned"}
    assert {experts: row["microseconds"] for experts, row in tuned.items()} == {
        "2": 68,
        "3": None,
        "4": 68,
        "5": None,
    }
    assert tuned["5"]["reason"].startswith("No plan passed at 17 tokens")
    assert (status, tuned["3"]["reason"]) == (1, "its process ended with status 7")
    assert sorted(each["key"]["experts"] for each in Table.read(path).entries.values()) == [2, 4]


@on(CARD)
def test_layers_are_tuned_together_on_the_card(backend, path):
    status, rows = tune_together(path, "--experts=2", "--dtype=bf16,int8", f"--backend={backend}")
    assert (status, len(rows), len(Table.read(path).entries)) == (0, 4, 2)
    assert all(row["reason"].endswith(" 0 rejected") for row in rows[1::2])


def test_all_timing_is_inside_while_timing_and_no_tracing_is(pretend, monkeypatch):
    context, seen = mock.MagicMock(), set()
    context.__exit__.return_value = False

    def note(activity):
        seen.add((activity, context.__enter__.call_count > context.__exit__.call_count))
        return 1

    pretend(lambda plan: note("time") * 100 - plan.form.tile_rows, lambda plan: note("trace"))
    (outcome,) = tuning.tune(random_experts(2), 1, tokens=[17], while_timing=lambda: context)
    assert outcome.tactics != "heuristic"  # So the winner was timed again.
    assert seen == {("time", True), ("trace", False)}


@pytest.mark.parametrize("flag", ["--budget=nan", "--jobs=0", "--standard"])
def test_the_command_refuses_a_bad_flag_before_it_starts(flag):
    with assume_h100(), pytest.raises(ValueError, match=flag.partition("=")[0]):
        tune_command.main(["--experts=8", "--hidden=64", "--intermediate=64", flag])


def test_training_over_frozen_experts_is_tuned_on_the_gradients_that_they_have(pretend):
    pretend(lambda plan: 1 + (plan.input_gradient.band_tiles != 1))
    experts = moe_jax.quantize(random_experts(2), "int8")
    (outcome,) = tuning.tune(experts, 1, tokens=[40], train=True)
    assert (outcome.rejected, outcome.microseconds) == (0, 1)
    job = BACKENDS["hopper"].job(experts, 1, jnp.bfloat16, True)
    assert plan_for(job, 40).input_gradient.band_tiles == 1


@pytest.mark.slow
def test_the_manuals_example_fills_every_bucket(pretend, path):
    pretend(lambda plan: 1)
    layer = moe_jax.MoE(64, 64, 8, 8, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    run_examples("docs/tuning.md", moe_jax=moe_jax, layer=layer)
    assert len(Table.read(path).entries) == 25


def test_rotating_buffers_and_a_failed_timing(pretend, monkeypatch):
    def time_of(self, plan, runs):
        assert len(self._arguments[0]) == 2
        if plan.form.tile_rows == 32:
            raise RuntimeError("The profiler saw no kernels")
        return Timing(1, {})

    pretend(None)
    monkeypatch.setattr(bucket.Bucket, "_time", time_of)
    monkeypatch.setattr(bucket.rotation, "copies_for", lambda *_: 2)
    (outcome,) = tuning.tune(random_experts(2), 1, tokens=[17])
    assert (outcome.tactics, outcome.rejected) == ("heuristic", 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": jnp.float32}, "Only the hopper and triton back ends"),
        ({"tokens": [0]}, "Each of tokens must be at least 1"),
        ({"activation": "relu"}, "ungated"),
        ({"budget_seconds": math.nan}, "budget_seconds"),
    ],
)
def test_bad_arguments(settings, message):
    with assume_h100(), pytest.raises(ValueError, match=message):
        tuning.tune(random_experts(2), 1, **settings)


def test_a_lone_count_is_refused():
    with assume_h100(), pytest.raises(TypeError, match="a list of counts"):
        tuning.tune(random_experts(2), 1, tokens=32)


@on(INTERPRETED_SLOW, CARD, *TRITON)
def test_with_the_real_kernels(backend, monkeypatch):
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(trial, "CALLS", 1)
        monkeypatch.setattr(timer, "HOST_RUNS", 1)
    experts = moe_jax.quantize(random_experts(2), "int8")
    (outcome,) = tuning.tune(experts, 1, tokens=[40], backend=backend)
    assert outcome.tried > 3
    assert outcome.rejected == 0
    assert outcome.microseconds <= outcome.heuristic_microseconds
    assert_matches_reference(backend, normal(0, (40, 64)), *random_routes(40, 2, 1), experts)


def test_a_kernel_is_charged_from_the_end_of_the_one_before():
    spans = [(0, 2, "moe_sort"), (1, 10, "moe_up"), (3, 14, "moe_down"), (15, 16, "moe_up")]
    kernels = [
        timer.Kernel(
            1e3 * (start + 100 * run), 1e3 * (end + 100 * run), f"{name}_mosaic_gpu_kernel"
        )
        for (start, end, name), run in itertools.product(spans, range(3))
    ]
    timing = timer.summarize(timer.split_runs(kernels, 3))
    assert timing == (16, {"moe_sort": 2, "moe_up": 10, "moe_down": 4})
