"""One layer of a sweep: its workload, token counts, place on a mesh, and what of it is timed."""

import dataclasses
from collections.abc import Mapping

from jax.sharding import AbstractMesh

import moe_jax
from benchmarks import devices
from benchmarks.result import Value
from benchmarks.tactics import AUTO, Pick
from benchmarks.workload import FORMATS, Workload
from moe_jax import _checks
from moe_jax._parallel.layout import Layout

PARTS = "up", "down", "layer"


@dataclasses.dataclass(frozen=True)
class Entry:
    workload: Workload
    tokens: tuple[int, ...]
    name: str = ""  # A preset's, or the entry's place in a file.
    part: str = "layer"
    has_router: bool = False
    picks: Mapping[str, tuple[Pick, ...]] = dataclasses.field(default_factory=dict)  # By matmul.
    ep: int = 1
    tp: int = 1
    rank: int | None = None  # If set, one device does only this rank's work.
    dispatch: str = "auto"
    note: str = ""  # How moe-jax's rows differ from what the user's file asked for.

    @property
    def is_on_mesh(self) -> bool:
        return self.rank is None and (self.ep * self.tp > 1 or self.dispatch != "auto")

    @property
    def chosen(self) -> dict[str, tuple[Pick, ...]]:
        """The picks that are not left to the library."""
        return {name: picks for name, picks in self.picks.items() if picks != AUTO}

    @property
    def share(self) -> Workload:
        """What one device holds."""
        return self.workload.share(self.ep, self.tp, self.rank or 0)

    def placed(self) -> Workload:
        """What is run."""
        if not self.is_on_mesh:
            return self.share
        mesh = devices.make_mesh(tensor=self.tp, expert=self.ep)
        parallel = moe_jax.Parallel(mesh, "expert", "tensor", dispatch=self.dispatch)
        return dataclasses.replace(self.workload, parallel=parallel)

    def check(self) -> None:
        """Raises `ValueError` if no implementation could run it."""
        workload = self.workload
        _checks.count("--experts", workload.experts, most=_checks.MAX_EXPERTS)
        _checks.count("--top_k", workload.top_k, most=workload.experts)
        _checks.rows("--tokens × --top_k", max(self.tokens) * workload.top_k)
        try:
            workload.routing.check(workload.experts, workload.top_k)
        except ValueError as error:
            raise ValueError(f"In the {workload.routing.name} routing, {error}.") from error
        if self.rank is not None:
            _checks.count("--rank", self.rank, least=0, most=self.ep * self.tp - 1)
        self.check_split()
        self.placed()  # There must be enough devices.

    def check_split(self) -> None:
        workload, mesh = self.workload, AbstractMesh((self.tp, self.ep), ("tensor", "expert"))
        weight_format = FORMATS.get(workload.weight_format or "")
        sizes = {"E": workload.experts, "I": workload.intermediate}
        Layout.of(moe_jax.Parallel(mesh, "expert", "tensor")).check(sizes, weight_format)

    def problem(self, tokens: int) -> dict[str, Value]:
        """As result files hold it."""
        workload = self.workload
        return {
            "name": self.name,
            "tokens": tokens,
            **{n: getattr(workload, n) for n in ("experts", "top_k", "hidden", "intermediate")},
            "dtype": workload.weight_format or workload.dtype.name,
            "activation": workload.activation_name,
            "routing": workload.routing.name,
            "routing_checksum": workload.routing.checksum,
            "pass": "train" if workload.is_training else "forward",
            "part": self.part,
            "router": int(self.has_router),
            "bias": int(workload.has_bias),
            "final_scale": int(workload.has_final_scale),
            **{name: getattr(self, name) for name in ("ep", "tp", "rank", "dispatch")},
            "seed": workload.seed,
        }

    def heading(self) -> list[str]:
        workload = self.workload
        words = [
            f"{workload.experts} experts, top-{workload.top_k}",
            f"hidden {workload.hidden}, intermediate {workload.intermediate}",
            f"{workload.weight_format or workload.dtype}, {workload.activation_name}",
            f"{workload.routing.name} routing",
            "forward and backward" if workload.is_training else "forward",
            "with biases" * workload.has_bias,
            "no final scale" * (not workload.has_final_scale),
            "with the router" * self.has_router,
            f"{self.part} projection only" * (self.part != "layer"),
        ]
        lines = [f"layer:    {self.name}{': ' * bool(self.name)}{', '.join(filter(None, words))}"]
        if self.ep * self.tp > 1:
            part = f"{self.dispatch} dispatch" if self.is_on_mesh else f"rank {self.rank} alone"
            lines.append(f"mesh:     EP {self.ep} × TP {self.tp}, {part}")
        return lines
