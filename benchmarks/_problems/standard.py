"""The layers of the suite's tables, by the names of their rows."""

import dataclasses
from typing import Any

from benchmarks._problems.layer import Entry, Module, Workload
from benchmarks._problems.layer_flags import PRESETS, TOKEN_COUNTS

BLOCKS = 6  # Of a decode step.
_PLAIN = "olmoe", "qwen3-30b", "mixtral"


@dataclasses.dataclass(frozen=True)
class Layer:
    preset: str
    dtype: str = "bfloat16"
    tokens: tuple[int, ...] = TOKEN_COUNTS
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of its `Workload`.

    def entry(self, name: str, seed: int = 0, tokens: tuple[int, ...] | None = None) -> Entry:
        shape = *PRESETS[self.preset][:4], "swiglu"  # The activation that every peer has.
        workload = Workload(*shape, self.dtype, seed=seed)
        workload = dataclasses.replace(workload, **self.settings)
        return Entry(workload, tokens or self.tokens, name)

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
    return Layer(preset, dtype, (tokens,), {"module": Module(blocks=BLOCKS, scan=scan)})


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
        {"experts": 16, "module": Module(shared=2048, shared_format="fp8_block", blocks=BLOCKS)},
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
