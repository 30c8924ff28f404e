"""Spreads a grouped product over a mesh, so that its operands can stay where they lie."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding

from moe_jax._backends.products import Product
from moe_jax._base.context import warn_once
from moe_jax._base.meshes import mesh_of, over_open_axes
from moe_jax._quant.array import Matrix, QuantizedArray
from moe_jax._quant.format import scheme_of
from pallas_kernels.contract import vary_like

type Multiply = Callable[[Product, jax.Array, Matrix, jax.Array], jax.Array]  # On one device.
type Operands = tuple[jax.Array, Matrix, jax.Array]  # The left one, the right one, and the starts.

_WHOLE = "."  # Names an axis that is never split.


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that each of a product's four axes is split over."""

    product: Product
    mesh: Any
    axes: Mapping[str, tuple[str, ...]]

    @classmethod
    def of(cls, product: Product, operands: Operands, mesh: Any, specs: Iterable[jax.P]) -> Self:
        """`specs` has the operands' arrays' shardings, and then maybe the result's.

        Where they disagree, the rows stay, as they do when a model's weights are gathered for use.
        """
        sizes, names = product.sizes(*operands), [*_names(product, operands), product.kind.result]
        arrays = sorted(zip(names, specs, strict=False), key=lambda array: "m" not in array[0])
        axes: dict[str, tuple[str, ...]] = {}
        entries = (zip(own, spec.partitions, strict=False) for own, spec in arrays)
        for name, entry in itertools.chain(*entries):
            taken = {axis for each in axes.values() for axis in each}
            wanted = (entry,) if isinstance(entry, str) else entry or ()
            free = tuple(axis for axis in wanted if axis not in taken)
            step = _step(name, operands[1])
            if free and step and sizes[name] % (step * math.prod(map(mesh.shape.get, free))) == 0:
                axes.setdefault(name, free)
        return cls(product, mesh, axes)

    @classmethod
    def of_types(cls, product: Product, operands: Operands) -> Self:
        """For arrays or their types, which tell only of Explicit axes."""
        leaves = jax.tree.leaves(operands)
        types = [jax.typeof(a) if isinstance(a, jax.Array) else a for a in leaves]
        mesh = next((a.sharding.mesh for a in types if not a.sharding.mesh.empty), None)
        return cls.of(product, operands, mesh, (a.sharding.spec for a in types))

    @property
    def result_spec(self) -> jax.P:
        return self._spec(self.product.kind.result)

    def operand_specs(self, operands: Operands) -> Any:
        specs = map(self._spec, _names(self.product, operands))
        return jax.tree.unflatten(jax.tree.structure(operands), specs)

    def on_shard(self, multiply: Multiply, lhs: jax.Array, rhs: Any, starts: Any) -> jax.Array:
        product, axes, kind = self.product, self.axes, self.product.kind
        if "g" in axes:
            groups = (len(starts) - 1) // (devices := self._devices("g"))
            starts = lax.dynamic_slice_in_dim(starts, self._index("g") * groups, groups + 1)
            product = dataclasses.replace(product, live_share=product.live_share / devices)
        if "m" in axes:
            starts = (starts - self._index("m") * len(lhs)).clip(0, len(lhs))
        if kind.summed in axes:  # A share of a sum must not be rounded.
            product = dataclasses.replace(product, dtype=product.sum_dtype(lhs, rhs))
        operands = lhs, rhs, starts
        result = multiply(product, *vary_like(operands, operands))
        summed = tuple(axis for name in axes if name not in kind.result for axis in axes[name])
        return (lax.psum(result, summed) if summed else result).astype(self.product.dtype)

    def _spec(self, names: str) -> jax.P:
        return jax.P(*map(self.axes.get, names))

    def _devices(self, name: str) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes[name])

    def _index(self, name: str) -> jax.Array:
        return lax.axis_index(self.axes[name]).astype(jnp.int32)


def by_types(multiply: Multiply, product: Product, operands: Operands) -> jax.Array:
    """Splits it as the operands' types say, and so only over Explicit axes."""
    mesh, split = mesh_of(operands), Split.of_types(product, operands)
    if (devices := math.prod(mesh.shape[axis] for axis in mesh.auto_axes)) > 1:
        warn_once(
            f"grouped_matmul gathers its operands over the Auto axes {mesh.auto_axes}, and repeats "
            f"its work on each of {devices} devices. To split the work, make those axes Explicit "
            "or manual."
        )
    specs = split.operand_specs(operands)
    if mesh.explicit_axes:
        operands = jax.reshard(operands, _shardings(mesh, specs))
    run = over_open_axes(lambda *a: split.on_shard(multiply, *a), mesh, specs, split.result_spec)
    return run(*operands)


def for_compiler(context: Any) -> Any:
    """A lowering's context as `by_compiler` needs it, or None if XLA has no choices to tell of.

    JAX would put the mesh there only at the price of refusing abstract ones. But any mesh that can
    spell XLA's shardings will do, and one with an axis for each prime factor spells the most.
    """
    module, mesh = context.module_context, context.avals_out[0].sharding.mesh
    count = getattr(module.axis_context, "num_devices", 1)  # There is none in a `shard_map`.
    devices = tuple(module.backend.devices()[:count]) if module.backend else ()
    sizes = [factor for size in mesh.axis_sizes or (count,) for factor in _prime_factors(size)]
    is_open = len(set(sizes)) == 1 if mesh.empty else any(mesh.shape[a] > 1 for a in mesh.auto_axes)
    if count == 1 or len(devices) < count or not is_open or module.lowering_parameters.for_export:
        return None
    names = tuple(f"factor_{i}" for i in range(len(sizes)))
    spelling = AbstractMesh(tuple(sizes), names, (jax.sharding.AxisType.Auto,) * len(sizes))
    axes = dataclasses.replace(
        module.axis_context, device_assignment=devices, abstract_mesh=spelling
    )
    return context.replace(module_context=module.replace(axis_context=axes))


def by_compiler(multiply: Multiply, product: Product, operands: Operands) -> jax.Array:
    """Splits it as XLA shards the arrays around it, which for Auto axes only XLA knows."""

    def partition(mesh: Any, shapes: Any, result: Any) -> Any:
        specs = (each.sharding.spec for each in jax.tree.leaves((shapes, result)))
        split = Split.of(product, shapes, mesh, specs)
        shardings = _shardings(mesh, (split.result_spec, split.operand_specs(shapes)))

        def on_shard(*shards: Any) -> jax.Array:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # The caller's has no say.
                return split.on_shard(multiply, *shards)

        return mesh, on_shard, *shardings

    # XLA replaces the body, which is there only for its type.
    shape = product.shape(*operands)
    call = custom_partitioning(lambda lhs, rhs, starts: jnp.zeros(shape, product.dtype))
    rule = _sharding_rule(product, operands)
    # Shardy wants them in the order in which the rule first names them.
    summed = tuple(dict.fromkeys(n for n in rule if n in "mgkn" and n not in product.kind.result))
    call.def_partition(partition, sharding_rule=rule, reduction_factors=summed)
    result, typed = call(*operands), Split.of_types(product, operands)
    if not typed.axes:
        return result
    return jax.reshard(result, NamedSharding(typed.mesh, typed.result_spec))


def _sharding_rule(product: Product, operands: Operands) -> str:
    """In Shardy's notation, where axes of one name must have one size."""
    sizes = product.sizes(*operands)
    arrays = zip(_names(product, operands), jax.tree.leaves(operands), strict=True)
    terms = (
        " ".join(
            name if sizes.get(name) == size else f"x{i}_{j}"
            for j, (name, size) in enumerate(zip(names, array.shape, strict=True))
        )
        for i, (names, array) in enumerate(arrays)
    )
    return f"{', '.join(terms)} -> {' '.join(product.kind.result)}"


def _names(product: Product, operands: Operands) -> list[str]:
    """Of the axes of each of the operands' arrays."""
    rhs, of_rhs = operands[1], [product.kind.rhs]
    if isinstance(rhs, QuantizedArray):  # A scale that spans all columns is needed by every shard.
        of_rhs = [
            f"g{_WHOLE}{'n' if a.shape[2:3] != (1,) else _WHOLE}{_WHOLE}"[: a.ndim]
            for a in jax.tree.leaves(rhs)
        ]
    return [product.kind.lhs, *of_rhs, _WHOLE]


def _step(name: str, rhs: Matrix) -> int | None:
    """What a shard's length along this axis must be a multiple of. None if it stays whole."""
    steps: dict[str, int | None] = {_WHOLE: None}
    if isinstance(rhs, QuantizedArray):
        steps |= {"k": None, "n": scheme_of(rhs.format).columns or 1}
    return steps.get(name, 1)


def _prime_factors(number: int) -> list[int]:
    least = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [] if least is None else [least, *_prime_factors(number // least)]


def _shardings(mesh: Any, specs: Any) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
