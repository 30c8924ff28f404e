"""Which table is in use, and the plan that a call gets. Nothing here times anything."""

import functools
import itertools
import math
import os
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from moe_jax._tuning.plan import Job, Plan
from moe_jax._tuning.table import Table, TableError
from moe_jax._warnings import warn_once

VARIABLE = "MOE_JAX_TUNING"
SHIPPED = Path(__file__).with_name("h100.json")
BUCKETS = (*range(1, 16), *(2**power for power in range(4, 14)))

_chosen: tuple[Path, Table] | None = None  # By `use_table`.


def plan_for(job: Job, rows: int) -> Plan:
    """For `rows` (token, choice) pairs."""
    setting, tokens = os.environ.get(VARIABLE, ""), math.ceil(rows / job.top_k)
    tables = [_chosen or _automatic(setting, default_path())]
    if not _is_off(setting):
        tables.append(_shipped(SHIPPED))
    counts = tokens, next((bucket for bucket in BUCKETS if bucket >= tokens), tokens)
    for (path, table), count in itertools.product(tables, counts):
        try:
            return table.find(job, count) or job.heuristic(rows)
        except KeyError:
            continue
        except TableError as error:
            warn_once(f"moe_jax is ignoring part of {path}: {error}. Tune again to replace it.")
            break
    return job.heuristic(rows)


def default_path() -> Path:
    """The file that `MOE_JAX_TUNING` names, or else the one in the user's cache folder."""
    setting = os.environ.get(VARIABLE, "")
    if setting and not _is_off(setting):
        return Path(os.path.expanduser(setting))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "moe_jax", "tuning.json")


def use_table(path: str | os.PathLike[str] | None = None) -> None:
    """Reads a table, by default the usual one, for every later call. It clears JAX's caches.

    In a job of several processes, all must call this, outside `jit`. They then all use what
    process 0 read, since programs with different tactics must not meet in a collective.
    """
    global _chosen
    path = default_path() if path is None else Path(path).expanduser()
    is_wanted = jax.process_index() == 0 and not _is_off(os.environ.get(VARIABLE, ""))
    table = _read_or_warn(path) if is_wanted else Table()
    if jax.process_count() > 1:
        data = np.frombuffer(table.encode(), np.uint8)
        size = int(multihost_utils.broadcast_one_to_all(np.int32(data.size)))
        data = multihost_utils.broadcast_one_to_all(np.resize(data, size))
        table = Table.parse(data.astype(np.uint8).tobytes())
    _chosen = path, table
    jax.clear_caches()  # What has been traced holds the old tactics.


def _is_off(setting: str) -> bool:
    return setting.strip().lower() in ("off", "0", "false", "no")


@functools.cache  # One read, so that every trace in a process agrees.
def _automatic(setting: str, path: Path) -> tuple[Path, Table]:
    if _is_off(setting) or not (setting or os.path.exists(path)):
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
