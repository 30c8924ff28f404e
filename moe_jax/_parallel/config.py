"""What a user says about parallelism."""

import dataclasses
import math

import jax
from jax.sharding import AbstractMesh, Mesh

from moe_jax._base import checks
from moe_jax._parallel.dispatch import STRATEGIES, choose_strategy
from moe_jax._parallel.dispatch.exchange import Traffic

type AxisNames = str | tuple[str, ...] | None
ROLES = "expert_axis", "tensor_axis", "data_axis", "fsdp_axis"
TOKEN_ROLES = "data_axis", "fsdp_axis", "expert_axis"


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Which axes of a mesh split the layer, and how. Each role takes a name, a tuple, or None.

    >>> from flax import nnx
    >>> from moe_jax import MoE
    >>> mesh = jax.make_mesh((1,), ("expert",))
    >>> parallel = Parallel(mesh, expert_axis="expert")
    >>> layer = MoE(16, 32, num_experts=4, top_k=2, parallel=parallel, rngs=nnx.Rngs(0))
    >>> layer.w_up[...].sharding.spec
    P('expert', None, None)
    >>> parallel.explain(tokens=4096, num_experts=4, top_k=2)
    'No token travels, since one rank holds all the experts.'

    Attributes:
      mesh: By default, the one that `jax.set_mesh` or an enclosing `jax.shard_map` has set.
      expert_axis: Splits the experts and the tokens; tokens travel to their experts and back.
      tensor_axis: Splits each expert's intermediate size; its devices see the same tokens.
      data_axis: Splits the tokens.
      fsdp_axis: Splits the tokens, and the matrices' hidden size, which is gathered for each call.
        It may repeat names of `data_axis`.
      dispatch: How tokens travel: "auto", "all_to_all", "ragged", "ring", "all_gather", "direct"
        or "direct_ring".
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

    def explain(
        self, tokens: int, num_experts: int, top_k: int, *, batch_invariant: bool = False
    ) -> str:
        """Says which strategy a call with this many tokens in all takes, and why.

        The logger "moe_jax" says the same at the level INFO, whenever a call is traced.
        """
        for name, value in {"tokens": tokens, "num_experts": num_experts, "top_k": top_k}.items():
            checks.count(name, value)
        checks.flag("batch_invariant", batch_invariant)
        mesh = self.mesh or jax.sharding.get_abstract_mesh()
        splitting = {name for role in TOKEN_ROLES for name in axes_for(self, role)}
        for name in splitting:
            checks.choice("Each axis of Parallel", name, mesh.axis_names)
        ranks = math.prod(mesh.shape[name] for name in axes_for(self, "expert_axis"))
        own = -(-tokens // math.prod(mesh.shape[name] for name in splitting))
        capacity = capacity_of(self, own * top_k, num_experts)
        return explanation(
            self, Traffic(ranks, -(-num_experts // ranks), own, top_k, capacity, batch_invariant)
        )


def axes_for(parallel: Parallel, role: str) -> tuple[str, ...]:
    """The names that a role such as "expert_axis" has, as a tuple."""
    value = getattr(parallel, role)
    names = () if value is None else value if isinstance(value, tuple) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{role} must be a name, a tuple of names or None, but got {value!r}.")
    return names


def capacity_of(parallel: Parallel, pairs: int, experts: int) -> int | None:
    """The most that an expert takes of one device's pairs."""
    factor = parallel.capacity_factor
    return None if factor is None else min(pairs, math.ceil(factor * pairs / experts))


def check_batch_invariant(parallel: Parallel) -> None:
    if parallel.capacity_factor is not None:
        raise ValueError(
            "batch_invariant=True cannot hold with a capacity_factor, since the other tokens then "
            "decide which of a token's pairs are dropped."
        )
    fitting = ["auto", *(name for name, each in STRATEGIES.items() if each.can_be_invariant)]
    if axes_for(parallel, "expert_axis") and parallel.dispatch not in fitting:
        raise ValueError(
            f"batch_invariant=True cannot hold with dispatch={parallel.dispatch!r}, where a "
            f"token's rank decides the order of its sum. Use one of {', '.join(fitting)}."
        )


def has_exchange(parallel: Parallel, ranks: int) -> bool:
    """A strategy that is named runs even on one rank, so that it can be tried there."""
    return bool(axes_for(parallel, "expert_axis")) and (ranks > 1 or parallel.dispatch != "auto")


def explanation(parallel: Parallel, traffic: Traffic) -> str:
    if not has_exchange(parallel, traffic.ranks):
        return "No token travels, since one rank holds all the experts."
    name, reason = choose_strategy(parallel.dispatch, traffic)
    return f"Tokens travel among {traffic.ranks} ranks by {name!r}, because {reason}."
