"""One primitive for the three grouped products, so that every transformation stays among them.

Derivatives of any order, forward or reverse, thus run on the kernels. Each product gets its back
end when it is lowered, by its own dtypes and by its shape on one device.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding

from moe_jax._backends.choice import choose_backend
from moe_jax._backends.problem import Problem
from moe_jax._backends.products import Kind, Product
from moe_jax._backends.staging import Target
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.meshes import global_axes, mesh_of
from moe_jax._parallel.grouped import Split, by_compiler, by_types, for_compiler
from moe_jax._quant.array import Matrix, QuantizedArray
from moe_jax._tuning.lookup import tactic_for
from pallas_kernels.contract import owners, vary_like


@dataclasses.dataclass(frozen=True)
class Call:
    product: Product
    target: Target
    casts: tuple[jnp.dtype, jnp.dtype] | None  # What a dot algorithm makes of the two operands.
    effects: frozenset[Any] = frozenset()  # Kernels have them when they are interpreted.

    def __call__(self, lhs: jax.Array, rhs: Matrix, starts: jax.Array) -> jax.Array:
        """Group g is rows `starts[g]` to `starts[g + 1]`."""
        operands = lhs, rhs, starts
        leaves, tree = jax.tree.flatten(vary_like(operands, operands))
        return _product_p.bind(*leaves, call=self, tree=tree)

    def checked(self, *operands: Any) -> "Call":
        """Raises now, rather than when it is lowered, if no back end can run this."""
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), operands)
        jaxpr = jax.make_jaxpr(functools.partial(self.on_device, self.product))(*shapes)
        return dataclasses.replace(self, effects=frozenset(jaxpr.effects))

    def on_device(self, product: Product, lhs: jax.Array, rhs: Any, starts: jax.Array) -> jax.Array:
        if self.casts is not None:
            rhs = rhs if isinstance(rhs, QuantizedArray) else _rounded(rhs, self.casts[1])
            lhs = _rounded(lhs, self.casts[0])
        return self.target.run(_multiply, self.target.backend, product, lhs, rhs, starts)

    def derivative(self, swaps: bool = False, **changes: Any) -> "Call":
        product = dataclasses.replace(self.product, is_derivative=True, **changes)
        casts = self.casts[::-1] if self.casts and swaps else self.casts
        return dataclasses.replace(self, product=product, casts=casts)

    def __repr__(self) -> str:
        return f"{self.product.kind.name.lower()} on {self.target.backend}"


def _rounded(array: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """XLA would drop a cast that the back end undoes."""
    return array if array.dtype == dtype else lax.optimization_barrier(array.astype(dtype))


def _multiply(name: str, product: Product, lhs: jax.Array, rhs: Any, starts: Any) -> jax.Array:
    sizes = product.sizes(lhs, rhs, starts)
    checks.rows("M, the number of rows,", sizes["m"])
    backend = choose_backend(name, Problem.of_product(product, lhs, rhs, sizes))
    if 0 in sizes.values():
        return vary_like(jnp.zeros(product.shape(lhs, rhs, starts), product.dtype), lhs)
    return backend.grouped_matmul(product, lhs, rhs, starts, tactic_for)


def _result_type(*leaves: Any, call: Call, tree: Any) -> Any:
    operands, product = jax.tree.unflatten(tree, leaves), call.product
    split, lhs = Split.of_types(product, operands), leaves[0]
    sharding = NamedSharding(split.mesh or lhs.sharding.mesh, split.result_spec)
    shape = product.shape(*operands)
    result = lhs.update(shape=shape, dtype=product.dtype, sharding=sharding, weak_type=False)
    return result, set(call.effects)


def _lower(context: Any, *values: Any, call: Call, tree: Any) -> Any:
    call = dataclasses.replace(call, target=call.target.at_lowering(context))
    partitioned = for_compiler(context)

    @with_standard_promotion
    def run(*leaves: jax.Array) -> jax.Array:
        operands = jax.tree.unflatten(tree, leaves)
        if partitioned:
            return by_compiler(call.on_device, call.product, operands)
        if global_axes(operands):
            return by_types(call.on_device, call.product, operands)
        return call.on_device(call.product, *operands)

    return mlir.lower_fun(run, multiple_results=False)(partitioned or context, *values)


def _differentiate(primals: Any, tangents: Any, *, call: Call, tree: Any) -> Any:
    lhs, rhs, starts = jax.tree.unflatten(tree, primals)
    result, linear, terms = call(lhs, rhs, starts), call.derivative(), []
    if not isinstance(tangents[0], ad.Zero):
        terms.append(linear(tangents[0], rhs, starts))
    if not isinstance(tangents[1], ad.Zero) and not isinstance(rhs, QuantizedArray):
        terms.append(linear(lhs, tangents[1], starts))
    if not terms or not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(lax.add, terms)


def _transpose(cotangent: Any, *leaves: Any, call: Call, tree: Any) -> list[Any]:
    """The result and the operand that it is linear in change places."""
    gradients: list[Any] = [None] * len(leaves)
    if isinstance(cotangent, ad.Zero):
        return gradients
    (lhs, rhs, starts), kind = jax.tree.unflatten(tree, leaves), call.product.kind
    side = 0 if ad.is_undefined_primal(lhs) else 1
    arrays = {kind.lhs: lhs, kind.rhs: rhs, kind.result: cotangent}
    other = next(each for each in Kind if each.result == kind.value[side])
    own = leaves[side].aval
    # An operand keeps its own cast if it changes sides.
    swaps = other.lhs == kind.rhs or other.rhs == kind.lhs
    gradient = call.derivative(swaps, kind=other, dtype=own.dtype)
    gradients[side] = _sharded_as(gradient(arrays[other.lhs], arrays[other.rhs], starts), own)
    return gradients


@with_standard_promotion
def _map(leaves: Sequence[Any], axes: Sequence[int | None], *, call: Call, tree: Any) -> Any:
    def one(*leaves: jax.Array) -> jax.Array:
        return _product_p.bind(*leaves, call=call, tree=tree)

    if call.product.kind is Kind.OUTER or any(axis is not None for axis in axes[1:-1]):
        in_front = [
            jnp.moveaxis(a, i, 0) for a, i in zip(leaves, axes, strict=True) if i is not None
        ]

        def element(mapped: list[jax.Array]) -> jax.Array:
            own = iter(mapped)
            return one(*(a if i is None else next(own) for a, i in zip(leaves, axes, strict=True)))

        return lax.map(element, in_front), 0
    lhs, starts = jax.vmap(lambda *a: a, (axes[0], axes[-1]))(leaves[0], leaves[-1])
    return _with_merged_groups(lambda lhs, starts: one(lhs, *leaves[1:-1], starts), lhs, starts), 0


def _with_merged_groups(multiply: Any, lhs: jax.Array, starts: jax.Array) -> jax.Array:
    """One call, in which each group has its rows from all the elements."""
    (elements, rows, depth), mesh = lhs.shape, mesh_of((lhs, starts))
    if mesh.explicit_axes:  # An explicitly sharded axis cannot be sorted.
        lhs = jax.reshard(lhs, NamedSharding(mesh, jax.P()))
    # The rows before the first group count as one more, and so do those after the last.
    group_of_row = jax.vmap(lambda ends: owners(jnp.append(ends, rows), rows))(starts)
    order = jnp.argsort(group_of_row.ravel(), stable=True)
    merged = multiply(lhs.reshape(elements * rows, depth)[order], starts.sum(0, jnp.int32))
    return merged[jnp.argsort(order)].reshape(elements, rows, merged.shape[1])


def _sharded_as(array: jax.Array, model: Any) -> jax.Array:
    return jax.reshard(array, model.sharding) if model.sharding.mesh.explicit_axes else array


_product_p = core.Primitive("moe_grouped_matmul")
_product_p.def_impl(functools.partial(xla.apply_primitive, _product_p))
_product_p.def_effectful_abstract_eval(_result_type)
mlir.register_lowering(_product_p, _lower)
ad.primitive_jvps[_product_p] = _differentiate
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _map
