"""Operands' values, as the CUTLASS profiler's `--dist` gives them."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from benchmarks.command import UsageError

_DEFAULTS = {
    "gaussian": {"mean": 0.0, "stddev": 4.0, "scale": 0},
    "uniform": {"min": -4.0, "max": 4.0, "scale": 0},
    "sequential": {"start": 0.0, "delta": 4.0, "scale": -1},
}


@dataclasses.dataclass(frozen=True)
class Distribution:
    kind: str
    first: float
    second: float
    scale: int  # If not negative, values are rounded to this many bits after the point.

    @classmethod
    def parse(cls, text: str) -> "Distribution":
        """
        >>> Distribution.parse("uniform,min:0,max:3")
        Distribution(kind='uniform', first=0.0, second=3.0, scale=0)
        """
        kind, *items = text.lower().replace(" ", "").split(",")
        if kind not in _DEFAULTS:
            raise UsageError(f"--dist must start with one of {', '.join(_DEFAULTS)}, not {kind!r}.")
        values = dict(_DEFAULTS[kind])
        for item in items:
            key, _, number = item.partition(":")
            try:
                if key not in values or not math.isfinite(float(number)):
                    raise ValueError
            except ValueError:
                keys = ", ".join(f"{name}:NUMBER" for name in values)
                raise UsageError(f"--dist={kind} takes {keys}, but got {item!r}.") from None
            values[key] = float(number)
        first, second, scale = values.values()
        if values.get("stddev", 0) < 0 or (kind == "uniform" and first > second) or scale > 32:
            raise UsageError(f"--dist={text} needs min ≤ max, stddev ≥ 0 and scale ≤ 32.")
        return cls(kind, first, second, int(scale))

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def draw(self, seed: int, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
        key = jax.random.key(seed, impl="rbg")
        if self.kind == "uniform":
            values = jax.random.uniform(key, shape, jnp.float32, self.first, self.second)
        elif self.kind == "gaussian":
            values = self.first + self.second * jax.random.normal(key, shape, jnp.float32)
        else:
            places = jnp.arange(math.prod(shape), dtype=jnp.float32).reshape(shape)
            values = self.first + self.second * places
        if self.scale >= 0:
            values = jax.lax.round(values * 2.0**self.scale) / 2.0**self.scale
        return values.astype(dtype)
