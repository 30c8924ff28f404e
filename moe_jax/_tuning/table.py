"""The file that tuned plans are kept in. docs/tuning.md gives its format."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from moe_jax._backends.plans import Job, Plan
from moe_jax._base.context import warn_once

VERSION = 1
MAX_BYTES = 2**26
_SIZES = "top_k", "hidden", "intermediate", "up_matrices"
_JOB_FIELDS = "backend", "device", "weights", "experts", *_SIZES, "is_training"

type Entry = dict[str, Any]


class TableError(ValueError):
    """A table, or one of its entries, cannot be used."""


class CorruptTableError(TableError):
    """No release could read it."""


def _key_of(job: Job, tokens: int) -> dict[str, Any]:
    return {name: getattr(job, name) for name in _JOB_FIELDS} | {"tokens": tokens}


def _as_text(key: Any) -> str:
    return json.dumps(key, sort_keys=True)


@dataclasses.dataclass(frozen=True)
class Table:
    """Entries stay as they were read until they are asked for, so a bad one harms no other."""

    entries: Mapping[str, Entry] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, data: bytes) -> "Table":
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise CorruptTableError(f"it is not valid JSON ({error})") from error
        fields = document if isinstance(document, dict) else {}
        version, entries = fields.get("moe_jax_tuning_version"), fields.get("entries")
        if isinstance(version, int) and version > VERSION:
            raise TableError(f"its version is {version}, and this moe-jax reads up to {VERSION}")
        if version != VERSION or not isinstance(entries, list):
            raise TableError("it is JSON, but not a tuning table")
        keys = (entry.get("key", entry) if isinstance(entry, dict) else entry for entry in entries)
        return cls(dict(zip(map(_as_text, keys), entries, strict=True)))

    @classmethod
    def read(cls, path: Path) -> "Table":
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise TableError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return cls.parse(data)

    def encode(self) -> bytes:
        """With an entry to a line, for diffs and for salvage by hand."""
        lines = ",\n".join(map(json.dumps, self.entries.values()))
        return f'{{"moe_jax_tuning_version": {VERSION}, "entries": [\n{lines}\n]}}\n'.encode()

    def find(self, job: Job, tokens: int) -> Plan | None:
        """None if the heuristic won. Raises `KeyError` if there is no entry."""
        entry = self.entries[_as_text(_key_of(job, tokens))]
        try:
            if (tactics := entry["tactics"]) is None:
                return None
            tactic_type = job.choices.tactic_type
            plan = Plan(**{name: tactic_type(**fields) for name, fields in tactics.items()})
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise TableError("an entry is damaged") from error
        values = (value for fields in tactics.values() for value in fields.values())
        if not (all(isinstance(value, int) for value in values) and job.allows(plan)):
            raise TableError("an entry has a tactic that these kernels do not list")
        return plan

    def layers_with(self, *widths: int) -> list[dict[str, Any]]:
        """The sizes, as `Job` names them, of each layer whose H and I are these two."""
        found = []
        for key in map(json.loads, self.entries):
            sizes: Any = {name: key.get(name) for name in _SIZES} if isinstance(key, dict) else {}
            is_sound = sizes and all(type(size) is int and size > 0 for size in sizes.values())
            fits = is_sound and sorted([sizes["hidden"], sizes["intermediate"]]) == sorted(widths)
            if fits and sizes not in found:
                found.append(sizes)
        return found

    def has(self, job: Job, tokens: int) -> bool:
        try:
            self.find(job, tokens)
        except (KeyError, TableError):
            return False
        return True


def entry_for(job: Job, tokens: int, plan: Plan | None, **notes: Any) -> Entry:
    tactics = plan and {name: dataclasses.asdict(t) for name, t in plan.tactics.items()}
    return {"key": _key_of(job, tokens), "tactics": tactics, **notes}


def merge(path: Path, *entries: Entry) -> Table:
    """Adds to the file, which it creates if need be, and returns all that is in it."""
    path = path.resolve()  # Or renaming would replace a link, rather than its target.
    path.parent.mkdir(parents=True, exist_ok=True)
    # Both get overwritten, so their names must be ones that no user would give a file.
    lock, draft = (path.with_name(f".{path.name}.moe_jax.{use}") for use in ("lock", "draft"))
    added = {_as_text(entry["key"]): entry for entry in entries}
    with FileLock(lock, mode=0o666):  # Whoever tunes first must not shut the others out.
        draft.unlink(missing_ok=True)  # A killed tuner leaves one.
        try:
            with draft.open("xb") as file:
                if path.exists():
                    _copy_access_rights(path, draft)
                table = Table({**_read_for_writing(path).entries, **added})
                file.write(table.encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return table


def _copy_access_rights(path: Path, draft: Path) -> None:
    if not (path.is_file() and os.access(path, os.W_OK)):  # Renaming would not ask.
        raise TableError(f"Cannot add to {path}: it is not a writable file. Name another file.")
    status = path.stat()
    owner = status.st_uid if os.geteuid() == 0 else -1  # Only root may give a file away.
    try:
        os.chown(draft, owner, status.st_gid)
    except OSError as error:
        raise TableError(
            f"Cannot add to {path} and keep its owner and group: {error.strerror}. "
            "Name another file."
        ) from error
    shutil.copystat(path, draft)


def _read_for_writing(path: Path) -> Table:
    try:
        return Table.read(path)
    except FileNotFoundError:
        return Table()
    except CorruptTableError as error:
        handle, backup = tempfile.mkstemp(".corrupt", f"{path.name}.", path.parent)
        os.close(handle)
        path.replace(backup)
        warn_once(f"moe_jax moved the tuning table {path} to {backup}: {error}.")
        return Table()
    except TableError as error:
        raise TableError(f"Cannot add to {path}: {error}. Name another file.") from error
