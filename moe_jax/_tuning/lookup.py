"""Which table is in use, and the plan that a call gets. Nothing here times anything."""

import dataclasses
import functools
import itertools
import math
import os
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from moe_jax._backends.plans import Job, Plan
from moe_jax._base.context import warn_once
from moe_jax._tuning.table import Table, TableError
from pallas_kernels.contract import Choices, Form, Tactic

VARIABLE = "MOE_JAX_TUNING"
SHIPPED = Path(__file__).with_name("h100.json")
BUCKETS = (*range(1, 16), *(2**power for power in range(4, 14)))

type Tables = list[tuple[Path, Table]]  # In the order that they are tried.

_chosen: Tables | None = None  # By `use_table`.


def plan_for(job: Job, rows: int) -> Plan:
    """For `rows` (token, choice) pairs."""
    if job.batch_invariant or job.has_adapters:  # The tables know no such job.
        usual = plan_for(dataclasses.replace(job, batch_invariant=False, has_adapters=False), rows)
        return usual if job.allows(usual) else job.heuristic(rows)
    return _stored(job, rows) or job.heuristic(rows)


def tactic_for(like: Job, choices: Choices, rows: int) -> Tactic | None:
    """For a matmul on its own: the tactic of one of the same shape, in a layer that was tuned.

    That layer has the back end, device, weights and pass of `like`.
    """
    _, inputs, outputs = choices.shape
    role = dataclasses.replace(choices, is_training=like.is_training)
    for _, table in _tables():
        for sizes in table.layers_with(inputs, outputs):
            job = dataclasses.replace(like, **sizes)
            for name, own in job.matmuls.items():
                if dataclasses.replace(own, matrices=1) == role and (plan := _stored(job, rows)):
                    tactic = plan.tactics[name]
                    if own.matrices > 1:  # Their tiles lie side by side.
                        return choices.tactic(tactic.form, tactic.tile_columns * own.matrices)
                    return tactic
    return None


def _stored(job: Job, rows: int) -> Plan | None:
    """None if no entry suits, or if the heuristic won."""
    tokens = math.ceil(rows / job.top_k)
    counts = tokens, next((bucket for bucket in BUCKETS if bucket >= tokens), BUCKETS[-1])
    for (path, table), count in itertools.product(_tables(), counts):
        try:
            plan = table.find(job, count)
        except KeyError:
            continue
        except TableError as error:
            warn_once(f"moe_jax is ignoring part of {path}: {error}. Tune again to replace it.")
            continue
        if plan is None or count <= tokens or _suits_fewer(plan, job, rows, count * job.top_k):
            return plan
    return None


def _suits_fewer(plan: Plan, job: Job, rows: int, tuned_rows: int) -> bool:
    """A tile's height suits one load: fewer rows could leave it half empty, or just spill over."""

    def cut(rows: int) -> tuple[Form, int]:
        form = job.heuristic(rows).form
        return form, math.ceil(rows / job.experts / form.tile_rows)

    form, tiles = cut(rows)
    return plan.form == form or (form, tiles) == cut(tuned_rows)


def _tables() -> Tables:
    return _automatic() if _chosen is None else _chosen


def default_path() -> Path:
    """The file that `MOE_JAX_TUNING` names, or else the one in the user's cache folder."""
    if (setting := os.environ.get(VARIABLE)) and not _is_off():
        return Path(os.path.expanduser(setting))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "moe_jax", "tuning.json")


def use_table(path: str | os.PathLike[str] | None = None) -> None:
    """Reads a table, by default the usual one, for every later call. It clears JAX's caches.

    In a job of several processes, all must call this, outside `jit`. They then all follow process
    0's file and `MOE_JAX_TUNING`: programs with different tactics must not meet in a collective.
    """
    global _chosen
    path = default_path() if path is None else Path(path).expanduser()
    is_off = _is_off()
    table = _read_or_warn(path) if jax.process_index() == 0 and not is_off else Table()
    if jax.process_count() > 1:
        data = np.frombuffer(table.encode(), np.uint8)
        size, is_off = multihost_utils.broadcast_one_to_all(np.array([data.size, is_off], np.int32))
        data = multihost_utils.broadcast_one_to_all(np.resize(data, size))
        table = Table.parse(data.astype(np.uint8).tobytes())
    _chosen = [] if is_off else [(path, table), _shipped(SHIPPED)]
    jax.clear_caches()  # What has been traced holds the old tactics.


def _is_off() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("off", "0", "false", "no")


def _automatic() -> Tables:
    is_named = bool(os.environ.get(VARIABLE))
    return [] if _is_off() else [_users(default_path(), is_named), _shipped(SHIPPED)]


@functools.cache  # One read, so that every trace in a process agrees.
def _users(path: Path, is_named: bool) -> tuple[Path, Table]:
    if not (is_named or os.path.exists(path)):
        return path, Table()
    if jax.process_count() > 1:
        warn_once(
            f"moe_jax is ignoring {path}, since other hosts may not have the same file. "
            "Call moe_jax.tuning.use_table() in every process to share it."
        )
        return path, Table()
    return path, _read_or_warn(path)


@functools.cache
def _shipped(path: Path) -> tuple[Path, Table]:
    return path, _read_or_warn(path)


def _read_or_warn(path: Path) -> Table:
    try:
        return Table.read(path)
    except (OSError, TableError) as error:
        reason = getattr(error, "strerror", None) or error
        warn_once(f"moe_jax is ignoring the tuning table {path}: {reason}.")
        return Table()
