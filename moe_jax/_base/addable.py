"""Marks a result that its kernel could just as well add to a running sum."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def addable(result: jax.Array, add_to: Callable[..., jax.Array], *operands: Any) -> jax.Array:
    """`result`. For a float32 `total`, `add_to(total, *operands)` must be `total + result`.

    `add_to` may not close over a traced array.
    """
    leaves, tree = jax.tree.flatten(operands)

    def on_leaves(total: jax.Array, *leaves: jax.Array) -> jax.Array:
        return add_to(total, *jax.tree.unflatten(tree, leaves))

    return addable_p.bind(result, *leaves, add_to=on_leaves)


addable_p = core.Primitive("moe_addable")
addable_p.def_impl(lambda result, *_, add_to: result)
addable_p.def_abstract_eval(lambda result, *_, add_to: result)
mlir.register_lowering(addable_p, lambda _, result, *__, add_to: [result])
# Transformed further, it is the plain result.
for _rules in batching.primitive_batchers, ad.primitive_jvps:
    _rules[addable_p] = lambda leaves, others, add_to: (leaves[0], others[0])
