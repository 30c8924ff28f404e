"""The optional dependencies, imported on first use so that the layer itself needs none."""

import importlib
from types import ModuleType


def import_extra(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"load_layer needs {name} {purpose}. It comes with moe-jax's `checkpoints` extra: "
            'in a clone, run `pip install ".[checkpoints]"`.',
            name=name,
        ) from error
