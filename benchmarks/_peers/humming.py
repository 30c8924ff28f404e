"""JAX's side of the Humming baseline: its weights, and the part of its time that is its own."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from benchmarks._problems.layer import Workload
from benchmarks._results.result import NotSupportedError
from moe_jax._benchmarking import instruments

_WITH_BFLOAT16_SCALES = "fp8", "int4", "int4+fp8"
FORMATS = *_WITH_BFLOAT16_SCALES, "fp8_block", "mxfp4", "mxfp4+fp8"
_BLOCK = 128
_ITS_KERNELS = "humming<", "process_input"
_OUR_GLUE = "moe_count", "moe_sort", "moe_combine"


def exact_experts(workload: Workload, experts: moe_jax.Experts) -> moe_jax.Experts:
    """The same codes, with scales that Humming and the reference apply alike.

    It holds some formats' scales in bfloat16, and for int4+fp8 moe-jax rounds each scaled code to
    e4m3. Neither rounding changes a value if the scales are powers of two.
    """
    if workload.dtype_name not in FORMATS or workload.is_training:
        raise NotSupportedError(f"it is run only for {', '.join(FORMATS)}, with no gradients")
    is_ragged = workload.hidden % _BLOCK or workload.intermediate % _BLOCK
    if is_ragged and not workload.dtype_name.startswith("mxfp4"):
        raise NotSupportedError(f"it takes only whole blocks of {_BLOCK}")
    if workload.dtype_name not in _WITH_BFLOAT16_SCALES:
        return experts
    matrices: dict[str, Any] = {
        name: dataclasses.replace(w, scales=jax.lax.reduce_precision(w.scales, 8, 0))
        for name, w in vars(experts).items()
        if isinstance(w, moe_jax.QuantizedArray)
    }
    return dataclasses.replace(experts, **matrices)


def operands(workload: Workload, experts: moe_jax.Experts) -> dict[str, np.ndarray]:
    """The codes, scales and biases, with outputs first. "in" joins gate and up."""

    def scales_of(w: moe_jax.QuantizedArray) -> np.ndarray:
        scales = np.asarray(w.scales).mT
        if workload.dtype_name not in _WITH_BFLOAT16_SCALES:
            return scales
        # Gate and up share a matrix there, so fp8's one scale becomes one for each output.
        shape = len(scales), w.shape[-1], scales.shape[-1]
        return np.broadcast_to(scales, shape).astype(jnp.bfloat16)

    arrays, inward = {}, ["gate", "up"] if workload.is_gated else ["up"]
    for name, parts in ("in", inward), ("down", ["down"]):
        matrices, biases = ([getattr(experts, f"{kind}_{p}") for p in parts] for kind in "wb")
        codes = jnp.concatenate([instruments.plain_codes(w) for w in matrices], axis=1)
        arrays[f"codes_{name}"] = np.asarray(codes)
        arrays[f"scales_{name}"] = np.concatenate(list(map(scales_of, matrices)), axis=1)
        if workload.has_bias:
            arrays[f"b_{name}"] = np.concatenate(biases, axis=1)
    return arrays


def without_its_glue(theirs: Mapping[str, float], ours: Mapping[str, float]) -> str:
    """Takes each side's times by kernel. An engine would sort and combine faster than PyTorch."""
    own, glue = (
        sum(time for kernel, time in times.items() if any(name in kernel for name in names))
        for times, names in ((theirs, _ITS_KERNELS), (ours, _OUR_GLUE))
    )
    return f"its own kernels: {own:,.1f} µs; with moe-jax's sort and combine: {own + glue:,.1f} µs"
