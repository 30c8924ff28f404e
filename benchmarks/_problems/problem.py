"""What all kinds of problem share: their dtypes, and what becomes of one that is unsound."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

import moe_jax
from benchmarks._values import UsageError
from moe_jax._benchmarking import instruments

FORMATS = {name: moe_jax.WeightFormat(name) for name in instruments.FORMATS} | {
    "int4_per_output": moe_jax.WeightFormat("int4", group_size=None),
    "fp8_static": moe_jax.WeightFormat("fp8", input_scale=True),
    **{
        f"{name}+fp8": moe_jax.WeightFormat(name, activations="fp8")
        for name in instruments.TAKE_ACTIVATIONS
    },
}
# Each name that is taken, TensorRT-LLM's included, and the dtype or weight format that it means.
DTYPES = {
    **dict.fromkeys(["bf16", "bfloat16"], "bfloat16"),
    **dict.fromkeys(["fp16", "float16", "half"], "float16"),
    **dict.fromkeys(["fp32", "float32", "float"], "float32"),
    **{name: name for name in FORMATS},
    "fp4": "nvfp4",
    "wfp4afp8": "mxfp4_fp8",
}


def dtype_of_rows(name: str) -> jnp.dtype:
    return jnp.dtype("bfloat16" if name in FORMATS else name)


def uses_fp8_cores(name: str) -> bool:
    return name in FORMATS and instruments.multiplies_fp8(FORMATS[name])


def as_weights(w: jax.Array, name: str) -> Any:
    """Quantised, if `name` is a format's. Static input scales are 1, as a new layer's are."""
    if name not in FORMATS:
        return w
    codes = moe_jax.quantize(w, dataclasses.replace(FORMATS[name], input_scale=False))
    scale = jnp.ones(len(w), jnp.float32) if FORMATS[name].input_scale else None
    return dataclasses.replace(codes, input_scale=scale, format=FORMATS[name])


class Problem(Protocol):
    def check(self) -> None:
        """Raises `ValueError` if no implementation could run it."""

    @functools.cached_property
    def fault(self) -> str:
        try:
            self.check()
        except ValueError as error:
            return str(error)
        return ""


def require_one_sound(problems: Sequence[Problem]) -> None:
    """Among sound problems, a faulty one costs only its own row."""
    if all(problem.fault for problem in problems):
        raise UsageError(problems[0].fault)
