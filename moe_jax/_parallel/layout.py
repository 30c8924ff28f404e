"""A `Parallel` on the mesh at hand: where each array lies, and how to get at the shards."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from moe_jax._base import checks
from moe_jax._base.context import warn_once
from moe_jax._base.meshes import mapped_axes, mesh_of, over_open_axes
from moe_jax._experts.weights import EVERY_AXES, MATRICES, SHARED
from moe_jax._parallel.config import ROLES, TOKEN_ROLES, Parallel, axes_for
from moe_jax._quant.array import ARRAY_FIELDS, QuantizedArray, abstract_matrix
from moe_jax._quant.format import WeightFormat, scheme_of
from pallas_kernels.contract import WIDTH_STEP

type Axes = tuple[str, ...]

_ROLE_OF = {"E": "expert_axis", "H": "fsdp_axis", "I": "tensor_axis"}
_MEANING_OF = {"E": "the number of experts", "H": "the hidden size", "I": "the intermediate size"}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Inside a `shard_map`, whose axes are called manual, arrays are already this device's."""

    parallel: Parallel
    mesh: Mesh | AbstractMesh
    # Whether the tensor axis deals out whole experts, since it would cut a format's blocks.
    deals_experts: bool = False
    splits_shared: bool = False  # Whether it splits the shared expert's I.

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
        for role in ROLES:
            names = axes_for(parallel, role)
            for name in names:
                checks.choice(role, name, mesh.axis_names)
            in_order = tuple(sorted(names, key=mesh.axis_names.index))
            if names != in_order:  # Some collectives take axes in no other order.
                raise ValueError(f"{role} must be in the mesh's order, {in_order}, not {names}.")
            if len({name in mesh.manual_axes for name in names}) > 1:
                raise ValueError(f"A shard_map must make all of {role}, {names}, manual, or none.")
        return cls(parallel, mesh)

    @classmethod
    def implied(cls, x: jax.Array, *others: Any) -> Self | None:
        """With no `Parallel`, tokens are split over every axis of a mesh that may split them."""
        mesh, spec = mesh_of((x, others)), jax.typeof(x).sharding.spec
        splitting = {*mesh.auto_axes, *jax.tree.leaves(tuple(spec)[: x.ndim - 1])}
        axes = tuple(name for name in mesh.axis_names if name in splitting - mapped_axes())
        layout = cls(Parallel(data_axis=axes), mesh)
        if layout.size(layout.open(tuple(set(mesh.axis_names) - mapped_axes()))) == 1:
            return None
        explicit = [tuple(jax.typeof(array).sharding.spec) for array in jax.tree.leaves(others)]
        if layout.size(axes) == 1:
            warn_once(
                "moe_jax repeats its work on every device, as no Explicit axis splits the tokens. "
                "Split them, or pass parallel=moe_jax.Parallel(...)."
            )
        elif jax.tree.leaves(explicit) or sum(size > 1 for size in mesh.shape.values()) > 1:
            warn_once(
                f"moe_jax splits the tokens over {axes}, and gives every device all the weights. "
                "To split those too, pass parallel=moe_jax.Parallel(...)."
            )
        return layout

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
        return self.axes(*TOKEN_ROLES)

    def expert_groups(self) -> np.ndarray:
        """The devices that exchange tokens, by [exchange, rank].

        Tracing hides those of an ambient mesh. Then all the devices count as one exchange.
        """
        if not isinstance(mesh := self.parallel.mesh, Mesh):
            return np.array([jax.devices()])
        axes = [mesh.axis_names.index(name) for name in self.expert_axes]
        last = np.moveaxis(mesh.devices, axes, range(-len(axes), 0))
        return last.reshape(-1, self.size(self.expert_axes))

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[name] for name in axes)

    def open(self, axes: Axes) -> Axes:
        """Those of `axes` that arrays are not split along already."""
        return tuple(name for name in axes if name not in self.mesh.manual_axes)

    @property
    def is_on_shard(self) -> bool:
        return self.mesh.are_all_axes_manual

    def on_shard(self) -> Self:
        """This layout, inside its own `shard_map`."""
        return dataclasses.replace(self, mesh=jax.sharding.get_abstract_mesh())

    def splits(self, name: str) -> tuple[Axes, ...]:
        """The mesh axes along each axis of an expert's array. FSDP is only for matrices."""
        along = {axis: self.axes(role) for axis, role in _ROLE_OF.items()} | {"R": ()}
        own_name = name.removeprefix(SHARED)
        axes = EVERY_AXES[own_name]
        if own_name not in MATRICES:
            along["H"] = ()
        if name != own_name:
            axes, along["I"] = axes[1:], along["I"] if self.splits_shared else ()
        elif self.deals_experts:
            along |= {"E": along["E"] + along["I"], "I": ()}
        return tuple(along[axis] for axis in axes)

    def metadata(self, name: str) -> dict[str, Any]:
        """Flax's way to say how that array is split. It has none for one that is split already."""
        if self.mesh.manual_axes:
            return {}
        names = tuple(jax.P(*(axes or None for axes in self.splits(name))))
        return {"out_sharding": names} | ({"mesh": self.mesh} if self.parallel.mesh else {})

    def manual_shards(self, name: str) -> tuple[int, ...]:
        """Into how many parts each axis of that array has been split already."""
        return tuple(self.size(axes) // self.size(self.open(axes)) for axes in self.splits(name))

    def specs(self, name: str, array: Any, keep: Callable[[Axes], Axes] = tuple) -> Any:
        """A `PartitionSpec` for each leaf of a parameter, with the axes that `keep` keeps."""
        if name.removeprefix(SHARED) not in EVERY_AXES:
            return jax.P()
        names = tuple(keep(axes) or None for axes in self.splits(name))
        if not isinstance(array, QuantizedArray):
            return jax.P(*names)
        # A scale that spans a whole axis is needed by every shard of that axis.
        stack, block = names[:-2], zip(names[-2:], scheme_of(array.format).block, strict=True)
        per_group = jax.P(*stack, *(axes if size else None for axes, size in block))
        own = {"codes": jax.P(*names, None), "scales": per_group, "zero_points": per_group}
        specs: Any = {
            field: own.get(field, jax.P(*stack))
            for field in ARRAY_FIELDS
            if getattr(array, field) is not None
        }
        return dataclasses.replace(array, **specs)

    def fit(self, sizes: Mapping[str, int], weight_format: WeightFormat | None) -> Self:
        """For routed experts of this E, H and I in all. Raises unless the mesh divides those."""
        devices = {axis: self.size(self.axes(role)) for axis, role in _ROLE_OF.items()}
        units, deals_experts = dict.fromkeys(devices, 1), False
        if weight_format is not None:
            units["H"] = units["I"] = _unit_of(weight_format)
            can_deal = devices["I"] > 1 and sizes["E"] % (devices["E"] * devices["I"]) == 0
            deals_experts = can_deal and self._cuts_a_block(sizes["I"], weight_format)
        for axis in "EH" if deals_experts else "EHI":
            size, unit = sizes[axis], units[axis]
            if devices[axis] > 1 and size % (devices[axis] * unit):
                fitting = [1, *(n for n in range(2, size + 1) if size % (n * unit) == 0)]
                blocks = f" into whole blocks of {unit}" if unit > 1 else ""
                raise ValueError(
                    f"{_ROLE_OF[axis]} has {devices[axis]} devices, which cannot split "
                    f"{_MEANING_OF[axis]}, {size},{blocks or ' evenly'}. These numbers of devices "
                    f"would work: {', '.join(map(str, fitting))}."
                )
        return dataclasses.replace(self, deals_experts=deals_experts)

    def fit_shared(self, hidden: int, inner: int, weight_format: WeightFormat | None) -> Self:
        """For a shared expert. Where the tensor axis cannot split it, each device has all of I."""
        try:
            self.fit({"E": 0, "H": hidden, "I": 0}, weight_format)
        except ValueError as error:
            advice = " Or pass shared_weight_format=None." * bool(weight_format)
            raise ValueError(f"For the shared expert, {error}{advice}") from error
        if weight_format is None or self.size(self.tensor_axes) == 1:
            splits_shared = inner % self.size(self.tensor_axes) == 0
        else:
            splits_shared = not self._cuts_a_block(inner, weight_format)
        return dataclasses.replace(self, splits_shared=splits_shared)

    def _cuts_a_block(self, inner: int, weight_format: WeightFormat) -> bool:
        """Of the format or of the kernels, if the tensor axis split an I of this size."""
        return inner % (self.size(self.tensor_axes) * max(_unit_of(weight_format), WIDTH_STEP)) > 0

    def rounding_to(
        self, compute_format: WeightFormat, experts: int, may_deal: bool = True
    ) -> Self:
        """For a fitted layout whose devices each round their own shards, as `quantize` would.

        A slice of I lacks the values for a scale that spans all of it, so it takes whole experts.
        """
        scheme, devices = scheme_of(compute_format), self.size(self.tensor_axes)
        spans = (
            None in scheme.block or abstract_matrix((1, 1), compute_format).global_scale is not None
        )
        if not spans or devices == 1 or self.deals_experts:
            return self
        if scheme.round_rows is not None:
            cause = "whole experts would round the activations otherwise than its quantised slices"
        elif not may_deal:
            cause = "the shard_map has cut the experts already"
        elif experts % (sharing := devices * self.size(self.expert_axes)):
            cause = f"{sharing} devices cannot share {experts} whole experts"
        else:
            return dataclasses.replace(self, deals_experts=True)
        raise ValueError(
            f"tensor_axis would cut scales of compute_format={compute_format.name!r} that span the "
            f"intermediate size, and {cause}. Use an expert axis, or a format with only block "
            "scales, such as 'fp8_block'."
        )

    def shard_map(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        if self.is_on_shard:
            return function
        return jax.jit(over_open_axes(function, self.mesh, in_specs, out_specs))

    def replicate(self, array: jax.Array) -> jax.Array:
        return self.shard_map(lambda array: array, jax.P(), jax.P())(array)

    def by_expert(self, name: str, function: Callable[[Any], Any], stack: Any) -> Any:
        """Applies `function` to each device's own experts of these matrices, gathered whole."""
        layers, axes = (None,) * (stack.ndim - 3), sum(self.splits(name)[:-2], ())
        spec = jax.P(*layers, axes) if axes else jax.P()
        if explicit := tuple(n for n in axes if n in self.mesh.explicit_axes):
            stack = jax.reshard(stack, jax.NamedSharding(self.mesh, jax.P(*layers, explicit)))
        elif self.mesh.explicit_axes:
            stack = jax.reshard(stack, jax.NamedSharding(self.mesh, jax.P()))
        return self.shard_map(function, spec, spec)(stack)


def _unit_of(weight_format: WeightFormat) -> int:
    """How many of a matrix's inputs must stay on one device."""
    scheme = scheme_of(weight_format)
    return max(scheme.packing.depth, scheme.block[0] or 1)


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
