"""Warnings about slow paths."""

import functools
import logging


@functools.cache
def warn_once(message: str) -> None:
    """A model traces the same layer many times, and one warning is enough."""
    logging.getLogger("moe_jax").warning(message)
