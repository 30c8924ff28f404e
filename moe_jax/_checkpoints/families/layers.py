"""Which of a model's layers have an MoE block."""

import re

from moe_jax._checkpoints.config import Config
from moe_jax._checkpoints.families.traits import EXPERTS

_FIRST = "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"
_STEP = (
    "decoder_sparse_step",
    "interleave_moe_layer_step",
    "moe_layer_interval",
    "moe_every_n_layer",
)
_LISTS = "mlp_layer_types", "moe_layers", "moe_layers_enum", "is_moe_layer", "moe_layer_freq"
_OTHERS = "mlp_only_layers", "moe_layer_end_index", "expert_layer_period", "expert_layer_offset"
_SWITCHES = "enable_moe_block", "use_moe"
_IS_SPARSE = {"dense": False, "sparse": True, "moe": True, "hash_moe": True, 0: False, 1: True}
_DEFAULTS = {
    "first_k_dense_replace": 0,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_layer_end_index": -1,
    "expert_layer_period": 1,
    "expert_layer_offset": 0,
    "moe_layer_freq": 1,
    "enable_moe_block": True,
}


def usual_layers(config: Config, count_key: str = "num_hidden_layers") -> list[bool]:
    """For each layer, whether it has one. As in transformers, a list overrides any rule."""
    config = config.with_defaults(**_DEFAULTS)
    config.asked.update(_FIRST + _STEP + _LISTS + _OTHERS)
    count = config.count(count_key, "n_layers")
    if not config.flag(*_SWITCHES):
        return [False] * count
    for key in _LISTS:
        if isinstance(config.values.get(key), list | str):
            return _listed(config, key, count)

    config.one_of("moe_layer_freq", 1)
    first, last = config.count(*_FIRST, least=0), config.count("moe_layer_end_index", least=-1)
    step, dense = config.count(*_STEP), config.integers("mlp_only_layers")
    period = config.count("expert_layer_period")
    offset = config.count("expert_layer_offset", least=0)
    return [
        first <= layer <= (count if last == -1 else last)
        and (layer + 1) % step == 0
        and layer % period == offset
        and layer not in dense
        for layer in range(count)
    ]


def _listed(config: Config, key: str, count: int) -> list[bool]:
    entries = config.whole(key)
    if key in ("moe_layers", "moe_layers_enum"):
        is_text = isinstance(entries, str) and re.fullmatch(r"[\d, ]*", entries)
        numbers = [*map(int, re.findall(r"\d+", entries))] if is_text else config.integers(key)
        return [layer in numbers for layer in range(count)]
    if len(entries) < count or any(entry not in list(_IS_SPARSE) for entry in entries):
        kinds = ", ".join(map(str, _IS_SPARSE))
        raise config.unsupported(key, f"Each of the {count} layers must be one of {kinds}.")
    return [_IS_SPARSE[entry] for entry in entries[:count]]


def layers_unless_dense(config: Config) -> list[bool]:
    """For families whose dense models have the same type, and at most one expert."""
    has_experts = config.count(*EXPERTS, least=0) > 1
    return [has_experts and is_sparse for is_sparse in usual_layers(config)]


def layers_by_pattern(config: Config) -> list[bool]:
    """For models in which a layer is one of Mamba, attention, a dense MLP and an MoE block."""
    if "layers_block_type" in config:
        return [kind == "moe" for kind in config.strings("layers_block_type")]
    if not re.fullmatch(r"[ME*-]+", pattern := str(config.whole("hybrid_override_pattern"))):
        raise config.unsupported("hybrid_override_pattern", "It knows M, E, * and -.")
    return [kind == "E" for kind in pattern]
