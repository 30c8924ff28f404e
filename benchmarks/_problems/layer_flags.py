"""The flags that say which layers to run, and the entries that they make."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks import _values as values
from benchmarks._flags import Flag, Options
from benchmarks._problems import devices
from benchmarks._problems.layer import PARTS, Entry, Workload
from benchmarks._problems.problem import DTYPES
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
}
TOKEN_COUNTS = 1, 32, 512, 8192
_CPU_DEFAULT = 64, 8, 256, 128, "swiglu"
# On a CPU, `lax.ragged_dot` runs every row through every expert. This bounds one such call.
_CPU_FLOPS = 2e10
_DISPATCHES = "auto", *STRATEGIES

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
# All that a workload file says instead.
FLAGS = SHAPE_FLAGS | {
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


def workload_at(point: Mapping[str, Any], **settings: Any) -> Workload:
    preset = PRESETS.get(point["preset"], PRESETS["olmoe"] if devices.has_gpu() else _CPU_DEFAULT)
    shape: Any = {n: point[n] or value for n, value in zip(_IN_PRESET, preset, strict=True)}
    shape["activation_name"] = shape.pop("activation")
    return Workload(**shape, dtype_name=point["dtype"], **settings)


def entries(options: Options) -> list[Entry]:
    """It starts the devices that they need."""
    place = {"part": options.part, "dispatch": options.dispatch, "rank": options.rank or [None]}
    found = points(options, routing=_routings(options), **place)
    values.require_size(len(found) * len(options.tokens or TOKEN_COUNTS))
    devices.start(options, max(p["ep"] * p["tp"] if p["rank"] is None else 1 for p in found))
    picks = {name: getattr(options, f"{name}_tactic") for name in MATMULS}

    def entry_at(point: dict[str, Any]) -> Entry:
        workload = workload_at(
            point,
            routing=point["routing"],
            is_training=options.train,
            has_bias=options.bias,
            has_final_scale=options.final_scale,
            seed=options.seed,
        )
        tokens, name = options.tokens or _default_tokens(workload), point["preset"] or ""
        own = {key: point[key] for key in ("ep", "tp", *place)}
        return Entry(workload, tokens, name, has_router=options.router, picks=picks, **own)

    return [entry_at(point) for point in found]


def _routings(options: Options) -> list[Routing]:
    routings = [Routing(name) for name in options.routing or ()]
    if options.expert_distribution:
        routings.append(Routing("weighted", weights=options.expert_distribution))
    if options.selected_experts:
        routings.append(Routing("explicit", ids=options.selected_experts))
    if routings and options.router:
        raise values.UsageError("With --router, the router chooses the experts: give no routing.")
    return routings or [UNIFORM]


def _default_tokens(workload: Workload) -> tuple[int, ...]:
    if devices.has_gpu():
        return TOKEN_COUNTS
    quick = (n for n in TOKEN_COUNTS[:-1] if workload.flops(n) * workload.experts <= _CPU_FLOPS)
    return tuple(quick) or (1,)
