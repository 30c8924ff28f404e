"""From each family's config.json to `MoE`'s arguments, and to the numbers of its MoE layers."""

from collections.abc import Container
from typing import Any

from moe_jax._checkpoints.config import Config
from moe_jax._experts.activations import ClampedSwiGLU
from moe_jax._routing.rule import RoutingRule

# From transformers' `hidden_act`. Its plain "gelu" is the erf form, which "geglu" is not.
_GATED_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_pytorch_tanh": "geglu",
    "gelu_new": "geglu",
}
_SOFTMAX_OVER_THE_CHOSEN = RoutingRule("softmax", normalize=True)


def _sizes(config: Config, width: str) -> dict[str, Any]:
    return {
        "hidden_size": config.count("hidden_size"),
        "intermediate_size": config.count(width),
        "num_experts": config.count("num_local_experts", "num_experts", "n_routed_experts"),
        "top_k": config.count("num_experts_per_tok"),
    }


def mixtral(config: Config, width: str = "intermediate_size") -> dict[str, Any]:
    return _sizes(config, width) | {
        "activation": config.choice("hidden_act", _GATED_ACTIVATIONS),
        "routing": _SOFTMAX_OVER_THE_CHOSEN,
    }


def olmoe(config: Config, width: str = "intermediate_size") -> dict[str, Any]:
    routing = RoutingRule("softmax", normalize=config.flag("norm_topk_prob"))
    return mixtral(config, width) | {"routing": routing}


def qwen3(config: Config) -> dict[str, Any]:
    return olmoe(config, "moe_intermediate_size")


def qwen2(config: Config) -> dict[str, Any]:
    shared_size = config.count("shared_expert_intermediate_size")
    return qwen3(config) | {"shared_intermediate_size": shared_size, "use_shared_gate": True}


def deepseek(config: Config) -> dict[str, Any]:
    config = config.with_defaults(scoring_func="sigmoid", topk_method="noaux_tc")
    config.one_of("topk_method", "noaux_tc")
    groups, top_groups = config.count("n_group"), config.count("topk_group")
    if top_groups > groups:
        raise config.unsupported("topk_group", f"It must be at most n_group, {groups}.")
    routing = RoutingRule(
        config.one_of("scoring_func", "sigmoid"),
        normalize=config.flag("norm_topk_prob"),
        num_groups=groups,
        top_groups=top_groups,
        scale=config.number("routed_scaling_factor"),
    )
    shared_size = config.count("moe_intermediate_size") * config.count("n_shared_experts", least=0)
    return mixtral(config, "moe_intermediate_size") | {
        "routing": routing,
        "use_selection_bias": True,
        "shared_intermediate_size": shared_size,
    }


def gpt_oss(config: Config) -> dict[str, Any]:
    config = config.with_defaults(swiglu_alpha=1.702, swiglu_limit=7.0)
    if (limit := config.number("swiglu_limit")) <= 0:
        raise config.unsupported("swiglu_limit", "It must be positive.")
    return _sizes(config, "intermediate_size") | {
        "activation": ClampedSwiGLU(config.number("swiglu_alpha"), 1.0, limit),
        "routing": _SOFTMAX_OVER_THE_CHOSEN,
        "use_bias": True,
        "use_router_bias": True,
    }


def llama4(config: Config) -> dict[str, Any]:
    return mixtral(config) | {
        "routing": RoutingRule("sigmoid", normalize=False, weight_input=True),
        "shared_intermediate_size": config.count("intermediate_size"),
    }


def every_layer(config: Config, count: int) -> Container[int]:
    return range(count)


def qwen_layers(config: Config, count: int) -> Container[int]:
    step = config.count("decoder_sparse_step")
    dense = config.with_defaults(mlp_only_layers=[]).integers("mlp_only_layers")
    return set(range(step - 1, count, step)).difference(dense)


def deepseek_layers(config: Config, count: int) -> Container[int]:
    config.with_defaults(moe_layer_freq=1).one_of("moe_layer_freq", 1)
    return range(config.count("first_k_dense_replace", least=0), count)


def llama4_layers(config: Config, count: int) -> Container[int]:
    if "moe_layers" in config:
        return config.integers("moe_layers")
    step = config.count("interleave_moe_layer_step")
    return range(step - 1, count, step)
