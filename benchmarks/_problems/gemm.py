"""A grouped matmul to profile, D = alpha · A · B + beta · C, with its operands and references."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import _values as values
from benchmarks._problems.problem import Problem, as_weights, dtype_of_rows
from benchmarks._values import checked, whole
from moe_jax._benchmarking import instruments

GROUP_SIZES = "equal", "uniform", "skewed"
LAYOUTS = "kn", "nk"
HOST_FLOPS = 2e10  # Past this, the host checks evenly spaced rows rather than all.
_DISTRIBUTIONS = {
    "gaussian": {"mean": 0.0, "stddev": 4.0, "scale": 0},
    "uniform": {"min": -4.0, "max": 4.0, "scale": 0},
    "sequential": {"start": 0.0, "delta": 4.0, "scale": -1},
}


@dataclasses.dataclass(frozen=True)
class Distribution:
    """Operands' values, as the CUTLASS profiler's `--dist` gives them."""

    text: str
    kind: str
    first: float
    second: float
    scale: int  # If not negative, values are rounded to this many bits after the point.

    @classmethod
    def parse(cls, text: str) -> "Distribution":
        kind, *items = text.lower().replace(" ", "").split(",")
        settings = dict(values.word(_DISTRIBUTIONS)(kind))
        for key, _, number in (item.partition(":") for item in items):
            name = checked(f"Each key of --dist={kind}", values.word([*settings]), key)
            settings[name] = checked(f"The {name} of --dist", values.number(), number)
        first, second, scale = settings.values()
        if settings.get("stddev", 0) < 0 or (kind == "uniform" and first > second) or scale > 32:
            raise ValueError("needs min ≤ max, stddev ≥ 0 and scale ≤ 32")
        return cls(text, kind, first, second, int(scale))

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def draw(self, seed: int, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
        key = jax.random.key(seed, impl="rbg")
        if self.kind == "uniform":
            drawn = jax.random.uniform(key, shape, jnp.float32, self.first, self.second)
        elif self.kind == "gaussian":
            drawn = self.first + self.second * jax.random.normal(key, shape, jnp.float32)
        else:
            places = jnp.arange(math.prod(shape), dtype=jnp.float32).reshape(shape)
            drawn = self.first + self.second * places
        if self.scale >= 0:
            drawn = lax.round(drawn * 2.0**self.scale) / 2.0**self.scale
        return drawn.astype(dtype)


class Operands(NamedTuple):
    a: jax.Array  # [groups · m, k]
    b: Any  # [groups, k, n], maybe quantised.
    c: jax.Array | None  # [groups · m, n], or None if beta is zero.


@dataclasses.dataclass(frozen=True)
class Gemm(Problem):
    """Its fields are named as in flags and result files."""

    m: int  # Rows in a group, on average.
    n: int
    k: int
    groups: int
    group_sizes: str  # How the rows are dealt to the groups.
    dtype: str
    layout: str  # Of a group's B in memory.
    alpha: float
    beta: float
    dist: Distribution
    seed: int

    def check(self) -> None:
        checked("--groups", whole(1, instruments.MAX_EXPERTS), self.groups)
        checked("--groups × --m", whole(1, instruments.MAX_ROWS), self.rows)
        checked("Each of --n and --k", whole(1, 2**22), max(self.n, self.k))

    @property
    def heading(self) -> str:
        return (
            f"gemm:     {self.dtype}, B as {self.layout}, {self.group_sizes} groups, "
            f"alpha {self.alpha:g}, beta {self.beta:g}, {self.dist.text}"
        )

    @property
    def rows(self) -> int:
        return self.groups * self.m

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.n * (self.k + bool(self.beta))

    @property
    def nbytes(self) -> float:
        """A, C if it is read, D, and B for the groups that have rows."""
        a, b = self.in_library.a, self.in_library.b
        others = self.rows * (self.k + self.n * (2 if self.beta else 1)) * a.dtype.itemsize
        return others + instruments.bytes_in(b) * int(np.count_nonzero(self.sizes)) / self.groups

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        if self.group_sizes == "equal":
            return np.full(self.groups, self.m, np.int32)
        rng = np.random.default_rng(self.seed)
        odds = 1 / (1 + rng.permutation(self.groups) * (self.group_sizes == "skewed"))
        return rng.multinomial(self.rows, odds / odds.sum()).astype(np.int32)

    @functools.cached_property
    def in_library(self) -> instruments.Matmul:
        a, b, _ = jax.eval_shape(self._draw)
        return instruments.Matmul(a, b, is_transposed=self.layout == "nk")

    def make_operands(self) -> Operands:
        elements = self.rows * (self.k + 2 * self.n) + self.groups * self.k * self.n
        instruments.require_memory(elements * dtype_of_rows(self.dtype).itemsize)
        return self._draw()

    def finish(self, product: Any, c: Any) -> Any:
        product = product if self.alpha == 1 else self.alpha * product
        return product if c is None else product + self.beta * c

    def device_reference(self, operands: Operands) -> tuple[slice, jax.Array]:
        """All rows, from XLA's dense matmul on each group in float32: cuBLAS's on a GPU."""
        tallest = int(self.sizes.max())

        def run(a: jax.Array, b: Any, c: jax.Array | None, starts: jax.Array) -> jax.Array:
            a = jnp.pad(a, ((0, tallest), (0, 0)))

            def add_group(product: jax.Array, group: Any) -> tuple[jax.Array, None]:
                # What a short group writes past its end, the next ones overwrite.
                start, matrix = group
                own = lax.dynamic_slice_in_dim(a, start, tallest)
                pair = instruments.exact_operands(own, matrix)
                rows = jnp.dot(*pair, precision="highest", preferred_element_type=jnp.float32)
                return lax.dynamic_update_slice_in_dim(product, rows, start, 0), None

            product, _ = lax.scan(add_group, jnp.zeros((len(a), self.n), jnp.float32), (starts, b))
            return self.finish(product[: self.rows], None if c is None else c.astype(jnp.float32))

        starts = np.cumsum(self.sizes, dtype=np.int32) - self.sizes
        return slice(None), jax.jit(run, compiler_options=instruments.RUN_ONCE)(*operands, starts)

    def host_reference(self, operands: Operands) -> tuple[np.ndarray, np.ndarray]:
        """Which rows it computed, and those in float64."""
        count = min(self.rows, max(2, int(HOST_FLOPS / (2 * self.n * self.k))))
        rows = np.linspace(0, self.rows - 1, count).round().astype(np.int32)
        group_of_row = np.searchsorted(np.cumsum(self.sizes), rows, side="right")
        groups, firsts = np.unique(group_of_row, return_index=True)
        a, products = np.asarray(operands.a)[rows], []
        for group, own in zip(groups, np.split(a, firsts[1:]), strict=True):
            matrix = jax.tree.map(lambda array, group=group: array[group], operands.b)
            pair = instruments.exact_operands(jnp.asarray(own), matrix)
            left, right = (np.asarray(each, np.float64) for each in pair)
            products.append(left @ right)
        c = None if operands.c is None else np.asarray(operands.c[rows], np.float64)
        return rows, self.finish(np.concatenate(products), c)

    def _draw(self) -> Operands:
        draw, first, dtype = self.dist.draw, 3 * self.seed, dtype_of_rows(self.dtype)
        b = as_weights(draw(first, (self.groups, self.k, self.n), dtype), self.dtype)
        c = draw(first + 2, (self.rows, self.n), dtype) if self.beta else None
        return Operands(draw(first + 1, (self.rows, self.k), dtype), b, c)
