"""Refuses the settings that seem to bear on the MoE block, but that its family has not read."""

import re
from collections.abc import Callable, Collection
from typing import Any

from moe_jax._checkpoints.config import Config
from moe_jax._checkpoints.families import traits
from moe_jax._checkpoints.families.traits import Arguments

_OF_THE_BLOCK = re.compile(
    r"expert|moe|rout|topk|top_k|scoring|score_|swiglu|situ_|hash|^shared?_|^n_group$|^gat(e|ing)_"
    r"|^(mlp|ffn)_.*(bias|cap|limit|clamp)|latent|group_limited"
    r"|^(mlp|ffn)_.*(mult|scale)|^activation_|^capacity_"
)
# These concern training, precision, speed, sampling, attention, or another part of the model.
_OF_SOMETHING_ELSE = re.compile(
    r"loss|jitter|dropout|^moe_capacity$|_init|update_(rate|speed)|^output_router|^top_k$"
    r"|dtype|fp32|overlap|implementation|grouped_(mm|gemm)|fusion|parallel"
    r"|^index|indexer|attn|attention|kv_|embed|ngram|mtp_|vision|audio"
)
# To switch these off, or to make them zero, may be a change.
_MATTERS_WHEN_OFF = re.compile(r"norm|alpha|beta|scal|mult")
_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "swiglu": "swiglu", "relu2": "relu2"}


def _is_the(name: str, default: Any = None) -> Callable[[Any, Arguments], bool]:
    return lambda value, arguments: value == arguments.get(name, default)


def _is_the_method(value: Any, arguments: Arguments) -> bool:
    # A layer that is routed by a table has no bias, and no method either.
    is_biased = arguments.get("use_selection_bias") or "routing_table_size" in arguments
    return value == ("noaux_tc" if is_biased else "greedy")


def _is_the_shared_count(value: Any, arguments: Arguments) -> bool:
    size = arguments.get("shared_intermediate_size", 0)
    return value == size / arguments["intermediate_size"] or (value == 1 and size > 0)


def _is_the_shared_size(value: Any, arguments: Arguments) -> bool:
    size = arguments.get("shared_intermediate_size", 0)
    return value == size or (value == arguments["intermediate_size"] and size > 0)


# Publishers often spell out what their family always does. That must then be true.
_RESTATEMENTS: dict[tuple[str, ...], Callable[[Any, Arguments], bool]] = {
    ("scoring_func", "score_func", "score_function"): _is_the("score"),
    ("moe_router_activation_func", "moe_router_activation"): _is_the("score"),
    ("moe_router_use_sigmoid",): lambda value, a: value == (a["score"] == "sigmoid"),
    ("topk_method",): _is_the_method,
    ("use_routing_bias", "use_moe_router_bias", "use_expert_bias"): _is_the(
        "use_selection_bias", 0
    ),
    ("moe_router_enable_expert_bias", "moe_use_aux_free"): _is_the("use_selection_bias", False),
    ("use_grouped_topk",): lambda value, a: value or a.get("num_groups", 1) == 1,
    ("moe_intermediate_size", "expert_hidden_dim"): _is_the("intermediate_size"),
    ("use_mixed_mlp_moe",): lambda value, a: value == bool(a.get("shared_intermediate_size")),
    ("shared_moe_mode",): lambda _, a: not a.get("shared_intermediate_size"),
    ("use_shared_expert_gate",): _is_the("use_shared_gate", False),
    ("moe_apply_router_weight_on_input",): _is_the("weight_input", False),
    ("mlp_hidden_act", "hidden_activation"): lambda value, a: (
        _ACTIVATIONS.get(value) == a["activation"]
    ),
    ("moe_gate",): lambda value, _: value == "topk",
    ("use_gated_activation",): lambda value, _: value is True,
    traits.NORMALIZE: _is_the("normalize"),
    traits.SCALE: _is_the("scale", 1),
    traits.GROUPS: _is_the("num_groups", 1),
    traits.TOP_GROUPS: _is_the("top_groups", 1),
    traits.SHARED_COUNT: _is_the_shared_count,
    traits.SHARED_SIZE: _is_the_shared_size,
}
_AGREES = {key: agrees for keys, agrees in _RESTATEMENTS.items() for key in keys}


def refuse_unread(config: Config, arguments: Arguments, ignored: Collection[str]) -> None:
    for key in config.values:
        if key not in config or key in config.asked or key in ignored:
            continue
        value = config.single(key)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if key in _AGREES:
            is_harmless = _AGREES[key](value, arguments)
            cause = "This family's block does otherwise"
        else:
            is_off = not value and not _MATTERS_WHEN_OFF.search(key)
            is_ours = _OF_THE_BLOCK.search(key) and not _OF_SOMETHING_ELSE.search(key)
            is_harmless = is_off or not is_ours
            cause = "It does not know this setting in this family"
        if not is_harmless:
            raise config.unsupported(
                key, f"{cause}. If it makes no difference, pass ignore_settings=[{key!r}]."
            )
