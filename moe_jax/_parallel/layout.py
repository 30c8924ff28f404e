"""A `Parallel` on the mesh at hand: where each array lies, and how to get at the shards."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from moe_jax._base import checks
from moe_jax._experts.weights import AXES, MATRICES
from moe_jax._parallel.config import ROLES, Parallel, axes_for
from moe_jax._quant.array import ARRAY_FIELDS, QuantizedArray
from moe_jax._quant.format import WeightFormat, scheme_of

type Axes = tuple[str, ...]

_ROLE_OF = {"E": "expert_axis", "H": "fsdp_axis", "I": "tensor_axis"}
_MEANING_OF = {"E": "the number of experts", "H": "the hidden size", "I": "the intermediate size"}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Inside a `shard_map`, whose axes are called manual, arrays are already this device's."""

    parallel: Parallel
    mesh: Mesh | AbstractMesh

    @classmethod
    def of(cls, parallel: Parallel) -> Self:
        checks.instance("parallel", parallel, Parallel)
        ambient = jax.sharding.get_abstract_mesh()
        mesh = ambient if parallel.mesh is None or ambient.manual_axes else parallel.mesh
        if mesh.empty:
            raise ValueError("Parallel has no mesh. Give it one, or call this under jax.set_mesh.")
        if parallel.mesh and not ambient.empty and parallel.mesh.shape_tuple != ambient.shape_tuple:
            raise ValueError(
                f"Parallel's mesh has shape {dict(parallel.mesh.shape)}, but the one in force has "
                f"{dict(ambient.shape)}. Use the same one."
            )
        if mesh.manual_axes and not mesh.are_all_axes_manual:
            raise ValueError(
                f"This shard_map leaves some of {mesh.axis_names} automatic, and gradients cannot "
                "pass through a second one inside it. Make every axis manual."
            )
        for role in ROLES:
            names = axes_for(parallel, role)
            for name in names:
                checks.choice(role, name, mesh.axis_names)
            in_order = tuple(sorted(names, key=mesh.axis_names.index))
            if names != in_order:  # Some collectives take axes in no other order.
                raise ValueError(f"{role} must be in the mesh's order, {in_order}, not {names}.")
        return cls(parallel, mesh)

    def axes(self, *roles: str) -> Axes:
        """In the mesh's order, in which tokens likely lie already."""
        named = {name for role in roles for name in axes_for(self.parallel, role)}
        return tuple(name for name in self.mesh.axis_names if name in named)

    @property
    def expert_axes(self) -> Axes:
        return self.axes("expert_axis")

    @property
    def tensor_axes(self) -> Axes:
        return self.axes("tensor_axis")

    @property
    def token_axes(self) -> Axes:
        return self.axes("data_axis", "fsdp_axis", "expert_axis")

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def open(self, axes: Axes) -> Axes:
        """`axes`, unless arrays are split along them already."""
        return () if self.is_on_shard else axes

    @property
    def is_on_shard(self) -> bool:
        return bool(self.mesh.manual_axes)

    def splits(self, name: str) -> tuple[Axes, ...]:
        """The mesh axes along each axis of the experts' array. Biases are too small for FSDP."""
        return tuple(
            () if axis == "H" and name not in MATRICES else self.axes(_ROLE_OF[axis])
            for axis in AXES[name]
        )

    def metadata(self, name: str) -> dict[str, Any]:
        """Flax's way to say how that array is split. It has none for one that is split already."""
        if self.is_on_shard:
            return {}
        names = tuple(jax.P(*(axes or None for axes in self.splits(name))))
        return {"out_sharding": names} | ({"mesh": self.mesh} if self.parallel.mesh else {})

    def manual_shards(self, name: str) -> tuple[int, ...]:
        """Into how many parts each axis of that array has been split already."""
        return tuple(self.size(axes) // self.size(self.open(axes)) for axes in self.splits(name))

    def specs(self, name: str, array: Any, keep: Callable[[Axes], Axes] = tuple) -> Any:
        """A `PartitionSpec` for each leaf of a parameter, with the axes that `keep` keeps."""
        if name not in AXES:
            return jax.P()
        names = tuple(keep(axes) or None for axes in self.splits(name))
        if not isinstance(array, QuantizedArray):
            return jax.P(*names)
        # A scale that spans a whole axis is needed by every shard of that axis.
        block = zip(names[1:], scheme_of(array.format).block, strict=True)
        per_group = jax.P(names[0], *(axes if size else None for axes, size in block))
        own = {"codes": jax.P(*names, None), "scales": per_group, "zero_points": per_group}
        specs: Any = {
            field: own.get(field, jax.P(names[0]))
            for field in ARRAY_FIELDS
            if getattr(array, field) is not None
        }
        return dataclasses.replace(array, **specs)

    def check(self, sizes: Mapping[str, int], weight_format: WeightFormat | None) -> None:
        """Raises unless the mesh divides the whole layer's E, H and I."""
        for axis, size in sizes.items():
            unit, role = 1, _ROLE_OF[axis]
            if weight_format is not None and axis != "E":
                scheme = scheme_of(weight_format)
                unit = max(scheme.packing.depth, scheme.block[0] or 1)
            devices = self.size(self.axes(role))
            if devices > 1 and size % (devices * unit):
                fitting = [1, *(n for n in range(2, size + 1) if size % (n * unit) == 0)]
                blocks = f" into whole blocks of {unit}" if unit > 1 else ""
                raise ValueError(
                    f"{role} has {devices} devices, which cannot split {_MEANING_OF[axis]}, "
                    f"{size},{blocks or ' evenly'}. These numbers of devices would work: "
                    f"{', '.join(map(str, fitting))}."
                )

    def shard_map(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        if self.is_on_shard:
            return function
        mesh = None if jax.sharding.get_abstract_mesh().axis_names else self.mesh
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))

    def replicate(self, array: jax.Array) -> jax.Array:
        return self.shard_map(lambda array: array, jax.P(), jax.P())(array)

    def by_expert(self, function: Callable[[Any], Any], stack: Any) -> Any:
        """Applies `function` to each device's own experts of [..., E, K, N], gathered whole."""
        layers = (None,) * (stack.ndim - 3)
        spec = jax.P(*layers, self.expert_axes or None)
        if explicit := tuple(n for n in self.expert_axes if n in self.mesh.explicit_axes):
            stack = jax.reshard(stack, jax.NamedSharding(self.mesh, jax.P(*layers, explicit)))
        elif self.mesh.explicit_axes:
            stack = jax.reshard(stack, jax.NamedSharding(self.mesh, jax.P()))
        return self.shard_map(function, spec, spec)(stack)


def each_split(function: Callable[[jax.Array, int, Any], jax.Array], tree: Any, specs: Any) -> Any:
    """Applies `function(array, dimension, mesh axes)` for each split dimension of each array."""

    def apply(array: jax.Array, spec: jax.P) -> jax.Array:
        for dimension, axes in enumerate(spec):
            array = function(array, dimension, axes) if axes else array
        return array

    return jax.tree.map(apply, tree, specs)


def own_part(array: jax.Array, dimension: int, axes: Any) -> jax.Array:
    size = array.shape[dimension] // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(array, lax.axis_index(axes) * size, size, dimension)
