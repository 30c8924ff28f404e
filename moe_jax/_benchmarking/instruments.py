"""All that the benchmarks need of the library's insides, and the only private module they import.

It gives them the names that the library knows, the tuner's way of timing and checking, and ways to
run what the public functions choose for themselves: a tactic, one rank's share, or an exchange.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax._backends import choice
from moe_jax._backends.base import Routed
from moe_jax._backends.plans import Plan
from moe_jax._backends.problem import Problem, experts_problem
from moe_jax._backends.products import Kind, Product
from moe_jax._backends.staging import Target
from moe_jax._backends.tiled import grouped
from moe_jax._backends.tiled.backend import TiledBackend
from moe_jax._base import checks
from moe_jax._base.indexing import take
from moe_jax._benchmarking import command
from moe_jax._experts import activations
from moe_jax._experts.activations import ActivationLike
from moe_jax._experts.weights import Experts
from moe_jax._ops.apply_experts import Pipeline
from moe_jax._parallel import dispatch
from moe_jax._parallel.config import Parallel
from moe_jax._parallel.dispatch.exchange import Exchange, Traffic
from moe_jax._parallel.layout import Layout
from moe_jax._quant.array import (
    QuantizedArray,
    format_of,
    map_matrices,
    operands,
    quantize_matrix,
)
from moe_jax._quant.format import WeightFormat, scheme_of
from moe_jax._quant.schemes import SCHEMES
from moe_jax._routing import logits
from moe_jax._tuning import lookup, rotation, table, timer, trial
from pallas_kernels.contract import Choices, Tactic

type Pick = int | str  # A tactic's index, "auto" or "all".

ACTIVATIONS: dict[str, ActivationLike] = {name: name for name in activations.ACTIVATIONS}
ACTIVATIONS["clamped_swiglu"] = activations.ClampedSwiGLU()
BACKENDS, TUNABLE = choice.BACKEND_NAMES, choice.TUNABLE
FORMATS, STRATEGIES = tuple(SCHEMES), tuple(dispatch.STRATEGIES)
TAKE_ACTIVATIONS = tuple(name for name, each in SCHEMES.items() if "activations" in each.options)
MATMULS = tuple(field.name for field in dataclasses.fields(Plan))
MAX_EXPERTS, MAX_ROWS, MAX_BUFFERS = checks.MAX_EXPERTS, checks.MAX_ROWS, rotation.MAX_COPIES

# The tuner draws, times and checks with these too, so that its times are the benchmarks'.
CALLS, RUN_ONCE = trial.CALLS, trial.RUN_ONCE
normal, uniform_ids, routing_weights = trial.normal, trial.uniform_ids, trial.routing_weights
relative_error, bytes_in = trial.relative_error, rotation.bytes_in
in_sequence, rotate, calls_that_fit = trial.in_sequence, rotation.rotate, rotation.calls_that_fit
ProfilerError = timer.ProfilerError
find_benchmarks, call_pickled = command.find_benchmarks, command.call_pickled
open_table = table.merge  # Raises unless the tuner could add to a file.
# Baselines and references must compute what the layer does.
type Activation = activations.Activation  # It has `function` and `is_gated`.
resolve_activation, logits_of = activations.resolve_activation, logits.logits_of
exact_operands = operands  # Of `rows @ matrix`: in a format, the rounded rows and decoded matrix.
# In fp8_block, the last bits of values that the forward pass saved flip codes in the backward pass.
# Gradients that were not rounded at all are further off than this.
_FP8_TRAINING_TOLERANCE = 4e-2


def check_split(
    sizes: Mapping[str, int], form: WeightFormat | None, ep: int, tp: int, fsdp: int
) -> None:
    """Raises `ValueError` unless these devices can share a layer of this "E", "H" and "I"."""
    mesh = jax.sharding.AbstractMesh((fsdp, tp, ep), ("fsdp", "tensor", "expert"))
    if Layout.of(Parallel(mesh, "expert", "tensor", None, "fsdp")).fit(sizes, form).deals_experts:
        raise ValueError(
            "this tensor axis would cut the format's blocks, so the layer gives each device whole "
            "experts. Time that as expert parallelism."
        )


def multiplies_fp8(form: WeightFormat) -> bool:
    """Whether its forward pass runs on the fp8 tensor cores."""
    return scheme_of(form).coding.multiplies_fp8


def require_memory(nbytes: int) -> None:
    if nbytes > (free := rotation.free_bytes()):
        raise MemoryError(
            f"it needs {nbytes / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} are free"
        )


def copies_for(reads: tuple[float, float], operands: Any) -> int:
    """`reads` is the bytes that each call and that any call reads."""
    return rotation.copies_for(rotation.Reads(*reads), operands)


def largest_error(actual: Any, expected: Any) -> jax.Array:
    """`relative_error`, inside a program."""
    errors = jnp.stack(jax.tree.leaves(jax.tree.map(trial._error_of_array, actual, expected)))
    return jnp.where(jnp.isnan(errors).any(), jnp.nan, errors.max())


class Timing(NamedTuple):
    """The tuner's figures, with a count of the kernels and copies that a GPU ran."""

    microseconds: float
    by_kernel: dict[str, float]
    launches: float | None = None

    @classmethod
    def of_runs(cls, runs: Sequence[Sequence[timer.Kernel]]) -> "Timing":
        return cls(*timer.summarize(runs), len(runs[0]) if _has_gpu() else None)

    def per_call(self, calls: int) -> "Timing":
        times = timer.Timing(self.microseconds, self.by_kernel).per_call(calls)
        return Timing(*times, self.launches and self.launches / calls)


def _has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def time_program(program: Callable[[], Any]) -> Timing:
    if _has_gpu():
        return Timing.of_runs(timer.trace(program, timer.GPU_RUNS))
    return Timing(*timer.measure(program))


def time_elsewhere(run: Callable[[int], Sequence[Any]], calls: int) -> Timing:
    """`run(count)` runs a program that often, and gives each kernel's start ns, end ns and name."""
    runs = timer.GPU_RUNS if _has_gpu() else timer.HOST_RUNS
    kernels = itertools.starmap(timer.Kernel, run(runs))
    return Timing.of_runs(timer.split_runs(kernels, runs)).per_call(calls)


class Variant(NamedTuple):
    """One way to run a problem, or else an obstacle."""

    backend: str = ""
    tactic: str = ""
    run: Callable[..., jax.Array] | None = None  # None if the public function does just this.
    obstacle: str = ""


@dataclasses.dataclass(frozen=True)
class Layer:
    """One device's experts, of which only the shapes are read. Tokens choose among all `ranks`."""

    experts: Experts
    top_k: int
    dtype: jnp.dtype
    activation: ActivationLike
    is_training: bool
    ranks: int
    compute_format: WeightFormat | None = None
    batch_invariant: bool = False

    def backend(self, name: str, to_tune: bool = False) -> str:
        """Resolves "auto", or raises `ValueError` with the reason that there is none."""
        choose = choice.choose_tunable_backend if to_tune else choice.choose_backend
        problem = experts_problem(self.dtype, self.experts, self.dtype, self.compute_format)
        return choose(name, problem).name

    def variants(
        self,
        backend: str,
        tokens: int,
        picks: Mapping[str, Sequence[Pick]],
        check_count: Callable[[int], None],
    ) -> Iterator[Variant]:
        """The cross product of each matmul's picks. "all" means all that go with the others."""
        rows = math.ceil(tokens * self.top_k / self.ranks)
        settings = self.top_k, self.dtype, self.is_training
        job = choice.BACKENDS[backend].job(self.experts, *settings, *self._numerics)
        matmuls, automatic = job.matmuls, lookup.plan_for(job, rows)
        options = [_picked(matmuls[name], each) for name, each in picks.items()]
        check_count(math.prod(map(len, options)))

        def run(plan: Plan, *arrays: Any) -> jax.Array:
            return trial.layer_on(backend, resolve_activation(self.activation), plan)(*arrays)

        for combination in itertools.product(*options):
            if missing := [each for each in combination if isinstance(each, str)]:
                yield Variant(backend, obstacle=missing[0])
                continue
            tactics = {name: t for name, t in zip(picks, combination, strict=True) if t}
            form, *other_forms = {tactic.form for tactic in tactics.values()} or {automatic.form}
            if not other_forms:
                plan = automatic if form == automatic.form else job.heuristic(rows, form)
                plan = plan.replace(tactics)
                label = ", ".join(f"{n} {_label(matmuls[n], t)}" for n, t in plan.tactics.items())
                yield Variant(backend, label, functools.partial(run, plan) if picks else None)
            elif not any("all" in each for each in picks.values()):
                labels = " and ".join(tactic.label for tactic in tactics.values())
                yield Variant(backend, obstacle=f"{labels} differ in form, but share a sort")

    def between_collectives(self, backend: str) -> trial.Layer:
        """What a rank runs: `apply_experts`, told that it has only its share of the rows."""
        activation = resolve_activation(self.activation)
        pipeline = Pipeline(activation, False, Target.of(backend), *self._numerics)
        return lambda *arrays: pipeline(Routed(*arrays[:3]), arrays[3], 1 / self.ranks)

    def step(self, layer: trial.Layer) -> Callable[..., Any]:
        """In training, it returns the gradients too."""
        is_frozen = format_of(self.experts.w_up) is not None
        return trial.with_gradients(layer, is_frozen) if self.is_training else layer

    def reads(self, x: jax.Array, routes: Sequence[Any]) -> tuple[float, float]:
        return rotation.Reads.of_layer(x, routes, self.experts)

    @property
    def tolerance(self) -> float:
        if (form := self.compute_format) is None:
            return trial.tolerance(self.dtype, self.experts.w_up, self.is_training)
        if self.is_training and form.name == "fp8_block":
            return _FP8_TRAINING_TOLERANCE
        rounded = jax.eval_shape(lambda w: quantize_matrix(w[0], form), self.experts.w_up)
        return trial.tolerance(self.dtype, rounded, self.is_training)

    @property
    def _numerics(self) -> tuple[WeightFormat | None, bool]:
        return self.compute_format, self.batch_invariant


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A grouped matmul, of whose operands only the shapes are read."""

    a: Any  # [rows, K]
    b: Any  # [groups, K, N]
    is_transposed: bool  # Whether a variant is given `b` as [groups, N, K].

    # A tactic's other fields can be set only as some listed tactic has them.
    FREE_FIELDS = "stages", "band_tiles"
    SWITCHES = "swap", "stream_weights"
    FIELDS = "tile_rows", "tile_columns", "depth", "swap", "split_k", "stream_weights", *FREE_FIELDS

    def variants(
        self, name: str, picks: Sequence[Pick], settings: Sequence[Mapping[str, int]]
    ) -> list[Variant]:
        """Each takes A, B and the groups' sizes. For "auto", each of `settings` sets fields.

        Raises `ValueError` if the back end of this name has none.
        """
        (groups, k, n), dtype = self.b.shape, jnp.dtype(self.a.dtype)
        product = Product(Kind.TRANSPOSED if self.is_transposed else Kind.PLAIN, dtype)
        rhs = jax.ShapeDtypeStruct((groups, n, k), dtype) if self.is_transposed else self.b
        problem = Problem(groups, widths={"k": k, "n": n}, product=(product, self.a, rhs))
        chosen = choice.choose_backend(name, problem)
        backend = chosen.name
        if not isinstance(chosen, TiledBackend):
            if any(settings) or set(picks) != {"auto"}:
                raise ValueError(f"the {backend} back end has no tactics")
            return [Variant(backend)]
        kernels = chosen.kernels(self.a.dtype)
        choices = grouped.choices_for(kernels, product, self.a, rhs, groups, dtype)

        def run(tactic: Tactic, a: jax.Array, b: Any, sizes: jax.Array) -> jax.Array:
            starts = jnp.cumsum(jnp.pad(sizes, (1, 0)))
            return grouped.multiply(kernels, product, a, b, starts, dtype, tactic)

        def variant(pick: Any, fields: Mapping[str, int]) -> Variant:
            if isinstance(tactic := pick or self._with_fields(choices, fields), str):
                return Variant(backend, obstacle=tactic)
            return Variant(backend, _label(choices, tactic), functools.partial(run, tactic))

        return [variant(pick, fields) for pick in _picked(choices, picks) for fields in settings]

    @property
    def tolerance(self) -> float:
        return trial.tolerance(self.a.dtype, self.b)

    def _with_fields(self, choices: Choices, fields: Mapping[str, int]) -> Tactic | str:
        """The listed tactic with this tile that is most like the heuristic's, or an obstacle."""
        usual = choices.choose(self.a.shape[0])
        free = {name: value for name, value in fields.items() if name in self.FREE_FIELDS}
        tile = {name: value for name, value in fields.items() if name not in free}
        matches = [tactic for tactic in choices.tactics if tile.items() <= vars(tactic).items()]
        if not matches:
            return f"no tactic has {', '.join(f'{n}={v}' for n, v in tile.items())}"
        listed = [name for name in self.FIELDS if name not in self.FREE_FIELDS]
        tactic = min(
            matches, key=lambda t: sum(getattr(t, n, 0) != getattr(usual, n, 0) for n in listed)
        )
        alike = (t for t in matches if dataclasses.replace(t, stages=tactic.stages) == tactic)
        if free.get("stages", 0) > (most := max(t.stages for t in alike)):
            return f"{tactic.label} can have at most {most} stages"
        try:
            return dataclasses.replace(tactic, **free)
        except ValueError as error:
            return str(error)


def _picked(choices: Choices, picks: Sequence[Pick]) -> list[Any]:
    """Tactics, with None for "auto" and an obstacle for an index past the last."""
    listed, found = choices.tactics, list[Any]()
    for pick in picks:
        if isinstance(pick, str):
            found += listed if pick == "all" else [None]
        else:
            missing = f"there is no tactic {pick}: the last is {len(listed) - 1}"
            found.append(listed[pick] if pick < len(listed) else missing)
    return list(dict.fromkeys(found))


def _label(choices: Choices, tactic: Tactic) -> str:
    listed = choices.tactics
    return f"#{listed.index(tactic)} {tactic.label}" if tactic in listed else tactic.label


class Strategy(NamedTuple):
    """One of `STRATEGIES`, with no experts at the far end."""

    name: str

    def obstacle(self, mesh: jax.sharding.Mesh) -> str:
        try:
            dispatch.STRATEGIES[self.name].check(mesh.devices.reshape(1, -1))
        except ValueError as error:
            return str(error)
        return ""

    def there_and_back(self, *arrays: jax.Array) -> jax.Array:
        """Takes x, ids, routing weights and a mark for each expert, on an "expert" axis's shard.

        In place of its work, an expert multiplies a row by its mark.
        """

        def stamp(arrived: Routed, marks: jax.Array, *_: Any) -> jax.Array:
            assert arrived.weights is not None
            factors = (take(marks, arrived.ids) * arrived.weights).sum(1, keepdims=True)
            return (arrived.x * factors).astype(arrived.x.dtype)

        exchange = Exchange(("expert",), len(arrays[3]), stamp)
        return dispatch.STRATEGIES[self.name].run(exchange, Routed(*arrays[:3]), arrays[3])

    def bytes_sent(self, ids: np.ndarray, experts: int, ranks: int, hidden: int) -> float:
        """By one rank, there and back, for 16-bit rows. `ids` has all the ranks' tokens."""
        strategy, top_k = dispatch.STRATEGIES[self.name], ids.shape[1]
        owners = (ids // (experts // ranks)).reshape(ranks, -1, top_k)
        live_rows = (owners[..., None] == np.arange(ranks)).any(2).sum(1)
        traffic = Traffic(ranks, experts // ranks, len(ids) // ranks, top_k)
        row_bytes = hidden * (2 + (4 if strategy.returns_sums else 2)) + 8 * top_k
        return strategy.rows_sent(traffic, live_rows) * row_bytes


@jax.jit
def plain_codes(w: QuantizedArray) -> jax.Array:
    """[E, N, bytes along K]. Of two 4-bit codes, the first is the low one."""

    def convert(blocks: jax.Array) -> jax.Array:
        scheme = scheme_of(w.format)
        codes = scheme.packing.unpack(blocks)[: w.shape[1]].T.view(jnp.uint8)
        return codes[:, ::2] | codes[:, 1::2] << 4 if scheme.coding.bits == 4 else codes

    return map_matrices(convert, w.codes, w.shape[:1])


def facts() -> Iterator[tuple[str, object]]:
    """What the library makes of this machine, for a bug report."""
    if nbytes := rotation.cache_bytes():
        yield "L2 bytes", nbytes
    for dtype in "bfloat16", "float16", "float32":
        problem = Problem(1, {"x": dtype})
        reasons = {name: each.obstacle(problem) for name, each in choice.BACKENDS.items()}
        chosen = next(name for name, reason in reasons.items() if not reason)
        yield f"back end for {dtype}", "; ".join(filter(None, [chosen, *reasons.values()]))
    path = lookup.default_path()
    try:
        yield "tuning table", f"{path}: {len(table.Table.read(path).entries)} entries"
    except (OSError, table.TableError) as error:
        yield "tuning table", f"{path}: {getattr(error, 'strerror', error)}"
