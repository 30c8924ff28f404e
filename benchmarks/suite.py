"""Times a table of layers: the standard ones, training steps, serving, or a sweep of tokens.

  python -m benchmarks.suite --output=results.csv
  python -m benchmarks.suite --table=training --jobs=16 --breakdown
  python -m benchmarks.suite --table=serving --jobs=16 --output=serving.csv
  python -m benchmarks.suite --table=sweep --jobs=16 --output=sweep.csv

It needs a GPU with 80 GB of memory. The default baselines of the standard layers are those of
tokamax, pytorch and humming that suit each, and serving has humming. One that is not installed
gets a `not_run` row.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks import _values as values
from benchmarks._flags import Flag, Options, parse_flags, run_command
from benchmarks._problems import devices
from benchmarks._problems.layer import Entry, Module, Workload
from benchmarks._problems.layer_flags import PRESETS, TOKEN_COUNTS
from benchmarks._problems.routings import Routing
from benchmarks._running import layer

_PLAIN = "olmoe", "qwen3-30b", "mixtral"
_COLUMNS = "name", "tokens", "µs", "scaled µs", "of limit"
_BLOCKS = 6  # Of a decode step.
# Four steps to each doubling.
_FINE_TOKENS = 1, 2, 3, 4, *(n << shift for shift in range(11) for n in (5, 6, 7, 8))
_SWEPT_ROUTINGS = Routing("uniform"), Routing("real")


@dataclasses.dataclass(frozen=True)
class Layer:
    preset: str
    dtype: str = "bfloat16"
    tokens: tuple[int, ...] = TOKEN_COUNTS
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of its `Workload`.

    def entry(self, name: str, options: Options) -> Entry:
        shape = *PRESETS[self.preset][:4], "swiglu"  # The activation that every peer has.
        workload = Workload(*shape, self.dtype, seed=options.seed)
        workload = dataclasses.replace(workload, **self.settings)
        return Entry(workload, options.tokens or self.tokens, name)

    @property
    def peers(self) -> tuple[str, ...]:
        if self.dtype != "bfloat16":
            return ("humming",)
        # On an H100, tokamax 0.0.17's weight gradients are wrong.
        return ("pytorch",) if self.settings.get("is_training") else ("tokamax", "pytorch")


def _training(
    preset: str = "olmoe", dtype: str = "bfloat16", tokens: int = 8192, **settings: Any
) -> Layer:
    return Layer(preset, dtype, (tokens,), {"is_training": True, **settings})


def _decode(preset: str, dtype: str, tokens: int = 1, scan: bool = False) -> Layer:
    return Layer(preset, dtype, (tokens,), {"module": Module(blocks=_BLOCKS, scan=scan)})


STANDARD = {
    **{preset: Layer(preset) for preset in _PLAIN},
    **{f"{preset}-train": _training(preset) for preset in _PLAIN},
    "qwen3-30b-fp8": Layer("qwen3-30b", "fp8_block"),
    "deepseek-v3-fp8": Layer("deepseek-v3", "fp8_block"),
    "gpt-oss-20b-mxfp4": Layer("gpt-oss-20b", "mxfp4"),
}
STEPS = {
    "step": _training(module=Module()),
    "fp32-params": _training(module=Module(param_dtype="float32")),
    "fp32-params-2048": _training(tokens=2048, module=Module(param_dtype="float32")),
    "micro-batches": _training(module=Module(param_dtype="float32", micro_batches=4)),
    "biases": _training(has_bias=True, module=Module()),
    "shared-expert": _training(module=Module(shared=PRESETS["olmoe"][3])),
    "fp32": _training(dtype="float32", module=Module()),
    "lora": _training(module=Module(lora_rank=16)),
    "mxfp4-lora": _training(dtype="mxfp4", module=Module(lora_rank=16)),
    "mxfp4-lora-1024": _training(dtype="mxfp4", tokens=1024, module=Module(lora_rank=16)),
    "mxfp4-experts": _training(dtype="mxfp4"),
    "mxfp4-experts-1024": _training(dtype="mxfp4", tokens=1024),
}
SHAPES = {
    f"{preset}-train{suffix}": _training(preset, compute_format=form)
    for preset in (*_PLAIN, "deepseek-rank", "qwen3-next")
    for suffix, form in {"": "", "-fp8": "fp8_block"}.items()
}
DECODE = {
    "decode-olmoe": _decode("olmoe", "bfloat16"),
    "decode-qwen3-30b": _decode("qwen3-30b", "fp8_block"),
    "decode-qwen3-30b-scan": _decode("qwen3-30b", "fp8_block", scan=True),
    "decode-qwen3-30b-8": _decode("qwen3-30b", "fp8_block", tokens=8),
    "decode-gpt-oss-20b": _decode("gpt-oss-20b", "mxfp4"),
    "decode-shared-expert": Layer(
        "deepseek-v3",
        "fp8_block",
        (1,),
        {"experts": 16, "module": Module(shared=2048, shared_format="fp8_block", blocks=_BLOCKS)},
    ),
}
BATCHES = {
    "gpt-oss-20b-mxfp4+fp8": Layer("gpt-oss-20b", "mxfp4+fp8", (512, 8192)),
    "kimi-rank-int4+fp8": Layer("kimi-rank", "int4+fp8", (1024,)),
    "kimi-rank-int4": Layer("kimi-rank", "int4", (768, 1024)),
    "qwen3-next": Layer("qwen3-next", tokens=(6656, 8192)),
    "qwen3-30b-fp8-per-row": Layer("qwen3-30b", "fp8", (8192,)),
}
SWEPT = {name: each for name, each in (STANDARD | BATCHES).items() if not each.settings}


def _standard_sections(names: Sequence[str], options: Options) -> list[layer.Section]:
    return [
        layer.alone(each.entry(each.preset, options), layer.baselines(options, each.peers))
        for each in map(STANDARD.__getitem__, names)
    ]


def _training_sections(names: Sequence[str], options: Options) -> list[layer.Section]:
    if layer.baselines(options, ()):
        raise values.UsageError("The training table has no baselines.")

    def section(heading: str, rows: dict[str, Layer], ratio: str, bases: Any) -> layer.Section:
        chosen = [name for name in rows if name in names]
        return layer.Section(
            f"layer:    {heading}",
            [rows[name].entry(name, options) for name in chosen],
            shown=(*_COLUMNS, ratio, "peak MB", "error"),
            bases={i: chosen.index(bases[n]) for i, n in enumerate(chosen) if bases[n] in chosen},
        )

    return [
        section("a training step of olmoe", STEPS, "steps", dict.fromkeys(STEPS, "step")),
        section(
            "apply_experts with all its gradients, in bfloat16 and computed in fp8_block",
            SHAPES,
            "speed-up",
            {name: name.removesuffix("-fp8") for name in SHAPES},
        ),
    ]


def _serving_sections(names: Sequence[str], options: Options) -> list[layer.Section]:
    def entries(rows: dict[str, Layer]) -> list[Entry]:
        return [each.entry(name, options) for name, each in rows.items() if name in names]

    last = "of limit", "error", "back end"
    return [
        layer.Section(
            f"layer:    a decode step: the whole module, for each of {_BLOCKS} blocks in a row",
            entries(DECODE),
            shown=("name", "format", "tokens", "µs", "launches", "limit µs", *last),
        ),
        layer.Section(
            "layer:    apply_experts, forward",
            entries(BATCHES),
            layer.baselines(options, ("humming",)),
            ("name", "tokens", "implementation", "µs", "scaled µs", *last),
        ),
    ]


def _sweep_sections(names: Sequence[str], options: Options) -> list[layer.Section]:
    def section(name: str) -> layer.Section:
        # A count's routings are neighbours, so that one compiled program serves them all.
        entry = SWEPT[name].entry(name, options)
        entries = [
            Entry(dataclasses.replace(entry.workload, routing=routing), (tokens,), name)
            for tokens in options.tokens or _FINE_TOKENS
            for routing in _SWEPT_ROUTINGS
        ]
        shown = "tokens", "routing", "implementation", *_COLUMNS[2:], "error"
        return layer.Section(f"layer:    {name}", entries, layer.baselines(options, ()), shown)

    return list(map(section, names))


class Table(NamedTuple):
    rows: dict[str, Layer]
    make_sections: Callable[[Sequence[str], Options], list[layer.Section]]


TABLES = {
    "standard": Table(STANDARD, _standard_sections),
    "training": Table(STEPS | SHAPES, _training_sections),
    "serving": Table(DECODE | BATCHES, _serving_sections),
    "sweep": Table(SWEPT, _sweep_sections),
}
FLAGS = {
    "table": Flag("standard", f"Of {', '.join(TABLES)}.", values.word(TABLES)),
    "layers": Flag(
        None,
        "Which of the table's to run. Default: all. "
        + " ".join(f"In {name}: {', '.join(table.rows)}." for name, table in TABLES.items()),
    ),
    "tokens": Flag(None, "Default: each row's own.", values.sizes()),
    **layer.FLAGS,
}


def main(argv: Sequence[str]) -> int:
    options = parse_flags(argv, __doc__, FLAGS)
    names = [*options.table.rows]
    if options.layers is not None:
        names = values.checked("--layers", values.words(names), options.layers)
    sections = options.table.make_sections(names, options)
    if not (devices.has_gpu() or options.dry_run):
        raise values.UsageError("These layers would take hours with no GPU. Try `moe-jax layer`.")
    return layer.run(options, sections)


if __name__ == "__main__":
    run_command(main)
