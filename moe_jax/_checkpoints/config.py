"""A checkpoint's config.json."""

import json
from collections.abc import Mapping
from typing import Any

from moe_jax._checkpoints.files import listing, read_json
from moe_jax._checkpoints.sources import Source


class Config:
    """Checked access to the settings. None has a default: a wrong guess would load silently."""

    def __init__(self, source: Source) -> None:
        path = source.find("config.json")
        if path is None:
            raise FileNotFoundError(
                f"{source} has no config.json. It holds {listing(source.names())}."
            )
        self.path = path
        self._values = read_json(path)

    def count(self, key: str) -> int:
        value = self._required(key)
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(
                f"{key} in {self.path} must be a positive integer, but is {json.dumps(value)}."
            )
        return value

    def choice[T](self, key: str, options: Mapping[str, T]) -> T:
        value = self._required(key)
        if not isinstance(value, str) or value not in options:
            raise ValueError(
                f"{key} in {self.path} is {json.dumps(value)}, which load_layer does not support. "
                f"It knows {', '.join(options)}."
            )
        return options[value]

    def refuse_quantised(self) -> None:
        if scheme := self._values.get("quantization_config"):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else None
            raise ValueError(
                f"{self.path} describes a quantised checkpoint ({method or 'quantization_config'})"
                ", but load_layer reads only float32, bfloat16 and float16 weights."
            )

    def _required(self, key: str) -> Any:
        if key not in self._values:
            raise ValueError(f"{self.path} lacks the setting {key}.")
        return self._values[key]
