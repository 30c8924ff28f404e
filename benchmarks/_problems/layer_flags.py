"""The flags that say which layers to run, and the entries that they make."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import moe_jax
from benchmarks import _values as values
from benchmarks._flags import Flag, Options
from benchmarks._problems import devices
from benchmarks._problems.cards import CARDS
from benchmarks._problems.layer import PARTS, Entry, Module, Workload
from benchmarks._problems.problem import DTYPES, FORMATS
from benchmarks._problems.routings import BUILT_IN, UNIFORM, Routing
from benchmarks._values import sizes, words
from moe_jax._benchmarking.instruments import ACTIVATIONS, MATMULS, STRATEGIES

_IN_PRESET = "experts", "top_k", "hidden", "intermediate", "activation"
PRESETS: dict[str, tuple[int, int, int, int, str]] = {
    "olmoe": (64, 8, 2048, 1024, "swiglu"),
    "qwen3-30b": (128, 8, 2048, 768, "swiglu"),
    "mixtral": (8, 2, 4096, 14336, "swiglu"),
    "deepseek-v3": (256, 8, 7168, 2048, "swiglu"),
    "gpt-oss-20b": (32, 4, 2880, 2880, "clamped_swiglu"),
    "gpt-oss-120b": (128, 4, 2880, 2880, "clamped_swiglu"),
    "granite-1b": (32, 8, 1024, 512, "swiglu"),
    "qwen3-next": (512, 10, 2048, 512, "swiglu"),
    # About one device's share of each model.
    "deepseek-rank": (8, 4, 7168, 2048, "swiglu"),
    "kimi-rank": (48, 8, 7168, 2048, "swiglu"),
}
TOKEN_COUNTS = 1, 32, 512, 8192
_CPU_DEFAULT = 64, 8, 256, 128, "swiglu"
# On a CPU, `lax.ragged_dot` runs every row through every expert. This bounds one such call.
_CPU_FLOPS = 2e10
_DISPATCHES = "auto", *STRATEGIES
_FLOATS = {name: dtype for name, dtype in DTYPES.items() if dtype not in FORMATS}
_COMPUTE_FORMATS = {"none": ""} | {n: n for n, form in FORMATS.items() if not form.input_scale}
_MESH = "dp", "fsdp", "ep", "tp"
# What `load_settings` calls the sizes of a preset.
_IN_MODEL = "num_experts", "top_k", "hidden_size", "intermediate_size"

SHAPE_FLAGS = {
    "preset": Flag(None, f"Of {', '.join(PRESETS)}. The next five override it.", words([*PRESETS])),
    "experts": Flag(None, "Number of experts. Default: 64.", sizes()),
    "top_k": Flag(None, "Experts per token. Default: 8.", sizes()),
    "hidden": Flag(None, "Hidden size. Default: 2048; 256 on a CPU.", sizes()),
    "intermediate": Flag(None, "An expert's inner size. Default: 1024; 128 on a CPU.", sizes()),
    "activation": Flag(
        None, f"Of {', '.join(ACTIVATIONS)}. Default: swiglu.", words([*ACTIVATIONS])
    ),
    "dtype": Flag("bf16", f"Of {', '.join(DTYPES)}. Formats get bf16 tokens.", words(DTYPES)),
    "ep": Flag("1", "Devices that split the experts.", sizes()),
    "tp": Flag("1", "Devices that split the intermediate size.", sizes()),
}
TRAIN_FLAG = {"train": Flag(False, "Add the gradients of x, routing weights and matrices.")}
# Each of these asks for the whole module.
_MODULE_FLAGS = {
    "module": Flag(False, "Time the whole module, with its router, and its losses in training."),
    "model": Flag(None, "Time the block of this Hub id or folder. Only its config is read."),
    "estimate": Flag(
        None,
        f"Run nothing: estimate the module on one of {', '.join(CARDS)}.",
        values.word([*CARDS]),
    ),
    "shared": Flag(None, "The module's shared expert's inner size; 0 for none.", sizes(0)),
    "param_dtype": Flag(None, "The module's parameters: bf16, fp16 or fp32.", words(_FLOATS)),
    "lora_rank": Flag(None, "Give the module adapters, and train only those.", sizes(0)),
    "micro_batches": Flag(
        None, "Sum the module's gradients over these. Times are each's.", sizes()
    ),
    "blocks": Flag(
        None,
        "Modules in a row. Times are each's. Default: 1; with --estimate, all of a model's.",
        values.whole(),
    ),
    "scan": Flag(False, "Stack the --blocks and run them under lax.scan, rather than unrolled."),
}
# All that a workload file says instead.
FLAGS = {
    **SHAPE_FLAGS,
    **_MODULE_FLAGS,
    "quantize_shared": Flag(True, "Give a shared expert the weight format of --dtype too."),
    "dp": Flag("1", "Devices that split the tokens.", sizes()),
    "fsdp": Flag("1", "Devices that split the tokens, and the weights between calls.", sizes()),
    "compute_format": Flag(
        "none", "A format that each call rounds the weights to, or none.", words(_COMPUTE_FORMATS)
    ),
    "batch_invariant": Flag(False, "Give a token the same bits in any batch."),
    "tokens": Flag(None, "Default: 1,32,512,8192; fewer on a CPU.", sizes()),
    "routing": Flag(None, f"Of {', '.join(BUILT_IN)}. Default: uniform.", words(BUILT_IN)),
    "expert_distribution": Flag(
        None, "Route by a weight for each expert.", values.several(values.number(0))
    ),
    "selected_experts": Flag(None, "Route by top_k ids a token, repeated.", sizes(0)),
    "bias": Flag(False, "Give the experts biases."),
    "final_scale": Flag(True, "Multiply by routing weights."),
    "part": Flag("layer", f"What is timed, of {', '.join(PARTS)}.", words(PARTS)),
    "router": Flag(False, "Time the router too, and use the routing it gives."),
    "rank": Flag(None, "Run only this rank's share: tp_rank · ep + ep_rank.", sizes(0)),
    "dispatch": Flag("auto", f"With --ep, of {', '.join(_DISPATCHES)}.", words(_DISPATCHES)),
    **{f"{name}_tactic": Flag("auto", "Indices, auto or all.", values.picks) for name in MATMULS},
}


def points(options: Options, **more: Sequence[Any]) -> list[dict[str, Any]]:
    """The cross product of `SHAPE_FLAGS` and `more`. None is a size that the preset gives."""
    return values.product({name: getattr(options, name) or [None] for name in SHAPE_FLAGS} | more)


def workload_at(point: Mapping[str, Any], is_full_size: bool, **settings: Any) -> Workload:
    preset = PRESETS.get(point["preset"], PRESETS["olmoe"] if is_full_size else _CPU_DEFAULT)
    shape: Any = {n: point[n] or value for n, value in zip(_IN_PRESET, preset, strict=True)}
    shape["activation_name"] = shape.pop("activation")
    return Workload(**shape, dtype_name=point["dtype"], **settings)


def entries(options: Options) -> list[Entry]:
    """It starts the devices that they need."""
    place = {name: getattr(options, name) or [None] for name in ("part", "dispatch", "rank")}
    place |= {"dp": options.dp, "fsdp": options.fsdp}
    names = "shared", "param_dtype", "lora_rank", "micro_batches", "compute_format"
    more = {name: getattr(options, name) or [None] for name in names}
    found = points(options, routing=_routings(options), **place, **more)
    values.require_size(len(found) * len(options.tokens or TOKEN_COUNTS))
    if not options.estimate:
        devices.start(options, max(_devices_at(point) for point in found))
    is_full_size = bool(options.estimate) or devices.has_gpu()
    picks = {name: getattr(options, f"{name}_tactic") for name in MATMULS}
    model = _model_settings(options)

    def entry_at(point: dict[str, Any]) -> Entry:
        workload = workload_at(
            point,
            is_full_size,
            routing=point["routing"],
            is_training=options.train,
            has_bias=options.bias,
            has_final_scale=options.final_scale,
            seed=options.seed,
            compute_format=point["compute_format"],
            batch_invariant=options.batch_invariant,
        )
        if wants_module(options):
            workload = _as_module(workload, point, model, options)
        name = options.model or point["preset"] or ""
        own = {key: point[key] for key in ("ep", "tp", *place)}
        own["has_router"] = options.router and not workload.module
        tokens = options.tokens or (TOKEN_COUNTS if is_full_size else _tokens_on_cpu(workload))
        return Entry(workload, tokens, name, picks=picks, **own)

    return [entry_at(point) for point in found]


def wants_module(options: Options) -> bool:
    return any(getattr(options, name) not in (None, False) for name in _MODULE_FLAGS)


def blocks(options: Options) -> int:
    return options.blocks or (len(moe_jax.list_moe_layers(options.model)) if options.model else 1)


def _devices_at(point: Mapping[str, Any]) -> int:
    return math.prod(point[name] for name in _MESH) if point["rank"] is None else 1


def _model_settings(options: Options) -> dict[str, Any]:
    if wants_module(options) and not options.final_scale:
        raise values.UsageError("The module always multiplies by its routing weights.")
    if options.model is None:
        return {}
    if options.preset:
        raise values.UsageError("Give --model or --preset, but not both.")
    try:
        return moe_jax.load_settings(options.model)
    except ImportError as error:
        raise values.UsageError(str(error)) from error


def _as_module(
    workload: Workload, point: Mapping[str, Any], model: Mapping[str, Any], options: Options
) -> Workload:
    """Flags override a model's settings, as they do a preset's."""
    settings, own = dict(model), dict[str, Any]()
    if model:
        sizes = zip(_IN_PRESET, map(settings.pop, _IN_MODEL), strict=False)
        own = {name: point[name] or size for name, size in sizes}
        if "bias" not in options.given:
            own["has_bias"] = settings.get("use_bias", False)
        if point["activation"]:
            settings.pop("activation", None)
        elif (activation := settings.get("activation")) is not None:
            known = [name for name, each in ACTIVATIONS.items() if each == activation]
            own["activation_name"] = known[0] if known else type(activation).__name__
    if (shared := point["shared"]) is None:
        shared = settings.get("shared_intermediate_size", 0)
    has_shared_format = shared and workload.weight_format and options.quantize_shared
    module = Module(
        shared,
        point["param_dtype"] or "",
        point["lora_rank"] or 0,
        point["micro_batches"] or 1,
        1 if options.estimate else options.blocks or 1,  # An estimate multiplies for itself.
        options.scan,
        workload.dtype_name if has_shared_format else "",
        settings | ({"use_shared_gate": False} if shared == 0 else {}),
    )
    return dataclasses.replace(workload, **own, module=module)


def _routings(options: Options) -> list[Routing]:
    routings = [Routing(name) for name in options.routing or ()]
    if options.expert_distribution:
        routings.append(Routing("weighted", weights=options.expert_distribution))
    if options.selected_experts:
        routings.append(Routing("explicit", ids=options.selected_experts))
    if routings and (options.router or wants_module(options)):
        raise values.UsageError("Here the router chooses the experts, so give no routing.")
    return routings or [UNIFORM]


def _tokens_on_cpu(workload: Workload) -> tuple[int, ...]:
    # Beside a module, only the reference runs every expert, and on tokens rather than their rows.
    waste = workload.experts / (workload.top_k if workload.module else 1)
    quick = (n for n in TOKEN_COUNTS[:-1] if workload.flops(n) * waste <= _CPU_FLOPS)
    return tuple(quick) or (1,)
