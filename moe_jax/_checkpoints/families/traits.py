"""The ideas that families are made of. Each reads some of config.json."""

import dataclasses
from collections.abc import Callable
from typing import Any

from moe_jax._checkpoints.config import Config
from moe_jax._experts.activations import ActivationLike, ClampedSwiGLU, SoftcappedSwiGLU

type Arguments = dict[str, Any]  # Those of `MoE`, with the fields of its `RoutingRule` among them.
type Read = Callable[[Config, Arguments], Arguments]

# The names that publishers give one setting.
EXPERTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
TOP_K = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
    *("moe_topk", "moe_top_k", "moe_k", "top_k_experts"),
)
NORMALIZE = "norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight"
SCALE = (
    *("routed_scaling_factor", "route_scale", "router_scaling_factor"),
    *("moe_routed_scaling_factor", "moe_router_scaling_factor"),
)
GROUPS = "n_group", "num_expert_group", "num_expert_groups"
TOP_GROUPS = "topk_group", "num_limited_groups"
SHARED_COUNT = (
    *("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
)
SHARED_SIZE = (
    *("shared_expert_intermediate_size", "shared_intermediate_size"),
    *("moe_shared_expert_intermediate_size", "share_expert_dim", "share_expert_dims"),
)

# From transformers' names. Its plain "gelu" is the erf form, which "geglu" is not.
_SILU, _GELU = ("silu", "swish"), ("gelu_pytorch_tanh", "gelu_new")
_GATED = dict.fromkeys(_SILU, "swiglu") | dict.fromkeys(_GELU, "geglu")
_UNGATED = {"relu2": "relu2", "relu": "relu"} | dict.fromkeys(_SILU, "silu")


@dataclasses.dataclass(frozen=True)
class Trait:
    summary: str  # For the table in docs/checkpoints.md.
    read: Read  # Gives the arguments that it sets, and sees those so far.


def _trait(summary: str) -> Callable[[Read], Trait]:
    return lambda read: Trait(summary, read)


def fixed(summary: str, **arguments: Any) -> Trait:
    return Trait(summary, lambda *_: arguments)


def sizes(config: Config, width: str) -> Arguments:
    return {
        "hidden_size": config.count("hidden_size", "d_model"),
        "intermediate_size": config.count(width),
        "num_experts": config.count(*EXPERTS),
        "top_k": config.count(*TOP_K),
    }


# Routing. Unless a trait says otherwise, the chosen scores are normalised.

SOFTMAX = fixed("softmax", score="softmax")
SIGMOID = fixed("sigmoid", score="sigmoid")
UNNORMALIZED = fixed("not normalised", normalize=False)
BIASED = fixed("selection bias", use_selection_bias=True)


@_trait("may normalise")
def MAY_NORMALIZE(config: Config, _: Arguments) -> Arguments:
    # transformers takes a null for false, rather than for the default.
    is_null = NORMALIZE[0] in config.values and not any(key in config for key in NORMALIZE)
    return {"normalize": not is_null and config.flag(*NORMALIZE)}


SCALED = Trait("scaled", lambda config, _: {"scale": config.number(*SCALE)})


@_trait("score by name")
def NAMED_SCORE(config: Config, _: Arguments) -> Arguments:
    return {"score": config.one_of("scoring_func", "sigmoid", "sqrtsoftplus")}


@_trait("groups")
def GROUPED(config: Config, _: Arguments) -> Arguments:
    groups, top_groups = config.count(*GROUPS), config.count(*TOP_GROUPS)
    if top_groups > groups:
        raise config.unsupported("topk_group", f"It must be at most n_group, {groups}.")
    return {"num_groups": groups, "top_groups": top_groups}


@_trait("groups that score their best")
def GROUPED_BY_BEST(config: Config, so_far: Arguments) -> Arguments:
    if config.one_of("topk_method", "greedy", "group_limited_greedy") == "greedy":
        config.asked.update(GROUPS + TOP_GROUPS)
        return {}
    return GROUPED.read(config, so_far) | {"scores_per_group": 1}


@_trait("may have a selection bias")
def MAY_BE_BIASED(config: Config, _: Arguments) -> Arguments:
    return {"use_selection_bias": config.flag("use_expert_bias")}


@_trait("softmax or sigmoid")
def SELECTION_FUNCTION(config: Config, _: Arguments) -> Arguments:
    score = config.one_of("expert_selection_fn", "softmax", "sigmoid")
    return {"score": score, "normalize": config.flag(*NORMALIZE) or score == "softmax"}


@_trait("may normalise")
def P_NORM(config: Config, _: Arguments) -> Arguments:
    key = "moe_normalize_expert_weights"
    if key in config:
        config.one_of(key, 1)
    return {"normalize": key in config or key not in config.values}  # Null is not the default.


@_trait("SparseMixer")
def SPARSE_MIXER(config: Config, so_far: Arguments) -> Arguments:
    config.one_of("num_experts_per_tok", 2)
    return {"normalize": False, "margin": 2 * config.number("router_jitter_noise")}


@_trait("may cap its logits")
def CAPPED_LOGITS(config: Config, _: Arguments) -> Arguments:
    cap = config.number("moe_router_logit_softcapping")
    return {"logit_cap": cap} if cap > 0 else {}


@_trait("first layers routed by token id")
def HASHED(config: Config, _: Arguments) -> Arguments:
    assert config.layer is not None
    is_hashed = config.layer < config.count("num_hash_layers", least=0)
    if "mlp_layer_types" in config:
        is_hashed = config.strings("mlp_layer_types")[config.layer :][:1] == ["hash_moe"]
    if not is_hashed:
        return {}
    return {"routing_table_size": config.count("vocab_size"), "use_selection_bias": False}


@_trait("a router with its own input and norm, a scale for each expert")
def NORMED_ROUTER(config: Config, so_far: Arguments) -> Arguments:
    return dict.fromkeys(["needs_router_input", "use_router_norm", "use_expert_scale"], True) | {
        "logit_scale": so_far["hidden_size"] ** -0.5,
        "norm_epsilon": config.positive("rms_norm_eps"),
    }


@_trait("identity experts")
def IDENTITY_EXPERTS(config: Config, _: Arguments) -> Arguments:
    config.one_of("zero_expert_type", "identity")
    return {"num_identity_experts": config.count("zero_expert_num", least=0)}


@_trait("")
def NO_FLOOR(config: Config, _: Arguments) -> Arguments:
    if config.number("moe_norm_min") > 1e-9:
        raise config.unsupported("moe_norm_min", "The sum that normalises weights has no floor.")
    return {}


# Activations


def gated(key: str = "hidden_act") -> Trait:
    def read(config: Config, _: Arguments) -> Arguments:
        if config.one_of(key, *_GATED, "situ") != "situ":
            return {"activation": config.choice(key, _GATED)}
        caps = map(config.positive, ("activation_situ_beta", "activation_situ_linear_beta"))
        return {"activation": SoftcappedSwiGLU(*caps)}

    return Trait("", read)


UNGATED = Trait("no gate", lambda c, _: {"activation": c.choice("mlp_hidden_act", _UNGATED)})


@_trait("")
def NESTED_ACTIVATION(config: Config, so_far: Arguments) -> Arguments:
    return gated("name").read(config.section("ffn_act_fn").with_defaults(name="silu"), so_far)


@_trait("")
def ONLY_SWIGLU(config: Config, _: Arguments) -> Arguments:
    """For families whose routed experts use SiLU whatever `hidden_act` says."""
    config.with_defaults(hidden_act="silu").one_of("hidden_act", *_SILU)
    return {"activation": "swiglu"}


@_trait("clamped SwiGLU")
def SHIFTED_SWIGLU(config: Config, _: Arguments) -> Arguments:
    config = config.with_defaults(swiglu_alpha=1.702, swiglu_limit=7.0)
    alpha, limit = config.number("swiglu_alpha"), config.positive("swiglu_limit")
    return {"activation": ClampedSwiGLU(alpha, 1.0, limit)}


@_trait("clamped SwiGLU")
def CLAMPED_SWIGLU(config: Config, so_far: Arguments) -> Arguments:
    ONLY_SWIGLU.read(config, so_far)
    return {"activation": ClampedSwiGLU(1.0, 0.0, config.positive("swiglu_limit"))}


@_trait("SwiGLU clamped by layer")
def CLAMPED_BY_LAYER(config: Config, so_far: Arguments) -> Arguments:
    def activation(*names: str) -> ActivationLike:
        limit = config.with_defaults(**{names[0]: 0}).number(*names)
        return ClampedSwiGLU(1.0, 0.0, limit, clamp_after=True) if limit else "swiglu"

    ONLY_SWIGLU.read(config, so_far)
    routed = activation("swiglu_limits", "expert_swiglu_limit_list")
    shared = activation("swiglu_limits_shared", "share_expert_swiglu_limit_list")
    return {"activation": routed, "shared_activation": None if shared == routed else shared}


@_trait("soft-capped SwiGLU")
def SOFTCAPPED_SWIGLU(config: Config, _: Arguments) -> Arguments:
    caps = map(config.positive, ("mlp_gate_softcap", "mlp_up_softcap"))
    return {"activation": SoftcappedSwiGLU(*caps)}


# What there is beside the routed experts


def shared(size: Callable[[Config, int], int]) -> Trait:
    """`size` is also given the routed experts' width."""
    return Trait(
        "shared expert",
        lambda c, so_far: {"shared_intermediate_size": size(c, so_far["intermediate_size"])},
    )


SHARED_BY_COUNT = shared(lambda config, width: width * config.count(*SHARED_COUNT, least=0))
SHARED_BY_SIZE = shared(lambda config, _: config.count(*SHARED_SIZE, least=0))
ONE_SHARED = shared(lambda _, width: width)
SHARED_GATE = fixed("a gate on it", use_shared_gate=True)


@_trait("summed or averaged")
def MAY_AVERAGE(config: Config, so_far: Arguments) -> Arguments:
    share = config.choice("shared_expert_combination_strategy", {"sum": 1.0, "average": 0.5})
    return {"scale": share, "shared_scale": share} if so_far["shared_intermediate_size"] else {}


@_trait("may have a latent space")
def LATENT(config: Config, _: Arguments) -> Arguments:
    config = config.with_defaults(moe_latent_size=0, latent_moe_use_norm=False)
    size = config.count("moe_latent_size", "routed_expert_hidden_size", least=0)
    if config.flag("latent_moe_use_norm") and size:
        epsilon = config.positive("rms_norm_eps")
        return {"latent_size": size, "use_latent_norm": True, "norm_epsilon": epsilon}
    return {"latent_size": size}


@_trait("a norm on the output")
def NORMED_OUTPUT(config: Config, _: Arguments) -> Arguments:
    return {"use_output_norm": True, "norm_epsilon": config.positive("rms_norm_eps")}
