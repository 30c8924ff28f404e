"""Works through a sweep of grouped matmuls, and checks and times the implementations of each."""

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from benchmarks import _values as values
from benchmarks._flags import Options
from benchmarks._problems.gemm import Gemm, Operands
from benchmarks._problems.problem import FORMATS, require_one_sound
from benchmarks._results.result import OURS, Result
from benchmarks._results.table import Table
from benchmarks._running.method import Method, our_row
from moe_jax._benchmarking import instruments

type Multiply = Callable[[jax.Array, Any, jax.Array], jax.Array]  # Of A, B and the groups' sizes.

REFERENCES = {"device": Gemm.device_reference, "host": Gemm.host_reference}
_SHOWN = (
    *("groups", "m", "n", "k", "implementation"),
    *("µs", "MFLOP", "bytes", "TFLOP/s", "GB/s", "of limit", "error"),
)


def run(options: Options, problems: Sequence[Gemm]) -> int:
    """Returns the exit status."""
    require_one_sound(problems)
    fields = {n: getattr(options, n) for n in instruments.Matmul.FIELDS if n in options.given}
    if fields and "tactic" in options.given:
        raise values.UsageError(f"--tactic cannot go with --{next(iter(fields))}.")
    settings, how = values.product(fields), Method(options)
    values.require_size(len(problems) * len(settings) * len(options.tactic))
    if "all" in options.tactic:
        counts = (len(_variants(p, options, settings)) for p in problems if not p.fault)
        for count in itertools.accumulate(counts):
            values.require_size(count)
    with Table("gemm", options, len(problems), _SHOWN) as output:
        for problem in problems:
            output.heading(problem.heading, how.limits(problem.dtype))
            output.advance()
            columns = dataclasses.asdict(problem) | {"dist": problem.dist.text} | how.columns
            for result in _Case(problem, how, options).results(settings):
                output.add(columns, result)
    return output.exit_status(options.dry_run)


def _variants(problem: Gemm, options: Options, settings: Any) -> list[instruments.Variant]:
    if problem.dtype in FORMATS and problem.layout == "nk":
        return [instruments.Variant(obstacle="a weight format has one layout, which counts as kn")]
    try:
        return problem.in_library.variants(options.backend, options.tactic, settings)
    except ValueError as error:
        return [instruments.Variant(obstacle=str(error))]


@dataclasses.dataclass(frozen=True)
class _Case:
    problem: Gemm
    method: Method
    options: Options

    def results(self, settings: Any) -> Iterator[Result]:
        problem, attempt = self.problem, self.method.attempt
        if problem.fault:
            yield Result(OURS, "invalid_problem", problem.fault)
            return
        work: Any = {"flops": problem.flops, "nbytes": problem.nbytes}
        for variant in (variants := _variants(problem, self.options, settings)):
            multiply = variant.run or functools.partial(self._public, variant.backend)
            yield attempt(our_row(variant)._replace(**work), self._measure, multiply)
        is_batch = problem.group_sizes == "equal" and problem.dtype not in FORMATS
        if self.options.baseline and is_batch and not all(each.obstacle for each in variants):
            row = Result("xla_dot", is_peer=True, **work)
            yield attempt(row, self._measure, self._batched, instruments.RUN_ONCE)

    def _public(self, backend: str, a: jax.Array, b: Any, sizes: jax.Array) -> jax.Array:
        b = b.mT if self.problem.layout == "nk" else b
        return moe_jax.grouped_matmul(a, b, sizes, backend=backend)

    def _batched(self, a: jax.Array, b: jax.Array, _: jax.Array) -> jax.Array:
        """XLA's batched matmul, which is cuBLAS's on a GPU. The groups must be equal."""
        stacked = a.reshape(len(b), self.problem.m, -1)
        return jnp.einsum(f"gmk,g{self.problem.layout}->gmn", stacked, b).reshape(len(a), -1)

    @functools.cached_property
    def _operands(self) -> Operands:
        return self.problem.make_operands()

    @functools.cached_property
    def _expected(self) -> dict[str, tuple[Any, Any]]:
        """For each reference, the rows that it has, and their values."""
        return {n: REFERENCES[n](self.problem, self._operands) for n in self.options.verify}

    def _measure(self, row: Result, multiply: Multiply, compiler_options: Any = None) -> Result:
        problem, (a, b, c) = self.problem, self._operands

        def gemm(rows: tuple[jax.Array, jax.Array], b: Any, c: jax.Array | None) -> jax.Array:
            product = multiply(rows[0], b, rows[1]).astype(jnp.float32)
            d = problem.finish(product, c if c is None else c.astype(jnp.float32))
            return d.astype(a.dtype)

        reads = problem.nbytes, problem.nbytes
        d, timing = self.method.time(
            f"{row.implementation} {self._shape}",
            self.method.calls(gemm, reads, compiler_options),
            (a, jnp.asarray(problem.sizes)),  # So that every call cuts its groups into tiles.
            [()] * instruments.CALLS,
            b.mT if problem.layout == "nk" else b,
            c,
        )
        row = row._replace(disposition="not_verified", **timing._asdict())
        row = self._judge(row, d) if self._expected else row
        if self.options.save_workspace in ("always", row.disposition):
            return row._replace(details=f"{row.details}\nsaved: {self._save(d)}".lstrip())
        return row

    def _judge(self, row: Result, d: jax.Array) -> Result:
        c, tolerance, errors, lines = self._operands.c, self.problem.in_library.tolerance, [], []
        for name, (rows, expected) in self._expected.items():
            addend = 0 if c is None else self.problem.beta * _wide(c[rows])
            errors.append(_error(d[rows], expected, addend))
            if not errors[-1] < tolerance:
                lines += [f"result: {statistics(d[rows])}", f"{name}: {statistics(expected)}"]
        row = row.judged(float(np.max(errors)), tolerance)._replace(details="\n".join(lines))
        if row.error == 0 and not d.any():
            reason = "the result is all zeros, which checks nothing: see --dist and its scale"
            return row._replace(disposition="not_verified", reason=reason)
        return row

    @property
    def _shape(self) -> str:
        return f"{self.problem.groups}x{self.problem.m}x{self.problem.n}x{self.problem.k}"

    def _save(self, d: jax.Array) -> str:
        problem, folder, (a, b, c) = self.problem, self.options.workspace, self._operands
        b = moe_jax.dequantize(b) if problem.dtype in FORMATS else b
        floats = {"a": a, "b": b, "c": c, "d": d}
        arrays: Any = {n: np.asarray(v, np.float32) for n, v in floats.items() if v is not None}
        for name, (rows, expected) in self._expected.items():
            arrays |= {name: expected, f"{name}_rows": np.arange(len(a))[rows]}
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(
            suffix=".npz", prefix=f"gemm-{self._shape}-", dir=folder, delete=False
        ) as file:
            np.savez(file, sizes=problem.sizes, alpha=problem.alpha, beta=problem.beta, **arrays)
        return file.name


def _wide(array: Any) -> np.ndarray:
    """A `--dist` can make values whose squares overflow float32."""
    return np.asarray(array, np.float64)


def _error(actual: Any, expected: Any, addend: Any) -> float:
    """The product is rounded before `addend` joins it, so its size counts where the two cancel."""
    actual, expected = _wide(actual), _wide(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.linalg.norm(expected), np.linalg.norm(expected - addend)
        return float(np.linalg.norm(actual - expected) / max(*sizes, np.finfo(np.float64).tiny))


def statistics(array: Any) -> str:
    """
    >>> statistics([0, 1, 2, np.nan])
    '4 values, 1 NaN, 0 inf, 1 zeros; mean 1, spread 0.8165, from 0 to 2'
    """
    array = _wide(array)
    kinds = {"NaN": np.isnan(array), "inf": np.isinf(array), "zeros": array == 0}
    text = ", ".join([f"{array.size:,} values", *(f"{v.sum():,} {n}" for n, v in kinds.items())])
    if not (finite := array[np.isfinite(array)]).size:
        return text
    extremes = f"from {finite.min():.4g} to {finite.max():.4g}"
    return f"{text}; mean {finite.mean():.4g}, spread {finite.std():.4g}, {extremes}"
