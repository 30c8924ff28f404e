"""A grouped matmul to profile, D = alpha · A · B + beta · C, with its operands and references."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.distributions import Distribution
from benchmarks.limits import require_memory
from benchmarks.workload import in_format, resolve_dtype
from moe_jax import _checks
from moe_jax._measure.rotation import bytes_in
from moe_jax._measure.trial import RUN_ONCE
from moe_jax._quant.array import operands as exact_operands

SIZES = "equal", "uniform", "skewed"
LAYOUTS = "kn", "nk"
HOST_FLOPS = 2e10  # Past this, the host checks evenly spaced rows rather than all.


class Operands(NamedTuple):
    a: jax.Array  # [groups · m, k]
    b: Any  # [groups, k, n], maybe quantised.
    c: jax.Array | None  # [groups · m, n], or None if beta is zero.


@dataclasses.dataclass(frozen=True)
class GemmProblem:
    m: int  # Rows in a group, on average.
    n: int
    k: int
    groups: int
    group_sizes: str  # How the rows are dealt to the groups.
    dtype: str
    layout: str  # Of a group's B in memory.
    alpha: float
    beta: float
    dist: str
    seed: int

    @property
    def rows(self) -> int:
        return self.groups * self.m

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.n * (self.k + bool(self.beta))

    @property
    def nbytes(self) -> float:
        """A, C if it is read, D, and B for the groups that have rows."""
        a, b, _ = self.abstract_operands
        others = self.rows * (self.k + self.n * (2 if self.beta else 1)) * a.dtype.itemsize
        return others + bytes_in(b) * int(np.count_nonzero(self.sizes)) / self.groups

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        if self.group_sizes == "equal":
            return np.full(self.groups, self.m, np.int32)
        rng = np.random.default_rng(self.seed)
        odds = 1 / (1 + rng.permutation(self.groups) * (self.group_sizes == "skewed"))
        return rng.multinomial(self.rows, odds / odds.sum()).astype(np.int32)

    @functools.cached_property
    def abstract_operands(self) -> Operands:
        return jax.eval_shape(self._draw)

    def fault(self) -> str:
        """Why no implementation could run it, if so."""
        try:
            _checks.count("--groups", self.groups, most=_checks.MAX_EXPERTS)
            _checks.rows("--groups × --m", self.rows)
            for name in "n", "k":
                _checks.count(f"--{name}", getattr(self, name), most=2**22)
        except ValueError as error:
            return str(error)
        return ""

    def make_operands(self) -> Operands:
        elements = self.rows * (self.k + 2 * self.n) + self.groups * self.k * self.n
        require_memory(elements * resolve_dtype(self.dtype)[0].itemsize)
        return self._draw()

    def finish(self, product: Any, c: Any) -> Any:
        product = product if self.alpha == 1 else self.alpha * product
        return product if c is None else product + self.beta * c

    def device_reference(self, operands: Operands) -> jax.Array:
        """XLA's dense matmul, which is cuBLAS's on a GPU, on each group in float32."""
        tallest = int(self.sizes.max())

        def run(a: jax.Array, b: Any, c: jax.Array | None, starts: jax.Array) -> jax.Array:
            a = jnp.pad(a, ((0, tallest), (0, 0)))

            def add_group(product: jax.Array, group: Any) -> tuple[jax.Array, None]:
                # What a short group writes past its end, the next ones overwrite.
                start, matrix = group
                pair = exact_operands(lax.dynamic_slice_in_dim(a, start, tallest), matrix)
                rows = jnp.dot(*pair, precision="highest", preferred_element_type=jnp.float32)
                return lax.dynamic_update_slice_in_dim(product, rows, start, 0), None

            product, _ = lax.scan(add_group, jnp.zeros((len(a), self.n), jnp.float32), (starts, b))
            return self.finish(product[: self.rows], None if c is None else c.astype(jnp.float32))

        starts = np.cumsum(self.sizes, dtype=np.int32) - self.sizes
        return jax.jit(run, compiler_options=RUN_ONCE)(*operands, starts)

    def host_reference(self, operands: Operands) -> tuple[np.ndarray, np.ndarray]:
        """Which rows it computed, and those in float64."""
        count = min(self.rows, max(2, int(HOST_FLOPS / (2 * self.n * self.k))))
        rows = np.linspace(0, self.rows - 1, count).round().astype(np.int32)
        group_of_row = np.searchsorted(np.cumsum(self.sizes), rows, side="right")
        groups, firsts = np.unique(group_of_row, return_index=True)
        a, products = np.asarray(operands.a)[rows], []
        for group, own in zip(groups, np.split(a, firsts[1:]), strict=True):
            matrix = jax.tree.map(lambda array, group=group: array[group], operands.b)
            pair = exact_operands(jnp.asarray(own), matrix)
            left, right = (np.asarray(each, np.float64) for each in pair)
            products.append(left @ right)
        c = None if operands.c is None else np.asarray(operands.c[rows], np.float64)
        return rows, self.finish(np.concatenate(products), c)

    def _draw(self) -> Operands:
        dtype, weight_format = resolve_dtype(self.dtype)
        draw, first = Distribution.parse(self.dist).draw, 3 * self.seed
        b = draw(first, (self.groups, self.k, self.n), dtype)
        return Operands(
            draw(first + 1, (self.rows, self.k), dtype),
            in_format(b, weight_format),
            draw(first + 2, (self.rows, self.n), dtype) if self.beta else None,
        )
