"""Works through a sweep of layers, row by row."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from benchmarks import _values as values
from benchmarks._flags import Flag, Options
from benchmarks._peers import in_jax, in_pytorch
from benchmarks._problems import devices
from benchmarks._problems.block import Block
from benchmarks._problems.layer import Entry
from benchmarks._problems.problem import require_one_sound
from benchmarks._results import table
from benchmarks._results.result import OURS, ROUTER, Result
from benchmarks._running import allocator, method, workers
from benchmarks._running.block_case import BlockCase
from benchmarks._running.layer_case import Case, Shared
from moe_jax._benchmarking import instruments

_BASELINES = *in_jax.NAMES, *in_pytorch.MODULES
_SHOWN = (
    *("tokens", "implementation", "µs", "scaled µs", "tokens/s", "TFLOP/s", "GB/s"),
    *("of limit", "peak MB", "error"),
)
_MODULE = (
    *("tokens", "implementation", "µs", "scaled µs", "launches", "tokens/s", "TFLOP/s", "GB/s"),
    *("of limit", "peak MB", "error"),
)
_FORMATS = (
    *("tokens", "format", "µs", "speed-up", "of limit"),
    *("weights MB", "peak MB", "against bf16", "error", "back end"),
)
FLAGS = {
    "baselines": Flag(
        None,
        f"Of {', '.join(_BASELINES)}; empty for none. Default: as the text above says.",
        values.words(_BASELINES, may_be_empty=True),
    ),
    "torch_python": Flag(None, "A Python with PyTorch. Default: this one."),
    "jobs": Flag(
        "1", "Processes that compile at once. Rows are still timed in turn.", values.whole(1, 256)
    ),
    **method.FLAGS,
    **table.FLAGS,
}


@dataclasses.dataclass(frozen=True)
class Section:
    """Entries that are printed as one table."""

    heading: str
    entries: Sequence[Entry]
    others: Sequence[str] = ()  # What gets a row beside moe-jax: baselines, and `ROUTER`.
    shown: Sequence[str] = _SHOWN
    # By an entry's index, that of an earlier one whose time it is set against.
    bases: Mapping[int, int] = dataclasses.field(default_factory=dict)


def alone(entry: Entry, peers: Sequence[str]) -> Section:
    """For routed experts, whose router gets a row of its own."""
    return Section(entry.heading(), [entry], (ROUTER, *peers))


def side_by_side(entries: Sequence[Entry]) -> list[Section]:
    """For whole modules. Those that differ only in their format share a table."""
    groups = collections.defaultdict[str, list[Entry]](list)
    for entry in entries:
        groups[entry.heading(with_dtype=False) + entry.dispatch].append(entry)
    return [
        _formats(group) if len(group) > 1 else Section(group[0].heading(), group, shown=_MODULE)
        for group in groups.values()
    ]


def _formats(entries: Sequence[Entry]) -> Section:
    """Each is set against bfloat16, or else against the first."""
    first, *others = sorted(entries, key=lambda entry: entry.workload.format_name != "bfloat16")
    rows = [
        dataclasses.replace(entry, tokens=(tokens,), shows_format_error=entry.workload.is_rounded)
        for tokens in first.tokens
        for entry in (first, *others)
    ]
    bases = {index: index - index % len(entries) for index in range(len(rows))}
    note = f"speed-up is over {first.workload.format_name}; the weights are random"
    return Section(
        f"{first.heading(with_dtype=False)}\nformats:  {note}", rows, (), _FORMATS, bases
    )


def baselines(options: Options, default: Sequence[str]) -> Sequence[str]:
    """Call it before JAX starts. One that the user named gets a row, if only to say why not."""
    names = default if options.baselines is None else options.baselines
    if in_pytorch.MODULES.keys() & names or options.jobs > 1:
        allocator.share_the_device()
    return names


def run(options: Options, sections: Sequence[Section]) -> int:
    """Returns the exit status."""
    entries = [entry for section in sections for entry in section.entries]
    require_one_sound(entries)
    how, rows = method.Method(options), 0
    for entry in entries:  # Tactics can make a sweep too large.
        if entry.chosen and not entry.fault:
            rows += len(entry.tokens) * len(_variants(entry, entry.tokens[0], options.backend))
            values.require_size(rows)
    if options.jobs > 1 and any(entry.is_on_mesh for entry in entries):
        raise values.UsageError("--jobs is for rows on one device, and not for a mesh.")
    with (
        table.Table("layer", options, sum(len(e.tokens) for e in entries), _SHOWN) as output,
        contextlib.closing(_each_step(how, sections)) as steps,
    ):
        if not devices.has_gpu():
            output.say("note:     with no GPU, default sizes are small and times are the host's")
        for section in sections:
            _print(section, steps, how, output)
    return output.exit_status(options.dry_run)


def _print(
    section: Section, steps: Iterator[Iterable[Result]], how: method.Method, output: table.Table
) -> None:
    times: dict[tuple[int | None, int], float | None] = {}  # By an entry's index and the tokens.
    for index, entry in enumerate(section.entries):
        workload, cards = entry.workload, entry.devices if entry.is_on_mesh else 1
        for tokens in entry.tokens:
            results, limits = next(steps), None
            if not entry.fault:
                limits = how.limits(workload.dtype_name, cards, workload.format_name)
            if index == 0:
                output.heading(section.heading, limits, section.shown)
            output.advance()
            for result in results:
                if result.implementation == OURS and result.disposition == "passed":
                    times[index, tokens] = result.microseconds
                base = section.bases.get(index)
                base_time = None if base is None else _time_of(section, times, base, tokens)
                output.add(entry.columns(tokens) | how.columns, result, limits, base_time)


def _time_of(section: Section, times: Mapping[Any, Any], index: int, tokens: int) -> float | None:
    """At these tokens, or at the only count that the entry has."""
    counts = section.entries[index].tokens
    return times.get((index, tokens if len(counts) > 1 else counts[0]))


class _Plan(NamedTuple):
    entry: Entry
    tokens: int
    others: Sequence[str]


def _each_step(how: method.Method, sections: Sequence[Section]) -> Generator[Iterable[Result]]:
    """The rows of each entry and token count. They run when they are read."""
    options = how.options
    plans = [_Plan(e, n, each.others) for each in sections for e in each.entries for n in e.tokens]
    if options.jobs == 1 or options.dry_run:
        yield from (step.results() for step in _steps(options, plans))
        return
    # The command's own flags may hold what cannot be sent to another process.
    own = SimpleNamespace(**{name: getattr(options, name) for name in FLAGS})
    with workers.Workers(functools.partial(_steps, own), plans, options.jobs) as pool:
        yield from pool.results()


def _steps(options: Options, plans: Sequence[_Plan]) -> Iterator["_Step"]:
    """Neighbours with one layer share its weights, which are freed with the last of them."""
    for layer, neighbours in itertools.groupby(plans, lambda plan: plan.entry.without_tokens):
        shared = Shared(layer)
        yield from (_Step(plan, options, shared) for plan in neighbours)


class _Step:
    """The rows of one entry at one token count."""

    def __init__(self, plan: _Plan, options: Options, shared: Shared) -> None:
        entry, tokens, others = plan
        self._entry, self._how = entry, method.Method(options)
        self._variants = [] if entry.fault else _variants(entry, tokens, options.backend)
        self._case: Case | BlockCase = BlockCase(entry, tokens, self._how)
        if entry.workload.module is None:
            self._case = Case(entry, tokens, self._how, shared)
        is_whole = entry.ep == 1 and not entry.is_on_mesh and entry.part == "layer"
        has_backend = any(variant.backend for variant in self._variants)
        self._others = others if is_whole and has_backend and not entry.has_router else ()

    def prepare(self) -> None:
        if runnable := [variant for variant in self._variants if not variant.obstacle]:
            self._case.prepare(runnable, ROUTER in self._others)

    def results(self) -> Iterator[Result]:
        entry, how, case = self._entry, self._how, self._case
        if entry.fault:
            yield Result(OURS, "invalid_problem", entry.fault)
        for variant in self._variants:
            result = how.attempt(method.our_row(variant), case.ours, variant.run)
            yield result._replace(reason=result.reason or entry.note)
        for name in self._others:
            assert isinstance(case, Case)
            if name == ROUTER:
                yield how.attempt(Result(ROUTER, backend=how.options.backend), case.router)
            else:
                yield how.attempt(Result(name, is_peer=True), case.baseline)


def _variants(entry: Entry, tokens: int, name: str) -> list[instruments.Variant]:
    try:
        backend = _backend_for(entry, name)
    except ValueError as error:
        return [instruments.Variant(obstacle=str(error))]
    if backend not in instruments.TUNABLE or entry.is_on_mesh or entry.workload.module:
        return [instruments.Variant(backend)]
    return list(entry.share.in_library.variants(backend, tokens, entry.chosen, values.require_size))


def _backend_for(entry: Entry, name: str) -> str:
    """Raises `ValueError` if moe-jax cannot run the entry."""
    layer = entry.share.in_library
    if entry.workload.module:
        if entry.part != "layer" or entry.chosen or entry.rank is not None:
            raise ValueError("the module runs whole, with its own tactics and on all its ranks")
        layer = dataclasses.replace(layer, experts=Block(entry.share).experts)
    backend = layer.backend(name)
    is_tiled, is_split = backend in instruments.TUNABLE, entry.part != "layer"
    is_training = entry.workload.is_training
    if entry.chosen and not is_tiled:
        raise ValueError(f"the {backend} back end has no tactics")
    if entry.chosen and entry.workload.numerics:
        raise ValueError("a compute format and batch invariance have their own tactics")
    if is_split and not is_tiled:
        raise ValueError(f"the {backend} back end does not run the projections apart")
    if entry.is_on_mesh and (is_split or entry.chosen):
        raise ValueError("a mesh runs only the whole layer, with its own tactics: add --rank")
    if is_training and (is_split or entry.has_router):
        raise ValueError(
            "training is timed only as a whole layer: with no router, or with --module"
        )
    if entry.has_router and (entry.ep > 1 or entry.is_on_mesh):
        raise ValueError("the router is timed only with all the experts on one device")
    if not is_training and entry.chosen.keys() - {"up", "down"}:
        raise ValueError("the gradients' tactics need --train")
    return backend
