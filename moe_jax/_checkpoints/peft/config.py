"""What adapter_config.json says about each adapter."""

import json
import math
import re
from collections.abc import Callable, Collection

from moe_jax._base import checks
from moe_jax._checkpoints.config import Config
from moe_jax._checkpoints.files import Source, listing, read_json
from moe_jax._checkpoints.peft.targets import CONFIG, Target

_READ = "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_parameters"
# These describe the training, or choose tensors, which the file itself then shows.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "eva_config", "runtime_config", "qalora_group_size"),
    *("megatron_config", "megatron_core", "ensure_weight_tying", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save"),
)
# Other ways to start an adapter, such as PiSSA and LoftQ, change the base model's weights too.
_ALLOWED = {"peft_type": ("LORA",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


class AdapterConfig:
    """Refuses any setting that it does not know, as that may change what an adapter computes."""

    def __init__(self, source: Source, ignored: Collection[str]) -> None:
        if (path := source.find(CONFIG)) is None:
            raise FileNotFoundError(
                f"{source} has no {CONFIG}. It holds {listing(source.names())}."
            )
        defaults = {"use_rslora": False, "target_parameters": []}
        self._config = Config(path, read_json(path), defaults=defaults)
        values = {"peft_type": self._config.whole("peft_type"), **self._config.values}
        for key, value in values.items():
            is_fine = key in (*_READ, *_HARMLESS, *ignored) or value in _ALLOWED.get(key, ())
            if value and not is_fine:
                raise ValueError(
                    f"{key} in {path} is {json.dumps(value):.80}, but load_adapters takes only "
                    "plain LoRA over an unchanged base model. Merge the adapters with PEFT, and "
                    "load the result with load_layer. If the setting is harmless, pass "
                    f"ignore_settings={[key]}."
                )
        self.rank = self._config.count("r")

    def names_parameter(self, target: Target) -> bool:
        """Whether PEFT adapts it as a bare tensor, rather than as a linear layer."""
        names = self._config.strings("target_parameters")
        return any(f".{target.name}".endswith(f".{name}") for name in names)

    def rank_of(self, target: Target) -> int:
        return int(self._for(target, "r", "rank_pattern", checks.count))

    def alpha_of(self, target: Target, rank: int) -> float:
        """The alpha that gives an adapter of this rank the target's scale."""
        own = self.rank_of(target)
        alpha = self._for(target, "lora_alpha", "alpha_pattern", checks.positive)
        return alpha * rank / (math.sqrt(own) if self._config.flag("use_rslora") else own)

    def _for(self, target: Target, key: str, patterns: str, check: Callable[..., None]) -> float:
        """The first pattern that matches the end of its name counts."""
        name = target.name if self.names_parameter(target) else target.module
        if patterns in self._config:
            section = self._config.section(patterns)
            for pattern in section.values:
                try:
                    if re.fullmatch(rf"(.*\.)?({pattern})", name):
                        return section.whole(pattern, check)
                except re.error as error:
                    raise ValueError(
                        f"{pattern!r} in {section.path} is no regular expression: {error}."
                    ) from error
        return self._config.whole(key, check)
