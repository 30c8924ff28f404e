"""`accumulate`: a sum over micro-batches, with no pass over the weights that is not needed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from moe_jax._base.context import with_standard_promotion
from moe_jax._layer.variables import Frozen
from moe_jax._ops.summing import evaluate, value_of, with_casts

type Parts = dict[int, Any]  # The arrays and NNX variables of a pytree, by their first places.


def accumulate(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function that adds up `function(fixed, *microbatch)` over the micro-batches.

    It equals a `lax.scan` that adds each result to a running sum. But `fixed` is cast to 16 bits
    only once, and the kernels add the experts' gradients into their sums in place.

    >>> gradient = jax.grad(lambda w, x: (w * x).sum())
    >>> accumulate(gradient)(jnp.ones(2), jnp.array([[1.0, 2.0], [10.0, 20.0]])).tolist()
    [11.0, 22.0]

    Args:
      function: Takes pytrees of arrays, and returns one. It may change the NNX variables of
        `fixed` that are no weights, such as those of an `nnx.Rngs`.

    Returns:
      A function of `fixed`, such as the parameters, and then of one or more pytrees whose arrays
      all have a leading axis of micro-batches. Floats are summed, and returned, in at least
      float32, and integers in at least int32.
    """
    if not callable(function):
        raise TypeError(f"accumulate takes a function, but got a {type(function).__name__}.")

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def summed(tree: Any, places: Sequence[int], parts: Parts, microbatches: Any) -> Any:
        def step(parts: Parts, microbatch: Any) -> tuple[Any, Parts]:
            return function(tree.unflatten(parts[i] for i in places), *microbatch), parts

        return _add_up(step, parts, microbatches)

    def accumulated(fixed: Any, /, *microbatches: Any) -> Any:
        leaves, tree = jax.tree.flatten(fixed, lambda node: isinstance(node, nnx.Variable))
        places = _first_places(leaves)
        sums, changed = summed(tree, places, {i: leaves[i] for i in places}, microbatches)
        for place, variable in changed.items():
            leaves[place].update_from_state(variable)
        return sums

    return accumulated


def _first_places(leaves: Sequence[Any]) -> tuple[int, ...]:
    """Where each leaf first stands. A pytree alone would forget that two variables are one."""
    seen: dict[int, int] = {}
    return tuple(
        seen.setdefault(id(leaf), i) if isinstance(leaf, nnx.Variable) else i
        for i, leaf in enumerate(leaves)
    )


def _add_up(step: Callable[..., Any], parts: Parts, microbatches: Any) -> tuple[Any, Parts]:
    """The sums of `step`'s first result, and the parts that it changed, as it left them."""
    count = _count(microbatches)

    def microbatch(index: Any) -> Any:
        pick = functools.partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
        return jax.tree.map(pick, microbatches)

    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(parts, microbatch(0))
    trees: list[Any] = [*map(jax.tree.structure, shapes)]
    sums_tree, tree = trees
    before, after = jaxpr.invars[: tree.num_leaves], jaxpr.outvars[sums_tree.num_leaves :]
    is_new = tree.unflatten(old is not new for old, new in zip(before, after, strict=True))
    changing = [i for i in parts if _is_state(parts[i]) and any(jax.tree.leaves(is_new[i]))]
    constants = jax.tree.map(with_casts, parts)

    @with_standard_promotion
    def add(index: Any, carry: tuple[list[Any], Parts]) -> tuple[list[jax.Array], Parts]:
        totals, state = carry
        arguments = *tree.flatten_up_to(constants | state), *jax.tree.leaves(microbatch(index))
        results = list(map(value_of, evaluate(jaxpr, arguments, totals + [None] * len(after))))
        left = tree.unflatten(results[len(totals) :])
        return list(map(_widened, results[: len(totals)])), {i: left[i] for i in changing}

    # The first results start the sums, so that no zeros are written and read back.
    carry = add(0, ([None] * sums_tree.num_leaves, {}))
    totals, state = lax.fori_loop(1, count, add, carry) if count > 1 else carry
    return sums_tree.unflatten(totals), state


def _is_state(part: Any) -> bool:
    """Weights are not, although Flax's transforms may hand them back as if they had changed."""
    return isinstance(part, nnx.Variable) and not isinstance(part, nnx.Param | Frozen)


def _count(microbatches: Any) -> int:
    types = list(map(jax.typeof, jax.tree.leaves(microbatches)))
    lengths = {each.shape[0] if each.shape else 0 for each in types}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "After its first argument, an accumulated function takes arrays with one leading axis "
            f"of at least 1 micro-batch, but their shapes are {[each.shape for each in types]}."
        )
    if split := [str(each) for each in types if each.sharding.spec[0] is not None]:
        raise ValueError(
            f"The axis of micro-batches must not be sharded, but it is in {', '.join(split)}. "
            "Shard the tokens of each micro-batch instead."
        )
    return lengths.pop()


def _widened(result: jax.Array) -> jax.Array:
    if not any(jnp.issubdtype(result.dtype, kind) for kind in (jnp.number, jnp.bool)):
        raise TypeError(f"accumulate can only add up numbers, but a result is {result.dtype}.")
    least = jnp.float32 if jnp.issubdtype(result.dtype, jnp.floating) else jnp.int32
    return lax.convert_element_type(result, least if result.dtype.itemsize < 4 else result.dtype)
