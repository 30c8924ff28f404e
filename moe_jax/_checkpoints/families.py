"""How each model family stores its MoE layers. A new family is one entry in `FAMILIES`."""

import dataclasses
from collections.abc import Callable, Container, Mapping
from typing import Any

from moe_jax._checkpoints import settings
from moe_jax._checkpoints.config import Config
from moe_jax._checkpoints.layouts import GATE_AND_UP, Layout, fused_experts, mlp


@dataclasses.dataclass(frozen=True)
class Family:
    """One `model_type`.

    Attributes:
      layouts: The tensors that its MoE block may have. Those for one parameter are alternatives.
      arguments: Gives `MoE`'s arguments.
      sparse_layers: Gives the layers that have an MoE block, from the number of layers.
      blocks: What the MoE block may be called within a decoder layer.
    """

    layouts: tuple[Layout, ...]
    arguments: Callable[[Config], Mapping[str, Any]]
    sparse_layers: Callable[[Config, int], Container[int]] = settings.every_layer
    blocks: tuple[str, ...] = ("mlp",)

    def moe_layers(self, config: Config) -> list[int]:
        count = config.count("num_hidden_layers")
        sparse = self.sparse_layers(config, count)
        return [layer for layer in range(count) if layer in sparse]


_GATE = Layout("gate.weight", ("w_router",))
_ROUTER = Layout("router.weight", ("w_router",))
_EXPERTS = *mlp("experts.{expert}"), *fused_experts()
_SHARED_EXPERT = mlp("shared_expert", "shared_")

_DEEPSEEK = Family(
    (
        _GATE,
        Layout("gate.e_score_correction_bias", ("selection_bias",)),
        *_EXPERTS,
        *mlp("shared_experts", "shared_"),
    ),
    settings.deepseek,
    settings.deepseek_layers,
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "gpt_oss": Family(
        (
            _ROUTER,
            Layout("router.bias", ("b_router",)),
            *fused_experts(is_input_major=True, is_interleaved=True),
            Layout("experts.gate_up_proj_bias", ("b_gate", "b_up"), is_interleaved=True),
            Layout("experts.down_proj_bias", ("b_down",)),
        ),
        settings.gpt_oss,
    ),
    "granitemoe": Family(
        (
            Layout("router.layer.weight", ("w_router",)),
            Layout("input_linear.weight", GATE_AND_UP),
            Layout("output_linear.weight", ("w_down",)),
            _ROUTER,
            *fused_experts(),
        ),
        settings.mixtral,
        blocks=("block_sparse_moe",),
    ),
    "kimi_k2": _DEEPSEEK,
    "llama4_text": Family(
        # Quantisers that know only linear layers give each expert its own.
        (_ROUTER, *fused_experts(is_input_major=True), *mlp("experts.{expert}"), *_SHARED_EXPERT),
        settings.llama4,
        settings.llama4_layers,
        blocks=("feed_forward",),
    ),
    "mixtral": Family(
        (_GATE, *mlp("experts.{expert}", names=("w1", "w3", "w2")), *fused_experts()),
        settings.mixtral,
        blocks=("block_sparse_moe", "mlp"),
    ),
    "olmoe": Family((_GATE, *_EXPERTS), settings.olmoe),
    "qwen2_moe": Family(
        (
            _GATE,
            *_EXPERTS,
            *_SHARED_EXPERT,
            Layout("shared_expert_gate.weight", ("shared_w_router",)),
        ),
        settings.qwen2,
        settings.qwen_layers,
    ),
    "qwen3_moe": Family((_GATE, *_EXPERTS), settings.qwen3, settings.qwen_layers),
}
