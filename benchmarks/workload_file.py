"""Reads the workload files of TensorRT-LLM's MoE micro-benchmark."""

import contextlib
import dataclasses
import difflib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import sweep
from benchmarks.command import UsageError
from benchmarks.entry import PARTS, Entry
from benchmarks.routings import BUILT_IN, Routing
from benchmarks.tactics import Pick
from benchmarks.workload import ACTIVATIONS, DTYPES, Workload
from moe_jax import _checks

MAX_BYTES = 2**26
_COMMON = "gelu", "relu", "silu", "swiglu", "geglu", "clamped_swiglu", "relu2"
NUMBERINGS = {
    "old": dict(enumerate([*_COMMON, "identity"])),
    "new": dict(enumerate(["identity", *_COMMON], start=1)),
}
_ALL_DTYPES = "float", "half", "bf16", "fp8", "int8", "int4", "fp4", "wfp4afp8"
# TensorRT-LLM's int4 and fp8 are not those of `--dtype`.
_DTYPES = DTYPES | {"int4": "int4_per_output", "fp8": "fp8_static"}
_DTYPES |= {"int4_grouped": "int4", "fp8_per_row": "fp8"}
# What TensorRT-LLM times and moe-jax cannot.
_DIFFERENCES = {
    "int8": "has float16 tokens",
    "int4_per_output": "has float16 tokens",
    "fp8_static": "starts from fp8 tokens",
    "nvfp4": "has fp4 activations",
    "mxfp4_fp8": "has static activation scales",
}
_RENAMED = {"routing_values": "selected_experts", "routing_distribution": "expert_distribution"}
_SIZES = "num_experts", "k", "hidden_size", "inter_size"
_KEYS = (
    *(*_SIZES, "num_tokens", "act_fn", "tp_size", "ep_size", "world_rank", "bias"),
    *("do_final_scale", "gemm_to_profile", "dtypes", "tactic_id", "tactic_id1", "tactic_id2"),
    *("selected_experts", "expert_distribution", "routing_name"),
)


def read(path: Path, numbering: str = "old", **settings: Any) -> list[Entry]:
    """An entry for each dtype of each of the file's. `settings` go to every `Workload`."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MiB.")
    try:  # Given bytes, `json` finds their encoding. Objects become tuples, to keep repeated keys.
        items = json.loads(data, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(items, list) or not items:
        raise UsageError(f"{path} must hold an array of one or more objects.")
    routings, entries = {name: Routing(name) for name in ("uniform", "balanced")}, list[Entry]()
    for index, item in enumerate(items):
        fields = _Fields.of(item, f"{path}, entry {index}")
        entries += _entries(fields, index, routings, numbering, settings)
        sweep.require_size(len(entries))
    return entries


@dataclasses.dataclass(frozen=True)
class _Fields:
    values: dict[str, Any]
    where: str

    @classmethod
    def of(cls, pairs: Any, where: str) -> "_Fields":
        if not isinstance(pairs, tuple):
            raise UsageError(f"{where} must be an object.")
        values: dict[str, Any] = {}
        for given, value in pairs:
            if (key := _plain(given)) in _RENAMED:
                raise UsageError(f"{where}, key {key!r}: it is obsolete. Use {_RENAMED[key]!r}.")
            if key not in _KEYS:
                hint = "".join(f" Is it {n!r}?" for n in difflib.get_close_matches(key, _KEYS, 1))
                print(
                    f"Warning: {where}: ignoring the unknown key {given!r}.{hint}", file=sys.stderr
                )
            elif key in values and values[key] != value:
                raise UsageError(f"{where}, key {key!r}: it is given twice.")
            else:
                values[key] = value
        return cls({key: value for key, value in values.items() if value is not None}, where)

    @contextlib.contextmanager
    def at(self, key: str, default: Any = None) -> Iterator[Any]:
        """Gives the key's value, and blames it for any error."""
        try:
            if (value := self.values.get(key, default)) is None:
                raise ValueError("it is missing")
            yield value
        except (ValueError, OverflowError) as error:
            raise UsageError(f"{self.where}, key {key!r}: {str(error).rstrip('.')}.") from error

    def integer(self, key: str, least: int = 1, most: int = 2**30, default: Any = None) -> int:
        with self.at(key, default) as value:
            return _integer(value, least, most)

    def flag(self, key: str, default: bool) -> bool:
        with self.at(key, default) as value:
            return value if isinstance(value, bool) else bool(_integer(value, 0, 1))


def _entries(
    fields: _Fields, index: int, routings: dict[str, Routing], numbering: str, settings: Any
) -> Iterator[Entry]:
    experts = fields.integer("num_experts", most=_checks.MAX_EXPERTS)
    top_k = fields.integer("k", most=experts)
    sizes = experts, top_k, fields.integer("hidden_size"), fields.integer("inter_size")
    tokens = fields.integer("num_tokens", most=_checks.MAX_ROWS // top_k)
    ep = fields.integer("ep_size", most=experts, default=1)
    tp = fields.integer("tp_size", most=sizes[3], default=1)
    with fields.at("act_fn") as value:
        activation = _activation(value, numbering)
    with fields.at("dtypes", list(_ALL_DTYPES)) as value:
        dtypes = {_DTYPES[_name(item, _DTYPES)]: None for item in _as_list(value)}
    picks = {}
    for name, key in ("up", "tactic_id1"), ("down", "tactic_id2"):
        with fields.at(key if key in fields.values else "tactic_id", "auto") as value:
            picks[name] = tuple(dict.fromkeys(map(_pick, _as_list(value))))
    routing = _routing(fields, index, routings, experts, top_k)
    part = PARTS[fields.integer("gemm_to_profile", most=3, default=3) - 1]
    if part != "layer":
        routing, picks = Routing("uniform"), {part: picks[part]}
    search = "times every tactic for auto" * any("auto" in each for each in picks.values())
    settings = settings | {
        "activation_name": activation,
        "routing": routing,
        "has_bias": fields.flag("bias", False),
        "has_final_scale": fields.flag("do_final_scale", True),
    }
    rank = fields.integer("world_rank", least=0, most=ep * tp - 1, default=0)

    def entry_in(dtype: str) -> Entry:
        workload = Workload.of(*sizes, dtype=dtype, **settings)
        entry = Entry(workload, (tokens,), f"entry {index}", part, False, picks, ep, tp, rank)
        note = " and ".join(filter(None, [_DIFFERENCES.get(dtype), search]))
        return dataclasses.replace(entry, note=note and f"unlike TensorRT-LLM, which {note}")

    # A split that only cuts a format's blocks is that row's fault, and not the file's.
    with fields.at("ep_size" if experts % ep else "tp_size", 1):
        entry_in("bf16").check_split()
    return map(entry_in, dtypes)


def _routing(
    fields: _Fields, index: int, known: dict[str, Routing], experts: int, top_k: int
) -> Routing:
    """Adds it to `known` under its name."""
    is_explicit = "expert_distribution" not in fields.values
    with fields.at("routing_name", f"config_{index}") as name:
        if not isinstance(name, str):
            raise ValueError(f"it must be text, not {name!r}")
        if name in known:
            raise ValueError(f"{name!r} already names a routing")
    with fields.at(
        "selected_experts" if is_explicit else "expert_distribution", "balanced"
    ) as given:
        if not is_explicit and "selected_experts" in fields.values:
            raise ValueError("it cannot go with 'selected_experts'")
        if isinstance(given, str):
            in_any_case = {each: Routing(each) for each in BUILT_IN}
            in_any_case |= {_plain(each): found for each, found in known.items()}
            routing = known.get(given) or in_any_case[_name(given, in_any_case)]
        elif is_explicit:
            routing = Routing(name, ids=tuple(_integer(i, 0, experts - 1) for i in _as_list(given)))
        else:
            routing = Routing(name, weights=tuple(map(_weight, _as_list(given))))
        routing.check(experts, top_k)
    known[name] = routing
    return routing


def _activation(value: Any, numbering: str) -> str:
    if isinstance(value, str) and not value.strip().isdecimal():
        return "clamped_swiglu" if _plain(value) == "swiglubias" else _name(value, ACTIVATIONS)
    names, number = NUMBERINGS[numbering], _integer(value, 0, 2**30)
    if number not in names:
        span = f"{min(names)} to {max(names)}"
        raise ValueError(f"it is {number}, but --act_fn_numbering={numbering} runs from {span}")
    return names[number]


def _pick(value: Any) -> Pick:
    if isinstance(value, str) and not value.strip().lstrip("-").isdecimal():
        return _name(value, ("auto", "all"))
    return "auto" if (index := _integer(value, -1, 2**30)) == -1 else index


def _integer(value: Any, least: int, most: int) -> int:
    number = _number(value)
    if number is None or not (least <= number <= most and number.is_integer()):
        raise ValueError(f"it must be a whole number from {least} to {most}, not {_shown(value)}")
    return int(number)


def _weight(value: Any) -> float:
    if (number := _number(value)) is None:
        raise ValueError(f"{_shown(value)} is not a number")
    return number


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return None if isinstance(value, bool) else float(value)
    return None


def _name(value: Any, options: Any) -> str:
    if not isinstance(value, str) or _plain(value) not in options:
        raise ValueError(f"{_shown(value)} is not one of {', '.join(options)}")
    return _plain(value)


def _as_list(value: Any) -> Sequence[Any]:
    if value == []:
        raise ValueError("the list is empty")
    return value if isinstance(value, list) else [value]


def _plain(text: str) -> str:
    return text.strip().casefold()


def _shown(value: Any) -> str:
    return "an object" if isinstance(value, tuple) else json.dumps(value, ensure_ascii=False)[:40]
