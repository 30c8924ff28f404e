"""The settings in a checkpoint's JSON files."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from moe_jax._base import checks
from moe_jax._checkpoints.files import Source, listing, read_json

# Where multimodal models keep the settings of their language model.
_NESTS = "thinker_config", "text_config", "llm_config", "language_config"


@dataclasses.dataclass(frozen=True)
class Config:
    """Checked access to a JSON object. A setting that is null counts as absent.

    A setting may go by several names, which must then agree. Its default is under the first.

    Attributes:
      prefix: The keys that lead to this object within the file.
      layer: Which entry counts, of a setting that has one for each layer.
      asked: The keys that have been looked up, so that the others can be refused.
    """

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    layer: int | None = None
    asked: set[str] = dataclasses.field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> "Config":
        """Only for settings that real checkpoints omit: a wrong guess would load silently."""
        return dataclasses.replace(self, defaults={**defaults, **self.defaults})

    def section(self, key: str) -> "Config":
        return Config(self.path, self.whole(key, checks.mapping), f"{self.prefix}{key}.")

    def count(self, *names: str, least: int = 1) -> int:
        return self.single(*names, check=checks.count, least=least)

    def number(self, *names: str) -> float:
        return self.single(*names, check=checks.number)

    def positive(self, *names: str) -> float:
        return self.single(*names, check=checks.positive)

    def flag(self, *names: str) -> bool:
        return self.single(*names, check=checks.flag)

    def integers(self, key: str) -> list[int]:
        return self.whole(key, checks.counts, least=0)

    def strings(self, key: str) -> list[str]:
        return self.whole(key, _check_strings)

    def one_of(self, key: str, *options: Any) -> Any:
        value = self.whole(key)
        if value not in options:
            raise self.unsupported(key, f"It knows {', '.join(map(str, options))}.")
        return options[options.index(value)]

    def choice[T](self, key: str, options: Mapping[Any, T]) -> T:
        return options[self.one_of(key, *options)]

    def unsupported(self, key: str, detail: str) -> ValueError:
        value = self.values[key] if key in self else self.defaults.get(key)
        return ValueError(
            f"{self.prefix}{key} in {self.path} is {json.dumps(value):.80}, "
            f"which load_layer does not support. {detail}"
        )

    def whole(self, key: str, check: Callable[..., None] | None = None, **options: Any) -> Any:
        self.asked.add(key)
        value = self.values[key] if key in self else self.defaults.get(key)
        if value is None:
            raise ValueError(f"{self.path} lacks the setting {self.prefix}{key}.")
        return self._checked(key, value, check, options)

    def single(self, *names: str, check: Callable[..., None] | None = None, **options: Any) -> Any:
        """One value: from a list with an entry for each layer, that of `self.layer`."""
        found = {}
        for key in [name for name in names if name in self] or names[:1]:
            value = self.whole(key)
            if isinstance(value, list) and self.layer is not None and self.layer < len(value):
                value = value[self.layer]
            found[key] = self._checked(key, value, check, options)
        first, *others = found.values()
        if any(other != first for other in others):
            raise ValueError(f"{' and '.join(found)} in {self.path} must agree, but differ.")
        return first

    def _checked(self, key: str, value: Any, check: Any, options: Mapping[str, Any]) -> Any:
        try:
            if check:
                check(f"{self.prefix}{key} in {self.path}", value, **options)
        except TypeError as error:  # The caller's arguments are fine: the file is damaged.
            raise ValueError(*error.args) from None
        return value


def _check_strings(name: str, values: Any) -> None:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise TypeError(f"{name} must be a list of strings, but got {values!r:.80}.")


def read_configs(source: Source) -> list[Config]:
    """The settings of the checkpoint's language model, and then those of each model around it."""
    path = source.find("config.json")
    if path is None:
        raise FileNotFoundError(f"{source} has no config.json. It holds {listing(source.names())}.")
    configs = [Config(path, read_json(path))]
    for key in _NESTS:
        if key in configs[0]:
            configs.insert(0, configs[0].section(key))
    return configs
