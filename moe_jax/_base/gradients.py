"""Values that take their gradient from elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def with_gradient_of(value: jax.Array, stand_in: jax.Array) -> jax.Array:
    """`value`, differentiated as if it were `stand_in`, whose own values XLA then drops."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[1]))


def of_only(
    moving: Sequence[int], function: Callable[..., Any], leaves: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`function` of the leaves at these places, and those leaves. Frozen ones get no gradient."""

    def of_moved(*moved: jax.Array) -> Any:
        return function(*(dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))).values())

    return of_moved, [leaves[i] for i in moving]


def unless_differentiated(
    fast: Callable[..., jax.Array], plain: Callable[..., jax.Array], *operands: Any
) -> jax.Array:
    """`fast(*operands)`, which has no derivative. Where one is needed, `plain` takes its place."""
    leaves, tree = jax.tree.flatten(operands)

    def differentiate(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        function, moved = of_only(
            moving, lambda *leaves: plain(*jax.tree.unflatten(tree, leaves)), primals
        )
        return jax.jvp(function, moved, [tangents[i] for i in moving])

    either = jax.custom_jvp(lambda *leaves: fast(*jax.tree.unflatten(tree, leaves)))
    either.defjvp(differentiate, symbolic_zeros=True)
    return either(*leaves)
