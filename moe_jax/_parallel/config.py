"""What a user says about parallelism."""

import dataclasses

from jax.sharding import AbstractMesh, Mesh

from moe_jax._base import checks
from moe_jax._parallel.dispatch import STRATEGIES

type AxisNames = str | tuple[str, ...] | None
ROLES = "expert_axis", "tensor_axis", "data_axis", "fsdp_axis"


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Which axes of a mesh split the layer, and how. Each role takes a name, a tuple, or None.

    >>> import jax
    >>> from flax import nnx
    >>> from moe_jax import MoE
    >>> mesh = jax.make_mesh((1,), ("expert",))
    >>> parallel = Parallel(mesh, expert_axis="expert")
    >>> layer = MoE(16, 32, num_experts=4, top_k=2, parallel=parallel, rngs=nnx.Rngs(0))
    >>> layer.w_up[...].sharding.spec
    P('expert', None, None)

    Attributes:
      mesh: By default, the one that `jax.set_mesh` or an enclosing `jax.shard_map` has set.
      expert_axis: Splits the experts and the tokens; tokens travel to their experts and back.
      tensor_axis: Splits each expert's intermediate size; its devices see the same tokens.
      data_axis: Splits the tokens.
      fsdp_axis: Splits the tokens, and the matrices' hidden size, which is gathered for each call.
        It may repeat names of `data_axis`.
      dispatch: How tokens travel: "all_to_all", "ragged", "ring", "all_gather", or "auto".
      capacity_factor: If set, an expert takes at most ⌈capacity_factor · T · k / E⌉ of the pairs of
        each device's T tokens, the earliest ones, and the rest are dropped.
    """

    mesh: Mesh | AbstractMesh | None = None
    expert_axis: AxisNames = None
    tensor_axis: AxisNames = None
    data_axis: AxisNames = None
    fsdp_axis: AxisNames = None
    dispatch: str = "auto"
    capacity_factor: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | AbstractMesh | None):
            raise TypeError(f"mesh must be a jax.sharding.Mesh or None, but got {self.mesh!r}.")
        checks.choice("dispatch", self.dispatch, ("auto", *STRATEGIES))
        if self.capacity_factor is not None:
            checks.number("capacity_factor", self.capacity_factor)
            if self.capacity_factor <= 0:
                raise ValueError(
                    f"capacity_factor must be positive, but got {self.capacity_factor}."
                )
        expert, tensor, data, fsdp = (axes_for(self, role) for role in ROLES)
        names = [*expert, *tensor, *fsdp, *(name for name in data if name not in fsdp)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"{repeated[0]!r} is named twice. Only data_axis and fsdp_axis may share an axis."
            )


def axes_for(parallel: Parallel, role: str) -> tuple[str, ...]:
    """The names that a role such as "expert_axis" has, as a tuple."""
    value = getattr(parallel, role)
    names = () if value is None else value if isinstance(value, tuple) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{role} must be a name, a tuple of names or None, but got {value!r}.")
    return names
