"""What a call of the layer takes beside the tokens, and the checks of it all."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from moe_jax._base import checks
from moe_jax._layer.settings import Settings

type Routes = tuple[ArrayLike, ArrayLike]


class Inputs(NamedTuple):
    """Each has the tokens' leading axes, or is None. `Layer.__call__` says what they mean."""

    mask: Any = None
    routes: Any = None
    router_input: Any = None
    token_ids: Any = None
    expert_ids: Any = None


def checked_inputs(settings: Settings, x: ArrayLike, given: Inputs) -> tuple[jax.Array, Inputs]:
    """Also zeroes masked tokens, so that a NaN in them reaches nothing."""
    x = checks.floats("x", x)
    checks.last_axis("x", x, settings.hidden_size, "hidden_size")
    _check_combination(settings, given)
    inputs = Inputs(
        mask=None if given.mask is None else _checked_mask(given.mask, x),
        routes=None if given.routes is None else _checked_routes(given.routes, x),
    )
    if given.router_input is not None:
        router_input = checks.floats("router_input", given.router_input)
        checks.shape("router_input", router_input, x.shape, "x.shape")
        inputs = inputs._replace(router_input=only_tokens(inputs.mask, router_input, 0))
    if given.token_ids is not None:
        inputs = inputs._replace(token_ids=checks.int32s("token_ids", given.token_ids))
        checks.shape("token_ids", inputs.token_ids, x.shape[:-1], "x.shape[:-1]")
    if given.expert_ids is not None:
        inputs = inputs._replace(expert_ids=checks.int32s("expert_ids", given.expert_ids))
        shape = *x.shape[:-1], settings.top_k
        checks.shape("expert_ids", inputs.expert_ids, shape, "[..., top_k]")
    return only_tokens(inputs.mask, x, 0), inputs


def only_tokens(mask: jax.Array | None, array: jax.Array, padding: int) -> jax.Array:
    return array if mask is None else jnp.where(mask[..., None], array, padding)


def _check_combination(settings: Settings, given: Inputs) -> None:
    names = "routes", "token_ids", "expert_ids"
    choosers = [name for name in names if getattr(given, name) is not None]
    if len(choosers) > 1:
        raise TypeError(f"{' and '.join(choosers)} each choose the experts. Pass only one.")
    if settings.routing_table_size and not choosers:
        raise TypeError("This layer looks its experts up by token, so it needs token_ids=[...].")
    if given.token_ids is not None and not settings.routing_table_size:
        raise TypeError("token_ids is for a layer with a routing table, but this one has none.")


def _checked_mask(mask: ArrayLike, x: jax.Array) -> jax.Array:
    mask = checks.array("mask", mask)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(
            "mask must hold booleans or integers, true for real tokens, "
            f"but its dtype is {mask.dtype}."
        )
    checks.shape("mask", mask, x.shape[:-1], "x.shape[:-1]")
    return mask.astype(bool)


def _checked_routes(routes: Routes, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    if not isinstance(routes, tuple | list) or len(routes) != 2:
        raise TypeError(
            "routes must be a pair (ids, weights), as `route` returns, "
            f"but got a value of type {type(routes).__name__}."
        )
    ids = checks.ids("routes' ids", routes[0], x)
    if routes[1] is None:
        raise TypeError(
            "routes' weights are None, which would weigh every expert by 1 and leave the router "
            "with no gradient. Pass weights, such as those from `route`, or jnp.ones(ids.shape)."
        )
    weights = checks.float32s("routes' weights", routes[1])
    checks.shape("routes' weights", weights, ids.shape, "ids.shape")
    return ids, weights
