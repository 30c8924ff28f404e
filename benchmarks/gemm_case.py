"""Checks and times the implementations of one grouped matmul."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from benchmarks.gemm_problem import GemmProblem, Operands
from benchmarks.method import Method
from benchmarks.result import Result, verdict
from moe_jax._backends import TILED_BACKENDS
from moe_jax._backends.tiled import grouped
from moe_jax._measure import trial
from moe_jax._measure.rotation import Reads
from moe_jax._quant.array import is_quantized
from moe_jax._tuning.tactics import Tactic
from pallas_kernels import table_from_sizes

REFERENCES = "device", "host"
SAVE_WHEN = "never", "incorrect", "always"

# Takes A, B and the groups' sizes.
type Multiply = Callable[[jax.Array, Any, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class GemmCase:
    problem: GemmProblem
    method: Method
    references: Sequence[str]
    save_when: str
    workspace: Path

    def ours(self, row: Result, tactic: Tactic | None) -> Result:
        def multiply(a: jax.Array, b: Any, sizes: jax.Array) -> jax.Array:
            is_transposed = self.problem.layout == "nk"
            if tactic is None:
                return moe_jax.grouped_matmul(
                    a, b.mT if is_transposed else b, sizes, backend=row.backend
                )
            kernels = TILED_BACKENDS[row.backend].current_kernels(a.dtype)
            starts = jnp.cumsum(jnp.pad(sizes, (1, 0)))
            if not is_transposed:
                return grouped.forward(kernels, a, b, starts, a.dtype, tactic)
            table = table_from_sizes(sizes, len(a), tactic.tile_rows)
            return grouped.transposed_matmul(kernels, a, b, starts, table, tactic)

        return self._run(row, multiply)

    def batched(self, row: Result) -> Result:
        """XLA's batched matmul, which is cuBLAS's on a GPU. The groups must be equal."""

        def multiply(a: jax.Array, b: jax.Array, _: jax.Array) -> jax.Array:
            stacked = a.reshape(len(b), self.problem.m, -1)
            return jnp.einsum(f"gmk,g{self.problem.layout}->gmn", stacked, b).reshape(len(a), -1)

        return self._run(row, multiply, trial.RUN_ONCE)

    @functools.cached_property
    def _operands(self) -> Operands:
        return self.problem.make_operands()

    @functools.cached_property
    def _expected(self) -> dict[str, tuple[Any, Any]]:
        """For each reference, the rows that it has, and their values."""
        compute = {
            "device": lambda operands: (slice(None), self.problem.device_reference(operands)),
            "host": self.problem.host_reference,
        }
        return {name: compute[name](self._operands) for name in self.references}

    def _run(self, row: Result, multiply: Multiply, options: Any = None) -> Result:
        problem, (a, b, c) = self.problem, self._operands

        def gemm(rows: tuple[jax.Array, jax.Array], b: Any, c: jax.Array | None) -> jax.Array:
            product = multiply(rows[0], b, rows[1]).astype(jnp.float32)
            d = problem.finish(product, c if c is None else c.astype(jnp.float32))
            return d.astype(a.dtype)

        name = f"{row.implementation} {problem.groups}x{problem.m}x{problem.n}x{problem.k}"
        d, timing = self.method.time(
            name,
            gemm,
            (a, jnp.asarray(problem.sizes)),  # So that every call cuts its groups into tiles.
            [()] * trial.CALLS,
            b.mT if problem.layout == "nk" else b,
            c,
            reads=Reads(problem.nbytes, problem.nbytes),
            options=options,
        )
        row = dataclasses.replace(row, disposition="not_verified", **timing._asdict())
        lines = []
        if self.references:
            errors = {
                name: _error(d[rows], values, 0 if c is None else problem.beta * _wide(c[rows]))
                for name, (rows, values) in self._expected.items()
            }
            error, tolerance = float(np.max(list(errors.values()))), trial.tolerance(a.dtype, b)
            row = dataclasses.replace(row, disposition=verdict(error, tolerance), error=error)
            if error == 0 and not d.any():
                reason = "the result is all zeros, which checks nothing: see --dist and its scale"
                row = dataclasses.replace(row, disposition="not_verified", reason=reason)
            for key, (rows, values) in self._expected.items():
                if verdict(errors[key], tolerance) == "incorrect":
                    lines += [f"result: {statistics(d[rows])}", f"{key}: {statistics(values)}"]
        if self.save_when in ("always", row.disposition):
            lines.append(f"saved: {self._save(d)}")
        return dataclasses.replace(row, details="\n".join(lines))

    def _save(self, d: jax.Array) -> str:
        a, b, c = self._operands
        b = moe_jax.dequantize(b) if is_quantized(b) else b
        floats = {"a": a, "b": b, "c": c, "d": d}
        arrays: Any = {n: np.asarray(v, np.float32) for n, v in floats.items() if v is not None}
        for name, (rows, values) in self._expected.items():
            arrays |= {name: values, f"{name}_rows": np.arange(len(a))[rows]}
        self.workspace.mkdir(parents=True, exist_ok=True)
        problem = self.problem
        prefix = f"gemm-{problem.groups}x{problem.m}x{problem.n}x{problem.k}-"
        with tempfile.NamedTemporaryFile(
            suffix=".npz", prefix=prefix, dir=self.workspace, delete=False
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
    values = np.asarray(array, np.float64)
    kinds = {"NaN": np.isnan(values), "inf": np.isinf(values), "zeros": values == 0}
    text = ", ".join([f"{values.size:,} values", *(f"{v.sum():,} {n}" for n, v in kinds.items())])
    if not (finite := values[np.isfinite(values)]).size:
        return text
    extremes = f"from {finite.min():.4g} to {finite.max():.4g}"
    return f"{text}; mean {finite.mean():.4g}, spread {finite.std():.4g}, {extremes}"
