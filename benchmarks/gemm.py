"""Profiles the grouped matmul alone: D = alpha · A · B + beta · C, with a B for each group of rows.

  python -m benchmarks.gemm --m=512:4096:x2 --n=4096 --k=4096
  python -m benchmarks.gemm --groups=64 --m=16 --n=2048 --k=1024 --dtype=bf16,int4 --tactic=all

Most flags take lists, a,b,c, and ranges, start:end[:step], where a step of x2 doubles.
Exits with status 1 if a result is wrong, moe-jax fails to run, or nothing ran.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from benchmarks import command, method, output, sweep, tactics
from benchmarks.command import Flags, UsageError
from benchmarks.distributions import Distribution
from benchmarks.gemm_case import REFERENCES, SAVE_WHEN, GemmCase
from benchmarks.gemm_problem import LAYOUTS, SIZES, GemmProblem
from benchmarks.limits import find_limits
from benchmarks.result import NotSupportedError, Result
from benchmarks.workload import DTYPES, resolve_dtype
from moe_jax._backends import BACKEND_NAMES, TILED_BACKENDS, Problem, choose_backend
from moe_jax._backends.tiled.matmul import choices_for
from moe_jax._tuning.tactics import Choices, Tactic, choose_tactic

# These can be set only as the listed tactics have them.
_LISTED_FIELDS = "tile_rows", "tile_columns", "depth", "swap", "split_k", "stream_weights"
_SWITCHES = "swap", "stream_weights"
_FREE_FIELDS = "stages", "band_tiles"
_FIELDS = _LISTED_FIELDS + _FREE_FIELDS
_FIGURES = "µs", "MFLOP", "bytes", "TFLOP/s", "GB/s", "of limit", "error"


def _define_flags(values: Flags) -> None:
    own: Any = {"flag_values": values}
    text = functools.partial(flags.DEFINE_string, **own)
    for name, meaning in ("m", "Rows in a group"), ("n", "Columns"), ("k", "Depth"):
        text(name, None, f"{meaning}. Default: 4096; 256 on a CPU.")
    text("groups", "1", "One is a plain GEMM, and equal ones a batch.")
    text("group_sizes", "equal", f"How groups × m rows are dealt out, of {', '.join(SIZES)}.")
    text("dtype", "bf16", f"Of {', '.join(DTYPES)}. A format is B's, with bf16 for the rest.")
    text("layout", "kn", "Of B in memory: kn, or nk as the backward pass reads it.")
    text("alpha", "1", "Scales the product.")
    text("beta", "0", "Scales C.")
    others = "Or uniform,min:A,max:B or sequential,start:A,delta:D. A scale of S rounds to S bits."
    text("dist", "gaussian,mean:0,stddev:1,scale:-1", others)
    text("tactic", "auto", "Indices, auto or all.")
    for name in _FIELDS:
        text(name, None, f"Sets this field of the tactic{', to 0 or 1' * (name in _SWITCHES)}.")
    text("verify", ",".join(REFERENCES), "The references; empty for none.")
    flags.DEFINE_enum("save_workspace", "never", SAVE_WHEN, "When to save the arrays.", **own)
    text("workspace", ".", "The folder to save them in.")
    flags.DEFINE_enum("backend", "auto", BACKEND_NAMES, "moe-jax's back end.", **own)
    flags.DEFINE_bool("baseline", True, "Time cuBLAS too, for equal 16- or 32-bit groups.", **own)


def _problems(options: Flags) -> list[GemmProblem]:
    Distribution.parse(options.dist)
    default = "4096" if jax.default_backend() == "gpu" else "256"
    sizes = {name: options[name].value for name in ("groups", "m", "n", "k")}
    axes: dict[str, Sequence[Any]] = {
        "dtype": [DTYPES[name] for name in sweep.names("dtype", options.dtype, DTYPES)],
        "layout": sweep.names("layout", options.layout, LAYOUTS),
        "group_sizes": sweep.names("group_sizes", options.group_sizes, SIZES),
        **{name: sweep.numbers(name, getattr(options, name)) for name in ("alpha", "beta")},
        **{n: sweep.integers(n, default if text is None else text) for n, text in sizes.items()},
    }
    points = sweep.product(axes)
    return [GemmProblem(**point, dist=options.dist, seed=options.seed) for point in points]


@dataclasses.dataclass(frozen=True)
class _Selection:
    """Which of moe-jax's ways to run a problem are wanted."""

    backend: str
    picks: Sequence[tactics.Pick]
    fields: Sequence[Mapping[str, int]]

    @classmethod
    def of(cls, options: Flags) -> "_Selection":
        given = {name: text for name in _FIELDS if (text := options[name].value) is not None}
        if given and options["tactic"].present:
            raise UsageError(f"--tactic cannot go with --{next(iter(given))}.")
        axes = {
            n: sweep.integers(n, text, least=int(n not in _SWITCHES)) for n, text in given.items()
        }
        return cls(
            options.backend, tactics.parse_picks("tactic", options.tactic), sweep.product(axes)
        )

    @property
    def is_automatic(self) -> bool:
        return self.picks == tactics.AUTO and self.fields == [{}]

    def rows(self, problem: GemmProblem) -> Iterator[tuple[Result, Tactic | None]]:
        """Each before it has run. One that cannot run has a reason."""
        if fault := problem.fault():
            yield Result("moe_jax", "invalid_problem", fault), None
            return
        row = Result("moe_jax", "not_run", flops=problem.flops, nbytes=problem.nbytes)
        try:
            row = dataclasses.replace(row, backend=self._backend_for(problem))
        except ValueError as error:
            yield dataclasses.replace(row, disposition="not_supported", reason=str(error)), None
            return
        if row.backend not in TILED_BACKENDS:
            yield row, None
            return
        a, b, _ = problem.abstract_operands
        kernels = TILED_BACKENDS[row.backend].current_kernels(a.dtype)
        choices = choices_for(kernels, a, b, is_training=problem.layout == "nk")
        for pick, fields in itertools.product(tactics.picked(choices, self.picks), self.fields):
            tactic = pick or _with_fields(choices, problem.rows, fields)
            if isinstance(tactic, NotSupportedError):
                yield (
                    dataclasses.replace(row, disposition="not_supported", reason=str(tactic)),
                    None,
                )
            else:
                yield dataclasses.replace(row, tactic=tactics.describe(choices, tactic)), tactic

    def _backend_for(self, problem: GemmProblem) -> str:
        dtype, weight_format = resolve_dtype(problem.dtype)
        if weight_format and problem.layout == "nk":
            raise ValueError("a weight format has one layout, which counts as kn")
        widths = {"k": problem.k, "n": problem.n}
        backend = choose_backend(self.backend, Problem(problem.groups, {"A": dtype.name}, widths))
        if backend not in TILED_BACKENDS and not self.is_automatic:
            raise ValueError(f"the {backend} back end has no tactics")
        return backend


def _with_fields(choices: Choices, rows: int, fields: Any) -> Tactic | NotSupportedError:
    """The listed tactic with this tile that is most like the heuristic's; any stages and band."""
    usual, free = choose_tactic(choices, rows), {n: fields[n] for n in _FREE_FIELDS if n in fields}
    tile = {name: value for name, value in fields.items() if name not in free}
    matches = [t for t in choices.tactics if all(getattr(t, n, None) == v for n, v in tile.items())]
    if not matches:
        return NotSupportedError(f"no tactic has {', '.join(f'{n}={v}' for n, v in tile.items())}")
    tactic = min(
        matches, key=lambda t: sum(getattr(t, n, 0) != getattr(usual, n, 0) for n in _LISTED_FIELDS)
    )
    most = max(t.stages for t in matches if dataclasses.replace(t, stages=tactic.stages) == tactic)
    try:
        if free.get("stages", 0) > most:
            raise ValueError(f"{tactic.label} can have at most {most} stages")
        return dataclasses.replace(tactic, **free)
    except ValueError as error:
        return NotSupportedError(str(error))


def _results(case: GemmCase, selection: _Selection, options: Flags) -> Iterator[Result]:
    problem = case.problem
    rows = [(row, functools.partial(case.ours, row, t)) for row, t in selection.rows(problem)]
    is_batch = problem.group_sizes == "equal" and not resolve_dtype(problem.dtype)[1]
    if options.baseline and is_batch and any(not row.reason for row, _ in rows):
        row = Result("xla_dot", "not_run", flops=problem.flops, nbytes=problem.nbytes)
        rows.append((row, functools.partial(case.batched, row)))
    for row, measure in rows:
        is_peer = row.implementation != "moe_jax"
        yield row if options.dry_run or row.reason else case.method.attempt(row, measure, is_peer)


def main(argv: Sequence[str]) -> int:
    options, _ = command.parse(
        argv, __doc__, _define_flags, method.define_flags, output.define_flags
    )
    problems, selection = _problems(options), _Selection.of(options)
    references = options.verify and sweep.names("verify", options.verify, REFERENCES)
    if all(problem.fault() for problem in problems):
        raise UsageError(problems[0].fault())
    sweep.require_size(len(problems) * len(selection.fields) * len(selection.picks))
    if "all" in selection.picks:
        for count in itertools.accumulate(len(list(selection.rows(each))) for each in problems):
            sweep.require_size(count)

    how, workspace = method.Method.of(options), Path(options.workspace).expanduser()
    table = output.Output("gemm", options, len(problems), ["groups", "m", "n", "k"], _FIGURES)
    for title, alike in itertools.groupby(problems, _title):
        group = list(alike)
        limits = None if options.dry_run else find_limits(*resolve_dtype(group[0].dtype))
        table.heading(title, limits=limits)
        for problem in group:
            table.advance()
            case = GemmCase(problem, how, references, options.save_workspace, workspace)
            for result in _results(case, selection, options):
                table.add(dataclasses.asdict(problem) | how.settings, result)
    return table.exit_status(options.dry_run)


def _title(problem: GemmProblem) -> str:
    return (
        f"gemm:     {problem.dtype}, B as {problem.layout}, {problem.group_sizes} groups, "
        f"alpha {problem.alpha:g}, beta {problem.beta:g}, {problem.dist}"
    )


if __name__ == "__main__":
    command.run(main)
