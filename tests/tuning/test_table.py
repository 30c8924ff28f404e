import dataclasses
import errno
import json
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax import tuning
from moe_jax._backends.hopper import Hopper
from moe_jax._backends.tiled import grouped
from moe_jax._tuning import lookup
from moe_jax._tuning.lookup import plan_for
from moe_jax._tuning.table import Table, TableError, entry_for, merge
from pallas_kernels.hopper import kernels_for
from tests.support.compiler import spec
from tests.support.processes import free_address, launch, outputs_of
from tests.support.targets import H100, assume_h100
from tests.tuning.jobs import JOB, entry, plan_with

PREAMBLE = """
import os, pathlib, sys
from moe_jax._tuning.table import merge
from tests.tuning.jobs import *
path = pathlib.Path(sys.argv[1])
"""
# As version 1 stores it. Every later release must read this.
STORED = """{"moe_jax_tuning_version": 1, "entries": [
{"key": {"backend": "hopper", "device": "NVIDIA H100 80GB HBM3", "weights": "bfloat16",
 "experts": 64, "top_k": 8, "hidden": 2048, "intermediate": 1024, "up_matrices": 2,
 "is_training": false, "tokens": 32},
 "tactics": {
  "up": {"tile_rows": 128, "tile_columns": 128, "stages": 4, "consumers": 2, "swap": false,
   "band_tiles": 8, "depth": 64},
  "down": {"tile_rows": 128, "tile_columns": 256, "stages": 4, "consumers": 2, "swap": false,
   "band_tiles": 1, "depth": 64}}}
]}"""


def at(tokens, job=JOB):
    return plan_for(job, tokens * job.top_k)


def is_heuristic(tokens, job=JOB):
    return at(tokens, job) == job.heuristic(tokens * job.top_k)


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_table_opens(path, encoding):
    write(path, STORED.replace("\n", "\r\n"), encoding)
    assert str(at(32)) == "up 128x128x64/s4/b8, down 128x256x64/s4/b1"


@pytest.mark.parametrize(
    ("shape", "rows", "expected"),
    [
        ((64, 1024, 2048), 256, "128x256x64/s4/b1"),  # As the down projection.
        ((64, 2048, 1024), 256, "128x256x64/s4/b50"),  # As wide as both up projections.
        ((64, 1024, 2048), 257, None),
        ((32, 1024, 2048), 256, None),
    ],
)
def test_a_grouped_matmul_takes_the_tactic_of_a_layers_matmul(path, shape, rows, expected):
    write(path, STORED.replace("]}", ', 3, {"key": {"hidden": "x"}}]}'))
    operands = spec(rows, shape[1]), spec(*shape), spec(shape[0], dtype=jnp.int32)
    with assume_h100(), mock.patch.object(grouped, "multiply", wraps=grouped.multiply) as multiply:
        jax.eval_shape(moe_jax.grouped_matmul, *operands)
    tactic = multiply.call_args.args[-1]
    assert (tactic and tactic.label) == expected


def test_the_exact_count_then_the_next_bucket_then_the_heuristic(path, caplog):
    merge(
        path, entry(100, 1), entry(128, 2), entry(16, 3), entry(8192, 4), entry_for(JOB, 99, None)
    )
    assert [at(n) for n in (100, 101, 80, 16, 8000)] == [plan_with(i) for i in (1, 2, 2, 3, 4)]
    assert all(map(is_heuristic, (15, 64, 65, 99, 129)))
    assert not caplog.records


@pytest.fixture
def packed_job():
    """An int4 layer whose best height changes several times between two buckets."""
    matrix = jax.eval_shape(lambda w: moe_jax.quantize(w, "int4"), spec(48, 2048, 2048))
    with assume_h100():
        return Hopper().job(moe_jax.Experts(matrix, matrix, matrix), 8, jnp.bfloat16, False)


def test_an_entry_does_not_force_its_height_on_lighter_loads(path, packed_job):
    job = packed_job
    heights = {n: job.heuristic(n * 8).form for n in range(520, 2049, 8)}
    tuned = {n: plan_with(job.matmuls["up"].forms.index(heights[n]), job) for n in (1024, 2048)}
    merge(path, *(entry_for(job, n, plan) for n, plan in tuned.items()))
    assert len(set(heights.values())) >= 4
    assert {n: at(n, job).form for n in heights} == heights
    assert [at(n, job) for n in (1000, 1024, 2000)] == [tuned[1024], tuned[1024], tuned[2048]]


def test_a_height_that_beat_the_heuristics_serves_only_loads_like_its_own(path, packed_job):
    job = packed_job
    merge(path, entry(2048, 6, job))  # Tiles of 112 rows, in place of 192.
    assert [at(n, job).form.tile_rows for n in (2048, 2000)] == [112, 112]
    assert job.heuristic(1032 * 8).form == job.heuristic(2048 * 8).form  # But with fewer tiles.
    assert all(is_heuristic(n, job) for n in (1032, 1280, 1792))


@pytest.mark.parametrize("is_shipped", [False, True])
def test_counts_past_the_last_bucket_take_its_entry(path, is_shipped):
    merge(lookup.SHIPPED if is_shipped else path, entry(8192, 4), entry(20_000, 1))
    assert [at(n) for n in (8193, 10**6, 20_000)] == [plan_with(i) for i in (4, 4, 1)]


def test_a_damaged_entry_does_not_hide_the_shipped_one(path):
    merge(lookup.SHIPPED, entry(32, 1))
    merge(path, entry(32) | {"tactics": {"up": {"cluster": 2}}})
    assert at(32) == plan_with(1)


def test_the_shipped_table_serves_where_the_users_has_no_entry(path, monkeypatch):
    merge(lookup.SHIPPED, entry(32, 1), entry(64, 1), entry(128, 1))
    merge(path, entry(64, 2), entry_for(JOB, 128, None))
    assert [at(30), at(64)] == [plan_with(1), plan_with(2)]
    assert is_heuristic(128)
    monkeypatch.setenv("MOE_JAX_TUNING", "off")
    assert is_heuristic(30)


@pytest.mark.parametrize(
    "change",
    [{"device": "NVIDIA H200"}, {"weights": "float16"}, {"hidden": 1024}, {"is_training": True}],
    ids=str,
)
def test_an_entry_serves_only_its_own_job(path, change):
    merge(path, entry(32))
    assert is_heuristic(32, dataclasses.replace(JOB, **change))


def test_the_layer_runs_the_tables_tactics_once_it_is_told_to(path, monkeypatch):
    seen, kernels = [], kernels_for(H100)

    def watched(operands, **options):
        seen.append(options["tactic"])
        return kernels.tiled_matmul(operands, **options)

    watching = dataclasses.replace(kernels, tiled_matmul=watched)
    monkeypatch.setattr(Hopper, "kernels", lambda *_: watching)
    experts = moe_jax.Experts(*[spec(64, 2048, 1024)] * 2, spec(64, 1024, 2048))
    arguments = spec(29, 2048), spec(29, 8, dtype=jnp.int32), None, experts
    monkeypatch.setattr(jax, "clear_caches", lambda: seen.append("cleared"))
    with assume_h100():
        jax.eval_shape(lambda *a: moe_jax.apply_experts(*a), *arguments)
        merge(path, entry(32))
        tuning.use_table()
        jax.eval_shape(lambda *a: moe_jax.apply_experts(*a), *arguments)
    before, after = JOB.heuristic(29 * 8), plan_with(2)
    assert seen == [before.up, before.down, "cleared", after.up, after.down]


def test_the_variable_names_a_table_or_turns_all_off(path, tmp_path, monkeypatch):
    merge(path, entry(32, 1))
    merge(tmp_path / "own.json", entry(32, 2))
    monkeypatch.setenv("MOE_JAX_TUNING", str(tmp_path / "own.json"))
    assert at(32) == plan_with(2)
    monkeypatch.setenv("MOE_JAX_TUNING", "OFF")
    assert is_heuristic(32)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    tuning.use_table(path)
    assert is_heuristic(32)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (STORED[:200], "not valid JSON"),
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "not a tuning table"),
        (STORED.replace('version": 1', 'version": 2'), "version is 2"),
        (STORED.replace('"stages": 4', '"stages": 9'), "do not list"),
        (STORED.replace('"stages": 4', '"stages": 4.0'), "do not list"),
        (STORED.replace('"down"', '"sideways"'), "damaged"),
        (STORED.replace('"consumers": 2', '"consumers": "2"'), "damaged"),
    ],
    ids=range(9),
)
def test_a_bad_table_gives_one_warning_and_the_heuristic(path, caplog, text, reason):
    write(path, text)
    assert all(map(is_heuristic, (32, 31, 32)))
    (record,) = caplog.records
    assert reason in record.message
    assert str(path) in record.message


def test_a_named_table_that_is_missing_gives_a_warning(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("MOE_JAX_TUNING", str(tmp_path / "absent.json"))
    assert is_heuristic(32)
    assert "No such file" in caplog.text


def test_entries_that_cannot_be_used_are_kept_and_harm_no_other(path):
    stale = entry(32) | {"tactics": {"up": {"cluster": 2}}}
    strange = [stale, 7, {"no": "key"}, {"key": {"device": "B200", "new": 1}}]
    write(path, json.dumps({"moe_jax_tuning_version": 1, "entries": [*strange, entry(64)]}))
    merge(path, entry(128))
    assert json.loads(path.read_text())["entries"] == [*strange, entry(64), entry(128)]
    assert at(64) == at(128) == plan_with(2)


def test_a_corrupt_file_is_set_aside(path, caplog):
    write(path, STORED[:-5])
    assert merge(path, entry(1)).has(JOB, 1)
    (backup,) = path.parent.glob("*.corrupt")
    assert backup.read_text() == STORED[:-5]
    assert backup.name in caplog.text


@pytest.mark.parametrize("text", [STORED.replace('version": 1', 'version": 2'), '{"mine": 1}'])
def test_a_newer_or_foreign_file_is_never_written(path, text):
    write(path, text)
    with pytest.raises(TableError, match="Name another file"):
        merge(path, entry(1))
    assert path.read_text() == text


def access_rights(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
@pytest.mark.parametrize("text", [STORED, STORED[:-5]], ids=["sound", "corrupt"])
def test_a_table_keeps_its_link_mode_owner_and_group(path, tmp_path, text, mode):
    write(path, text)
    path.chmod(mode)
    os.chown(path, *((1234, 5678) if os.geteuid() == 0 else (-1, max(os.getgroups(), default=-1))))
    before, link = access_rights(path), tmp_path / "link.json"
    link.symlink_to(path)
    merge(link, entry(1))
    assert link.is_symlink() and Table.read(path).has(JOB, 1)
    assert access_rights(path) == before


def test_a_new_table_has_the_mode_of_any_new_file(path):
    merge(path)
    path.with_name("other").touch()
    assert access_rights(path) == access_rights(path.with_name("other"))


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize("suffix", [".draft", ".lock"])
def test_a_users_file_beside_the_table_is_kept(path, suffix, is_link):
    neighbour = path.with_name(path.name + suffix)
    write(path.with_name("notes") if is_link else neighbour, "mine")
    if is_link:
        neighbour.symlink_to("notes")
    merge(path, entry(1))
    assert (neighbour.read_text(), neighbour.is_symlink()) == ("mine", is_link)


def test_a_full_disk_leaves_the_table_whole_and_no_draft(path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(path, STORED)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        merge(path, entry(1))
    assert path.read_text() == STORED
    assert not [file for file in path.parent.iterdir() if file.suffix == ".draft"]


def test_a_read_only_table_is_refused(path, monkeypatch):
    write(path, STORED)
    path.chmod(0o444)
    if os.geteuid() == 0:  # Root may write to anything.
        monkeypatch.setattr(os, "access", lambda name, _: name != path)
    with pytest.raises(TableError, match="not a writable file"):
        merge(path, entry(1))
    assert path.read_text() == STORED


def test_a_table_whose_group_cannot_be_kept_is_refused(path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    write(path, STORED)
    monkeypatch.setattr(os, "chown", refuse)
    with pytest.raises(TableError, match="keep its owner and group"):
        merge(path, entry(1))
    assert path.read_text() == STORED


@pytest.mark.slow
def test_threads_and_processes_at_once_lose_nothing_and_nor_does_a_kill(path):
    adder = PREAMBLE + "print(flush=True)\nfor n in range(100, 150): merge(path, entry(n))"
    killer = PREAMBLE + "os.fsync = lambda _: os.kill(os.getpid(), 9)\nmerge(path, entry(999))"
    adding, dying = launch("-c", adder, path), launch("-c", killer, path)
    adding.stdout.readline()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tokens: merge(path, entry(tokens)), range(1, 100)))
    outputs_of([adding])
    dying.communicate()
    assert dying.returncode == -signal.SIGKILL
    merge(path, entry(150))
    table = Table.read(path)
    assert [n for n in range(1, 1000) if table.has(JOB, n)] == list(range(1, 151))


@pytest.mark.slow
def test_the_hosts_of_a_job_get_the_same_tactics(tmp_path):
    script = f"""{PREAMBLE}
import jax
from moe_jax import tuning
from moe_jax._tuning import lookup
jax.distributed.initialize({free_address()!r}, 2, int(sys.argv[2]))
lookup.SHIPPED = pathlib.Path({str(lookup.SHIPPED)!r})
merge(path, entry(32, 1 + jax.process_index()))
print("plan", lookup.plan_for(JOB, 256))
tuning.use_table()
print("plan", lookup.plan_for(JOB, 256))
"""
    paths = [tmp_path / f"{index}.json" for index in range(2)]
    processes = [launch("-c", script, p, i, MOE_JAX_TUNING=str(p)) for i, p in enumerate(paths)]
    for printed, logged in outputs_of(processes):
        plans = [line for line in printed.splitlines() if line.startswith("plan")]
        assert plans == [f"plan {JOB.heuristic(256)}", f"plan {plan_with(1)}"]
        assert "use_table() in every process" in logged


@pytest.mark.slow
@pytest.mark.parametrize("settings", [("off", ""), ("", "off")])
def test_the_first_host_says_whether_tables_are_off(settings):
    merge(lookup.SHIPPED, entry(32, 1))
    script = f"""{PREAMBLE}
import jax
from moe_jax._tuning import lookup
jax.distributed.initialize({free_address()!r}, 2, int(sys.argv[2]))
lookup.SHIPPED = path
lookup.use_table()
print("plan", lookup.plan_for(JOB, 256))
"""
    processes = [
        launch("-c", script, lookup.SHIPPED, index, MOE_JAX_TUNING=setting)
        for index, setting in enumerate(settings)
    ]
    for printed, _ in outputs_of(processes):
        assert f"plan {JOB.heuristic(256) if settings[0] else plan_with(1)}\n" in printed
