"""The settings in a checkpoint's JSON files."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from moe_jax._checkpoints.files import listing, read_json
from moe_jax._checkpoints.sources import Source


@dataclasses.dataclass(frozen=True)
class Config:
    """Checked access to a JSON object. A setting that is null counts as absent."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""  # The keys that lead to this object within the file.

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> "Config":
        """Only for settings that real checkpoints omit: a wrong guess would load silently."""
        absent = {key: value for key, value in defaults.items() if key not in self}
        return dataclasses.replace(self, values={**self.values, **absent})

    def section(self, key: str) -> "Config":
        values = self._checked(key, "an object", lambda value: isinstance(value, dict))
        return Config(self.path, values, f"{self.prefix}{key}.")

    def count(self, *synonyms: str, least: int = 1) -> int:
        kind = "a positive integer" if least == 1 else f"an integer of at least {least}"
        counts = {
            self._checked(key, kind, lambda value: type(value) is int and value >= least)
            for key in [key for key in synonyms if key in self] or synonyms[:1]
        }
        if len(counts) > 1:
            raise ValueError(f"{' and '.join(synonyms)} in {self.path} must agree, but differ.")
        return counts.pop()

    def number(self, key: str) -> float:
        return self._checked(
            key, "a number", lambda value: type(value) in (int, float) and math.isfinite(value)
        )

    def flag(self, key: str) -> bool:
        return self._checked(key, "true or false", lambda value: isinstance(value, bool))

    def integers(self, key: str) -> list[int]:
        return self._checked(
            key,
            "a list of integers",
            lambda value: isinstance(value, list) and all(type(item) is int for item in value),
        )

    def one_of(self, key: str, *options: Any) -> Any:
        value = self._required(key)
        if value not in options:
            raise self.unsupported(key, f"It knows {', '.join(map(str, options))}.")
        return options[options.index(value)]

    def choice[T](self, key: str, options: Mapping[Any, T]) -> T:
        return options[self.one_of(key, *options)]

    def unsupported(self, key: str, detail: str) -> ValueError:
        return ValueError(
            f"{self.prefix}{key} in {self.path} is {json.dumps(self.values.get(key)):.80}, "
            f"which load_layer does not support. {detail}"
        )

    def _checked(self, key: str, kind: str, is_valid: Callable[[Any], bool]) -> Any:
        if not is_valid(value := self._required(key)):
            raise ValueError(
                f"{self.prefix}{key} in {self.path} must be {kind}, but is {json.dumps(value)}."
            )
        return value

    def _required(self, key: str) -> Any:
        if key not in self:
            raise ValueError(f"{self.path} lacks the setting {self.prefix}{key}.")
        return self.values[key]


def read_config(source: Source) -> Config:
    """The settings of the checkpoint's language model."""
    path = source.find("config.json")
    if path is None:
        raise FileNotFoundError(f"{source} has no config.json. It holds {listing(source.names())}.")
    config = Config(path, read_json(path))
    if "text_config" not in config:
        return config
    # A multimodal model nests them, but may describe its quantisation at either level.
    quantization = config.values.get("quantization_config")
    return config.section("text_config").with_defaults(quantization_config=quantization)
