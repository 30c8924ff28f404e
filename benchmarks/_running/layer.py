"""Works through a sweep of layers, row by row."""

import functools
import os
from collections.abc import Iterator, Sequence

import moe_jax
from benchmarks import _values as values
from benchmarks._flags import Flag, Options
from benchmarks._peers import in_jax, in_pytorch
from benchmarks._problems import devices
from benchmarks._problems.layer import Entry
from benchmarks._problems.problem import require_one_sound
from benchmarks._results import table
from benchmarks._results.result import OURS, ROUTER, Result
from benchmarks._running import method
from benchmarks._running.layer_case import Case
from moe_jax._benchmarking import instruments

_BASELINES = *in_jax.NAMES, *in_pytorch.MODULES
_SHOWN = (
    *("tokens", "implementation", "µs", "scaled µs", "tokens/s", "TFLOP/s", "GB/s"),
    *("of limit", "peak MB", "error"),
)
FLAGS = {
    "baselines": Flag(
        None,
        f"Of {', '.join(_BASELINES)}; empty for none. Default: as the text above says.",
        values.words(_BASELINES, may_be_empty=True),
    ),
    "torch_python": Flag(None, "A Python with PyTorch. Default: this one."),
    **method.FLAGS,
    **table.FLAGS,
}


def baselines(options: Options, default: Sequence[str]) -> Sequence[str]:
    """Call it before JAX starts. One that the user named gets a row, if only to say why not."""
    names = default if options.baselines is None else options.baselines
    if in_pytorch.MODULES.keys() & names:  # JAX's usual allocator never gives memory back.
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    return names


def run(options: Options, entries: Sequence[Entry], peers: Sequence[Sequence[str]]) -> int:
    """`peers` has each entry's baselines. Returns the exit status."""
    require_one_sound(entries)
    how, rows = method.Method(options), 0
    for entry in entries:  # Tactics can make a sweep too large.
        if entry.chosen and not entry.fault:
            rows += len(entry.tokens) * len(_variants(entry, entry.tokens[0], options.backend))
            values.require_size(rows)
    with table.Table("layer", options, sum(len(e.tokens) for e in entries), _SHOWN) as output:
        if not devices.has_gpu():
            output.say("note:     with no GPU, default sizes are small and times are the host's")
        for entry, names in zip(entries, peers, strict=True):
            cards = entry.ep * entry.tp if entry.is_on_mesh else 1
            # This frees the last entry's experts, before the limits are measured.
            make_experts = functools.cache(functools.partial(_make_experts, entry))
            limits = None if entry.fault else how.limits(entry.workload.dtype_name, cards)
            output.heading(entry.heading, limits)
            for tokens in entry.tokens:
                output.advance()
                for result in _results(Case(entry, tokens, make_experts, how), names):
                    output.add(entry.columns(tokens) | how.columns, result)
    return output.exit_status(options.dry_run)


def _results(case: Case, peers: Sequence[str]) -> Iterator[Result]:
    entry, how, backend = case.entry, case.method, case.method.options.backend
    if entry.fault:
        yield Result(OURS, "invalid_problem", entry.fault)
        return
    for variant in (variants := _variants(entry, case.tokens, backend)):
        result = how.attempt(method.our_row(variant), case.ours, variant.run)
        yield result._replace(reason=result.reason or entry.note)
    is_whole = entry.ep == 1 and not entry.is_on_mesh and entry.part == "layer"
    if is_whole and not entry.has_router and any(variant.backend for variant in variants):
        yield how.attempt(Result(ROUTER, backend=backend), case.router)
        for name in peers:
            yield how.attempt(Result(name, is_peer=True), case.baseline)


def _variants(entry: Entry, tokens: int, name: str) -> list[instruments.Variant]:
    try:
        backend = _backend_for(entry, name)
    except ValueError as error:
        return [instruments.Variant(obstacle=str(error))]
    if backend not in instruments.TUNABLE or entry.is_on_mesh:
        return [instruments.Variant(backend)]
    return list(entry.share.in_library.variants(backend, tokens, entry.chosen, values.require_size))


def _backend_for(entry: Entry, name: str) -> str:
    """Raises `ValueError` if moe-jax cannot run the entry."""
    backend = entry.share.in_library.backend(name)
    is_tiled, is_split = backend in instruments.TUNABLE, entry.part != "layer"
    is_training = entry.workload.is_training
    if entry.chosen and not is_tiled:
        raise ValueError(f"the {backend} back end has no tactics")
    if is_split and not is_tiled:
        raise ValueError(f"the {backend} back end does not run the projections apart")
    if entry.is_on_mesh and (is_split or entry.chosen):
        raise ValueError("a mesh runs only the whole layer, with its own tactics: add --rank")
    if is_training and (is_split or entry.has_router):
        raise ValueError("training is timed only as a whole layer, with no router")
    if entry.has_router and (entry.ep > 1 or entry.is_on_mesh):
        raise ValueError("the router is timed only with all the experts on one device")
    if is_training and entry.chosen and entry.workload.weight_format:
        raise ValueError("training with quantised weights runs two plans, so neither can be picked")
    if not is_training and entry.chosen.keys() - {"up", "down"}:
        raise ValueError("the gradients' tactics need --train")
    return backend


def _make_experts(entry: Entry) -> moe_jax.Experts:
    share = entry.share
    # Quantised weights pass through 16 bits too, but only one matrix of each expert at a time.
    matrices = share.experts * (1 if share.weight_format else share.matrices)
    instruments.require_memory(matrices * share.hidden * share.intermediate * share.dtype.itemsize)
    return entry.placed.make_experts()
