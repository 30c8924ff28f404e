"""The settings in a checkpoint's JSON files."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from moe_jax._base import checks
from moe_jax._checkpoints.files import Source, listing, read_json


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
        return Config(self.path, self._checked(key, checks.mapping), f"{self.prefix}{key}.")

    def count(self, *synonyms: str, least: int = 1) -> int:
        keys = [key for key in synonyms if key in self] or synonyms[:1]
        counts = {self._checked(key, checks.count, least=least) for key in keys}
        if len(counts) > 1:
            raise ValueError(f"{' and '.join(synonyms)} in {self.path} must agree, but differ.")
        return counts.pop()

    def number(self, key: str) -> float:
        return self._checked(key, checks.number)

    def flag(self, key: str) -> bool:
        return self._checked(key, checks.flag)

    def integers(self, key: str) -> list[int]:
        return self._checked(key, checks.counts, least=0)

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

    def _checked(self, key: str, check: Callable[..., None], **options: Any) -> Any:
        value = self._required(key)
        try:
            check(f"{self.prefix}{key} in {self.path}", value, **options)
        except TypeError as error:  # The caller's arguments are fine: the file is damaged.
            raise ValueError(*error.args) from None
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
