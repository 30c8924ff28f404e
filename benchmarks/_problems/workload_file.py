"""Reads the workload files of TensorRT-LLM's MoE micro-benchmark."""

import dataclasses
import difflib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import _values as values
from benchmarks._problems.layer import PARTS, Entry, Workload
from benchmarks._problems.problem import DTYPES
from benchmarks._problems.routings import BUILT_IN, UNIFORM, Routing
from benchmarks._values import UsageError, plain, whole
from moe_jax._benchmarking.instruments import ACTIVATIONS, MAX_EXPERTS, MAX_ROWS

MAX_BYTES = 2**26
_COMMON = "gelu", "relu", "silu", "swiglu", "geglu", "clamped_swiglu", "relu2"
NUMBERINGS = {
    "old": dict(enumerate([*_COMMON, "identity"])),
    "new": dict(enumerate(["identity", *_COMMON], start=1)),
}
_ACTIVATIONS = {name: name for name in ACTIVATIONS} | {"swiglubias": "clamped_swiglu"}
_ALL_DTYPES = "float,half,bf16,fp8,int8,int4,fp4,wfp4afp8"
# TensorRT-LLM's int4 and fp8 are not those of `--dtype`.
_DTYPES = DTYPES | {"int4": "int4_per_output", "fp8": "fp8_static"}
_DTYPES |= {"int4_grouped": "int4", "fp8_per_row": "fp8"}
# What TensorRT-LLM times and moe-jax does not.
_DIFFERENCES = {
    "int8": "has float16 tokens",
    "int4_per_output": "has float16 tokens",
    "fp8_static": "starts from fp8 tokens",
    "nvfp4": "has fp4 activations",
    "mxfp4_fp8": "has static activation scales",
}
_RENAMED = {"routing_values": "selected_experts", "routing_distribution": "expert_distribution"}
_KEYS = (
    *("num_experts", "k", "hidden_size", "inter_size", "num_tokens", "act_fn", "dtypes"),
    *("tp_size", "ep_size", "world_rank", "bias", "do_final_scale", "gemm_to_profile"),
    *("tactic_id", "tactic_id1", "tactic_id2", "routing_name", *_RENAMED.values()),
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
    for index, pairs in enumerate(items):
        entries += _entries(_Item(pairs, index, path), routings, numbering, settings)
        values.require_size(len(entries))
    return entries


class _Item:
    """One object of the file. A null counts as a missing key."""

    def __init__(self, pairs: Any, index: int, path: Path) -> None:
        self.index, self.where, found = index, f"{path}, entry {index}", dict[str, Any]()
        if not isinstance(pairs, tuple):
            raise UsageError(f"{self.where} must be an object.")
        for given, value in pairs:
            if (key := plain(given)) in _RENAMED:
                raise UsageError(f"{self.where}, key {key!r}, is obsolete. Use {_RENAMED[key]!r}.")
            if key not in _KEYS:
                hint = "".join(f" Is it {n!r}?" for n in difflib.get_close_matches(key, _KEYS, 1))
                values.warn(f"{self.where}: ignoring the unknown key {given!r}.{hint}")
            elif key in found and found[key] != value:
                raise UsageError(f"{self.where}, key {key!r}, is given twice.")
            else:
                found[key] = value
        self.given = {key: value for key, value in found.items() if value is not None}

    def get(self, key: str, parse: values.Parser, default: Any = None) -> Any:
        if (value := self.given.get(key, default)) is None:
            raise UsageError(f"{self.where}, key {key!r}, is missing.")
        return values.checked(f"{self.where}, key {key!r},", parse, value)


def _entries(
    item: _Item, routings: dict[str, Routing], numbering: str, settings: Any
) -> Iterator[Entry]:
    experts = item.get("num_experts", whole(1, MAX_EXPERTS))
    top_k = item.get("k", whole(1, experts))
    hidden, inter = (item.get(key, whole(1, 2**30)) for key in ("hidden_size", "inter_size"))
    tokens = item.get("num_tokens", whole(1, MAX_ROWS // top_k))
    ep, tp = (
        item.get("ep_size", _divisor_of(experts), 1),
        item.get("tp_size", _divisor_of(inter), 1),
    )
    rank = item.get("world_rank", whole(0, ep * tp - 1), 0)
    activation = item.get("act_fn", functools.partial(_activation, numbering))
    picks = {
        name: item.get(key if key in item.given else "tactic_id", values.picks, "auto")
        for name, key in (("up", "tactic_id1"), ("down", "tactic_id2"))
    }
    routing = _routing(item, routings, experts, top_k)
    if (part := PARTS[item.get("gemm_to_profile", whole(1, 3), 3) - 1]) != "layer":
        routing, picks = UNIFORM, {part: picks[part]}
    settings = settings | {
        "has_bias": item.get("bias", values.switch, False),
        "has_final_scale": item.get("do_final_scale", values.switch, True),
    }
    search = "times every tactic for auto" * any("auto" in each for each in picks.values())
    for dtype in item.get("dtypes", values.words(_DTYPES), _ALL_DTYPES):
        workload = Workload(experts, top_k, hidden, inter, activation, dtype, routing, **settings)
        entry = Entry(workload, (tokens,), f"entry {item.index}", part, False, picks, ep, tp, rank)
        note = " and ".join(filter(None, [_DIFFERENCES.get(dtype), search]))
        yield dataclasses.replace(entry, note=note and f"unlike TensorRT-LLM, which {note}")


def _routing(item: _Item, known: dict[str, Routing], experts: int, top_k: int) -> Routing:
    """Adds it to `known` under its name."""
    key = "expert_distribution" if "expert_distribution" in item.given else "selected_experts"

    def new_name(value: Any) -> str:
        if not isinstance(value, str) or value in known:
            raise values.refusal("text that names no other routing", value)
        return value

    def parse(value: Any) -> Routing:
        if key == "expert_distribution" and "selected_experts" in item.given:
            raise ValueError("cannot go with 'selected_experts'")
        if isinstance(value, str):
            in_any_case = {each: Routing(each) for each in BUILT_IN}
            in_any_case |= {plain(each): found for each, found in known.items()}
            routing = known.get(value) or values.word(in_any_case)(value)
        elif key == "selected_experts":
            routing = Routing(name, ids=values.several(whole(0))(value))
        else:
            routing = Routing(name, weights=values.several(values.number(0))(value))
        return routing.fitting(experts, top_k)

    name = item.get("routing_name", new_name, f"config_{item.index}")
    known[name] = item.get(key, parse, "balanced")
    return known[name]


def _activation(numbering: str, value: Any) -> str:
    if isinstance(value, str) and not value.strip().isdecimal():
        return values.word(_ACTIVATIONS)(value)
    names = NUMBERINGS[numbering]
    try:
        return names[whole(min(names), max(names))(value)]
    except ValueError as error:
        raise ValueError(f"{error}, with --act_fn_numbering={numbering}") from None


def _divisor_of(size: int) -> values.Parser:
    """A split that only cuts a format's blocks is that row's fault, and not the file's."""

    def parse(value: Any) -> int:
        if size % (parts := whole(1, size)(value)):
            raise values.refusal(f"a divisor of {size}", value)
        return parts

    return parse
