"""A layer to time, its random operands, and its place in a sweep."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import moe_jax
from benchmarks._problems import devices
from benchmarks._problems.problem import FORMATS, Problem, as_weights, dtype_of_rows
from benchmarks._problems.routings import UNIFORM, Routing
from benchmarks._results.result import Value
from benchmarks._values import checked, whole
from moe_jax._benchmarking import instruments

type Route = tuple[jax.Array, jax.Array | None]

PARTS = "up", "down", "layer"
RULE = moe_jax.RoutingRule(normalize=True)
_TOKEN_AXES = "data", "fsdp", "expert"


@dataclasses.dataclass(frozen=True)
class Module:
    """What the whole `MoE` module has beyond its routed experts."""

    shared: int = 0  # The shared expert's intermediate size.
    param_dtype: str = ""  # Empty for the dtype of the tokens.
    lora_rank: int = 0  # With adapters, only they are trained.
    micro_batches: int = 1
    blocks: int = 1  # Modules in a row, each with weights of its own.
    scan: bool = False  # Whether those are stacked for `lax.scan`, rather than unrolled.
    shared_format: str = ""  # The shared expert's weight format, if it has one.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # A model's others.


@dataclasses.dataclass(frozen=True)
class Workload:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation_name: str
    dtype_name: str  # A dtype's, or a weight format's.
    routing: Routing = UNIFORM
    is_training: bool = False  # Whether the backward pass follows the forward one.
    has_bias: bool = False
    has_final_scale: bool = True  # Whether there are routing weights.
    seed: int = 0
    compute_format: str = ""
    batch_invariant: bool = False
    module: Module | None = None  # None for `apply_experts` alone.
    parallel: moe_jax.Parallel | None = None
    # For one rank's share: tokens choose among `ranks` times as many experts as this rank has.
    ranks: int = 1
    rank: int = 0

    def share(self, ep: int, tp: int, rank: int) -> "Workload":
        """What one of `ep` × `tp` ranks holds and computes; rank = tp_rank · ep + ep_rank."""
        sizes: Any = {"experts": self.experts // ep, "intermediate": self.intermediate // tp}
        return dataclasses.replace(self, **sizes, ranks=ep, rank=rank % ep)

    @property
    def dtype(self) -> jnp.dtype:
        return dtype_of_rows(self.dtype_name)

    @property
    def weight_format(self) -> moe_jax.WeightFormat | None:
        return FORMATS.get(self.dtype_name)

    @property
    def format_name(self) -> str:
        """Of what the matmuls read."""
        return self.compute_format or self.dtype_name

    @property
    def is_rounded(self) -> bool:
        """Whether a format rounds weights that would otherwise be bfloat16."""
        return self.format_name in FORMATS and self.dtype == jnp.bfloat16

    @property
    def numerics(self) -> dict[str, Any]:
        """Those that are set, as `MoE` and `apply_experts` take them."""
        form = FORMATS.get(self.compute_format)
        settings = {"compute_format": form, "batch_invariant": self.batch_invariant}
        return {name: value for name, value in settings.items() if value}

    @property
    def activation(self) -> str | Callable[..., jax.Array]:
        own = self.module and self.module.settings.get("activation")
        return own or instruments.ACTIVATIONS[self.activation_name]

    @property
    def is_gated(self) -> bool:
        return instruments.resolve_activation(self.activation).is_gated

    @property
    def matrices(self) -> int:
        """In one expert."""
        return 3 if self.is_gated else 2

    @property
    def passes(self) -> int:
        """Matmuls per matrix: for the output, the input's gradient, and its own if it has one."""
        return 1 if not self.is_training else 2 if self.weight_format else 3

    @functools.cached_property
    def abstract_experts(self) -> moe_jax.Experts:
        return jax.eval_shape(self.make_experts)

    @property
    def in_library(self) -> instruments.Layer:
        settings = self.top_k, self.dtype, self.activation, self.is_training, self.ranks
        return instruments.Layer(self.abstract_experts, *settings, **self.numerics)

    def flops(self, tokens: int, routes: list[Route] | None = None) -> float:
        """Averaged over `routes`. Without them, a rank gets an even share of the tokens."""
        rows = tokens * self.top_k / self.ranks
        if routes is not None:
            rows = sum(self._loads(ids).sum() for ids, _ in routes) / len(routes)
        return float(2 * self.passes * rows * self.matrices * self.hidden * self.intermediate)

    def active_bytes(self, routes: list[Route]) -> float:
        """The weights of the experts that get a token, averaged over `routes`."""
        used = sum(int(np.count_nonzero(self._loads(ids))) for ids, _ in routes) / len(routes)
        return self.passes * used * (instruments.bytes_in(self.abstract_experts) / self.experts)

    def make_experts(self) -> moe_jax.Experts:
        if self.parallel is not None:  # The module draws each shard on its own device.
            return moe_jax.MoE(
                self.hidden,
                self.intermediate,
                self.experts,
                self.top_k,
                activation=self.activation,
                routing=RULE,
                use_bias=self.has_bias,
                param_dtype=self.dtype,
                weight_format=self.weight_format,
                parallel=self.parallel,
                rngs=nnx.Rngs(jax.random.key(self.seed)),
            ).experts

        def matrix(stream: int, inputs: int, outputs: int) -> Any:
            w = self._normal(stream, (self.experts, inputs, outputs), inputs**-0.5)
            return as_weights(w, self.dtype_name)

        def bias(stream: int, outputs: int) -> jax.Array | None:
            return self._normal(stream, (self.experts, outputs), 0.5) if self.has_bias else None

        return moe_jax.Experts(
            w_gate=matrix(1, self.hidden, self.intermediate) if self.is_gated else None,
            w_up=matrix(2, self.hidden, self.intermediate),
            w_down=matrix(3, self.intermediate, self.hidden),
            b_gate=bias(5, self.intermediate) if self.is_gated else None,
            b_up=bias(6, self.intermediate),
            b_down=bias(7, self.hidden),
        )

    def make_tokens(self, tokens: int) -> jax.Array:
        x = self._normal(4, (tokens, self.hidden))
        return x if self.parallel is None else jax.jit(self.spread)(x)

    def spread(self, x: jax.Array) -> jax.Array:
        """Splits the tokens of [..., T, H] over the mesh, if there is one that divides them."""
        if self.parallel is None or (mesh := self.parallel.mesh) is None:
            return x
        is_uneven = x.shape[-2] % math.prod(mesh.shape[name] for name in _TOKEN_AXES)
        spec = jax.P() if is_uneven else jax.P(*[None] * (x.ndim - 2), _TOKEN_AXES)
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))

    def make_routes(self, tokens: int) -> list[Route]:
        rng = np.random.default_rng(self.seed)

        def make_route() -> Route:
            ids = self.routing.draw(rng, tokens, self.experts * self.ranks, self.top_k)
            ids = (ids - self.rank * self.experts).astype(np.int32)
            weights = instruments.routing_weights(rng, tokens, self.top_k)
            return jax.device_put((ids, weights if self.has_final_scale else None))

        return [make_route() for _ in range(instruments.CALLS)]

    def _loads(self, ids: Any) -> np.ndarray:
        ids = np.asarray(ids)
        return np.bincount(ids[(ids >= 0) & (ids < self.experts)], minlength=self.experts)

    def _normal(self, stream: int, shape: tuple[int, ...], scale: float = 1.0) -> jax.Array:
        return instruments.normal(8 * self.seed + stream, shape, self.dtype, scale)


@dataclasses.dataclass(frozen=True)
class Entry(Problem):
    """One layer of a sweep: its token counts, its place on a mesh, and what of it is timed."""

    workload: Workload
    tokens: tuple[int, ...]
    name: str = ""  # A preset's, or the entry's place in a file.
    part: str = "layer"
    has_router: bool = False
    picks: Mapping[str, tuple[instruments.Pick, ...]] = dataclasses.field(default_factory=dict)
    ep: int = 1
    tp: int = 1
    rank: int | None = None  # If set, one device does only this rank's work.
    dispatch: str = "auto"
    note: str = ""  # How moe-jax's rows differ from what the user's file asked for.
    dp: int = 1
    fsdp: int = 1
    shows_format_error: bool = False  # Whether the output is also set against that of bfloat16.

    @property
    def mesh_shape(self) -> dict[str, int]:
        return {"data": self.dp, "fsdp": self.fsdp, "tensor": self.tp, "expert": self.ep}

    @property
    def mesh_name(self) -> str:
        data = f"DP {self.dp} × " * (self.dp > 1) + f"FSDP {self.fsdp} × " * (self.fsdp > 1)
        return f"{data}EP {self.ep} × TP {self.tp}"

    @property
    def devices(self) -> int:
        return math.prod(self.mesh_shape.values())

    @property
    def is_on_mesh(self) -> bool:
        return self.rank is None and (self.devices > 1 or self.dispatch != "auto")

    @property
    def chosen(self) -> dict[str, tuple[instruments.Pick, ...]]:
        """By matmul, the picks that are not left to the library."""
        return {name: picks for name, picks in self.picks.items() if picks != ("auto",)}

    @functools.cached_property
    def share(self) -> Workload:
        """What one device holds."""
        return self.workload.share(self.ep, self.tp, self.rank or 0)

    @functools.cached_property
    def placed(self) -> Workload:
        """What is run."""
        if not self.is_on_mesh:
            return self.share
        mesh = devices.make_mesh(**self.mesh_shape)
        others: Any = {f"{n}_axis": n for n in ("tensor", "data", "fsdp") if mesh.shape[n] > 1}
        parallel = moe_jax.Parallel(mesh, "expert", dispatch=self.dispatch, **others)
        return dataclasses.replace(self.workload, parallel=parallel)

    @property
    def without_tokens(self) -> "Entry":
        """Entries that are equal in this have the same weights, and run the same programs."""
        workload = dataclasses.replace(self.workload, routing=UNIFORM)
        return dataclasses.replace(self, workload=workload, tokens=())

    def calls_that_fit(self, calls: int) -> int:
        """A program keeps every call's gradients. On a mesh, all processes must run the same."""
        workload, module = self.share, self.workload.module or Module()
        if workload.passes < 3 or module.lora_rank or self.is_on_mesh:
            return calls
        dtype = "float32" if module.micro_batches > 1 else module.param_dtype or workload.dtype
        count = sum(array.size for array in jax.tree.leaves(workload.abstract_experts))
        return instruments.calls_that_fit(calls, count * jnp.dtype(dtype).itemsize)

    def check(self) -> None:
        self.check_sizes()
        if self.is_on_mesh:  # There must be enough devices.
            devices.make_mesh(**self.mesh_shape)

    def check_sizes(self) -> None:
        workload, module = self.workload, self.workload.module or Module()
        experts, top_k, routing = workload.experts, workload.top_k, workload.routing
        checked("--experts", whole(1, instruments.MAX_EXPERTS), experts)
        checked("--top_k", whole(1, experts), top_k)
        checked("--tokens × --top_k", whole(1, instruments.MAX_ROWS), max(self.tokens) * top_k)
        checked(f"The {routing.name} routing", lambda r: r.fitting(experts, top_k), routing)
        checked("--rank", whole(0, self.ep * self.tp - 1), self.rank or 0)
        if self.rank is not None and self.dp * self.fsdp > 1:
            raise ValueError("--rank goes with --ep and --tp, but not with --dp or --fsdp.")
        if workload.weight_format and workload.compute_format:
            raise ValueError(
                f"--compute_format needs floats, but --dtype is {workload.dtype_name}."
            )
        if module.micro_batches > 1 and not workload.is_training:
            raise ValueError("--micro_batches adds up gradients, so it needs --train.")
        if module.blocks > 1 and workload.is_training:
            raise ValueError("--blocks times only the forward pass. With --train, add --estimate.")
        if module.scan and module.blocks == 1:
            raise ValueError("--scan needs --blocks of 2 or more.")
        latent = module.settings.get("latent_size")
        sizes = {"E": experts, "H": latent or workload.hidden, "I": workload.intermediate}
        form = FORMATS.get(workload.format_name)
        instruments.check_split(sizes, form, self.ep, self.tp, self.fsdp)

    def columns(self, tokens: int) -> dict[str, Value]:
        """As result files hold it."""
        workload, module = self.workload, self.workload.module or Module()
        return {
            "name": self.name,
            "tokens": tokens,
            **{n: getattr(workload, n) for n in ("experts", "top_k", "hidden", "intermediate")},
            "dtype": workload.dtype_name,
            "activation": workload.activation_name,
            "routing": workload.routing.name,
            "routing_checksum": workload.routing.checksum,
            "pass": "train" if workload.is_training else "forward",
            "part": self.part,
            "router": int(self.has_router),
            "bias": int(workload.has_bias),
            "final_scale": int(workload.has_final_scale),
            **{name: getattr(self, name) for name in ("ep", "tp", "rank", "dispatch")},
            "dp": self.dp,
            "fsdp": self.fsdp,
            "compute_format": workload.compute_format,
            "batch_invariant": int(workload.batch_invariant),
            "module": int(workload.module is not None),
            **{name: value for name, value in vars(module).items() if name != "settings"},
            "scan": int(module.scan),
            "seed": workload.seed,
        }

    def heading(self, with_dtype: bool = True) -> str:
        workload, module = self.workload, self.workload.module or Module()
        words = [
            f"{workload.experts} experts, top-{workload.top_k}",
            f"hidden {workload.hidden}, intermediate {workload.intermediate}",
            f"shared expert of {module.shared}" * bool(module.shared),
            workload.dtype_name * with_dtype,
            "the shared expert too" * bool(module.shared_format and with_dtype),
            f"{module.param_dtype} parameters" * bool(module.param_dtype),
            f"computed in {workload.compute_format}" * bool(workload.compute_format and with_dtype),
            workload.activation_name,
            "the whole module" if workload.module else f"{workload.routing.name} routing",
            "forward and backward" if workload.is_training else "forward",
            f"each of {module.micro_batches} micro-batches" * (module.micro_batches > 1),
            f"each of {module.blocks} blocks in a row" * (module.blocks > 1),
            "under lax.scan" * module.scan,
            f"LoRA of rank {module.lora_rank}" * bool(module.lora_rank),
            "batch-invariant" * workload.batch_invariant,
            "with biases" * workload.has_bias,
            "no final scale" * (not workload.has_final_scale),
            "with the router" * self.has_router,
            f"{self.part} projection only" * (self.part != "layer"),
        ]
        text = f"layer:    {self.name}{': ' * bool(self.name)}{', '.join(filter(None, words))}"
        place = f"{self.dispatch} dispatch" if self.is_on_mesh else f"rank {self.rank} alone"
        return text + f"\nmesh:     {self.mesh_name}, {place}" * (self.devices > 1)
