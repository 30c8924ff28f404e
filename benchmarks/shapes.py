"""The flags that say which layers to run, for `benchmarks.layer` and `benchmarks.tune`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from absl import flags

from benchmarks import sweep
from benchmarks.command import Flags
from benchmarks.routings import Routing
from benchmarks.workload import ACTIVATIONS, DTYPES, Workload

_SIZES = "experts", "top_k", "hidden", "intermediate"
# The routed experts' sizes, and their activation.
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


def define_flags(values: Flags) -> None:
    helps = {
        "preset": f"Of {', '.join(PRESETS)}. The next five flags override it.",
        "experts": "Number of experts. Default: 64.",
        "top_k": "Experts per token. Default: 8.",
        "hidden": "Hidden size. Default: 2048; 256 on a CPU.",
        "intermediate": "An expert's inner size. Default: 1024; 128 on a CPU.",
        "activation": f"Of {', '.join(ACTIVATIONS)}. Default: swiglu.",
    }
    for name, text in helps.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    own: Any = {"flag_values": values}
    flags.DEFINE_string("dtype", "bf16", f"Of {', '.join(DTYPES)}. Formats get bf16 tokens.", **own)
    flags.DEFINE_bool(
        "train", False, "Add the gradients of x, routing weights and matrices.", **own
    )
    flags.DEFINE_string("ep", "1", "Devices that split the experts.", **own)
    flags.DEFINE_string("tp", "1", "Devices that split the intermediate size.", **own)


def points(options: Flags, more: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """The cross product of these flags and `more`. None is a size that the preset gives."""

    def axis(name: str, words: Any = None) -> Sequence[Any]:
        if (text := options[name].value) is None:
            return [None]
        return sweep.names(name, text, words) if words else sweep.integers(name, text)

    named = {"preset": PRESETS, "dtype": DTYPES, "activation": ACTIVATIONS}
    order = "preset", *_SIZES, "activation", "dtype", "ep", "tp"
    return sweep.product({name: axis(name, named.get(name)) for name in order} | dict(more))


def workload_at(point: Mapping[str, Any], routing: Routing, **settings: Any) -> Workload:
    default = PRESETS["olmoe"] if jax.default_backend() == "gpu" else _CPU_DEFAULT
    preset = zip((*_SIZES, "activation"), PRESETS.get(point["preset"], default), strict=True)
    *sizes, activation = (point[name] or value for name, value in preset)
    return Workload.of(
        *sizes, dtype=point["dtype"], activation_name=activation, routing=routing, **settings
    )
