"""Checks MoE layers against the dense reference, then times them beside their baselines.

  python -m benchmarks.layer --experts=64 --top_k=8
  python -m benchmarks.layer --preset=olmoe,mixtral --tokens=1:8192:x2 --output=results.csv
  python -m benchmarks.layer --input_file=workloads.json

Most flags take lists, a,b,c, and ranges, start:end[:step], where a step of x2 doubles.
Exits with status 1 if a result is wrong, moe-jax fails to run, or nothing ran.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from benchmarks import (
    baselines,
    command,
    devices,
    method,
    output,
    runner,
    shapes,
    sweep,
    workload_file,
)
from benchmarks.command import Flags, UsageError
from benchmarks.entry import PARTS, Entry
from benchmarks.routings import BUILT_IN, Routing
from benchmarks.tactics import parse_picks
from benchmarks.workload import Workload
from moe_jax._parallel.dispatch import STRATEGIES
from moe_jax._tuning.plan import Plan

# On a CPU, `lax.ragged_dot` runs every row through every expert. This bounds one such call.
_CPU_FLOPS = 2e10
_MATMULS = [field.name for field in dataclasses.fields(Plan)]


def _define_entry_flags(values: Flags) -> None:
    """All that a workload file says instead."""
    shapes.define_flags(values)
    own: Any = {"flag_values": values}
    flags.DEFINE_string("tokens", None, "Default: 1,32,512,8192; fewer on a CPU.", **own)
    flags.DEFINE_string("routing", None, f"Of {', '.join(BUILT_IN)}. Default: uniform.", **own)
    flags.DEFINE_string("expert_distribution", None, "Route by a weight for each expert.", **own)
    flags.DEFINE_string("selected_experts", None, "Route by top_k ids a token, repeated.", **own)
    flags.DEFINE_bool("bias", False, "Give the experts biases.", **own)
    flags.DEFINE_bool("final_scale", True, "Multiply by routing weights.", **own)
    flags.DEFINE_string("part", "layer", f"What is timed, of {', '.join(PARTS)}.", **own)
    flags.DEFINE_bool("router", False, "Time the router too, and use the routing it gives.", **own)
    flags.DEFINE_string("rank", None, "Run only this rank's share: tp_rank · ep + ep_rank.", **own)
    flags.DEFINE_string("dispatch", "auto", f"With --ep, of auto, {', '.join(STRATEGIES)}.", **own)
    for name in _MATMULS:
        flags.DEFINE_string(f"{name}_tactic", "auto", "Indices, auto or all.", **own)


def _define_run_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    flags.DEFINE_string("input_file", None, "A TensorRT-LLM workload file, in JSON.", **own)
    text = "TensorRT-LLM's older numbers have Swiglu at 3, and its newer ones at 5."
    flags.DEFINE_enum("act_fn_numbering", "old", workload_file.NUMBERINGS, text, **own)
    runner.define_flags(values, default_baselines="ragged_dot, and tokamax unless training")


def _routings(options: Flags) -> list[Routing]:
    routings: list[Routing] = []
    if options.routing is not None:
        routings += map(Routing, sweep.names("routing", options.routing, BUILT_IN))
    if (text := options.expert_distribution) is not None:
        routings.append(Routing("weighted", tuple(sweep.numbers("expert_distribution", text))))
    if (text := options.selected_experts) is not None:
        ids = sweep.integers("selected_experts", text, least=0)
        routings.append(Routing("explicit", ids=tuple(ids)))
    if routings and options.router:
        raise UsageError("With --router, the router chooses the experts: give no routing.")
    return routings or [Routing("uniform")]


def _default_tokens(workload: Workload) -> Sequence[int]:
    if jax.default_backend() == "gpu":
        return shapes.TOKEN_COUNTS
    quick = [n for n in shapes.TOKEN_COUNTS if workload.flops(n) * workload.experts <= _CPU_FLOPS]
    return [n for n in quick if n <= 512] or [1]


def _entries_from_flags(options: Flags) -> list[Entry]:
    tokens = options.tokens is not None and sweep.integers("tokens", options.tokens)
    picks = {n: parse_picks(f"{n}_tactic", getattr(options, f"{n}_tactic")) for n in _MATMULS}
    axes: dict[str, Sequence[Any]] = {
        "routing": _routings(options),
        "part": sweep.names("part", options.part, PARTS),
        "dispatch": sweep.names("dispatch", options.dispatch, ["auto", *STRATEGIES]),
        "rank": [None] if options.rank is None else sweep.integers("rank", options.rank, least=0),
    }
    points = shapes.points(options, axes)
    sweep.require_size(len(points) * len(tokens or shapes.TOKEN_COUNTS))
    devices.start(options, max(p["ep"] * p["tp"] if p["rank"] is None else 1 for p in points))
    settings = {"has_bias": options.bias, "has_final_scale": options.final_scale}
    settings |= {"is_training": options.train, "seed": options.seed}

    def entry_at(point: dict[str, Any]) -> Entry:
        workload = shapes.workload_at(point, point["routing"], **settings)
        counts, name = tuple(tokens or _default_tokens(workload)), point["preset"] or ""
        place = {key: point[key] for key in ("ep", "tp", "rank", "dispatch")}
        return Entry(workload, counts, name, point["part"], options.router, picks, **place)

    return [entry_at(point) for point in points]


def _entries_from_file(options: Flags) -> list[Entry]:
    for name in command.parse([], None, _define_entry_flags)[0]:
        if options[name].present and name != "train":
            raise UsageError(f"--{name} cannot go with --input_file, which says what to run.")
    devices.start(options, 1)
    path, numbering = Path(options.input_file).expanduser(), options.act_fn_numbering
    return workload_file.read(path, numbering, is_training=options.train, seed=options.seed)


def main(argv: Sequence[str]) -> int:
    shared = method.define_flags, output.define_flags, devices.define_flags
    options, _ = command.parse(argv, __doc__, _define_entry_flags, _define_run_flags, *shared)
    sweeper = runner.Runner.of(options, baselines.default_names(options.train))
    entries = (_entries_from_flags if options.input_file is None else _entries_from_file)(options)
    sweeper.check(entries)
    table = runner.start_table(options, entries)
    if jax.default_backend() != "gpu":
        devices.say(
            "note:     no GPU found, so the default sizes are small and times are the host's"
        )
    for entry in entries:
        sweeper.run(entry, table)
    return table.exit_status(options.dry_run)


if __name__ == "__main__":
    command.run(main)
