"""What surrounds a call: the user's promotion rules, and their log."""

import functools
import logging
from collections.abc import Callable

import jax


def with_standard_promotion[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For public entry points, and for derivative rules, which JAX traces after those return."""

    @functools.wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return shielded


@functools.cache
def warn_once(message: str) -> None:
    """A model traces the same layer many times, and one warning is enough."""
    logging.getLogger("moe_jax").warning(message)
