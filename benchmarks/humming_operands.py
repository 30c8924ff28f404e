"""Quantised experts as Humming loads them: the same codes and scales, with outputs first."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import moe_jax
from benchmarks.result import NotSupportedError
from benchmarks.workload import Workload
from moe_jax._experts import up_projections
from moe_jax._quant.array import map_matrices
from moe_jax._quant.format import scheme_of
from pallas_kernels import FP8_BLOCK


def humming_operands(workload: Workload, experts: moe_jax.Experts) -> dict[str, np.ndarray]:
    """Codes, scales and any bias, for "in", which joins gate and up, and for "down"."""
    if workload.weight_format not in ("fp8_block", "mxfp4") or workload.is_training:
        raise NotSupportedError("it is run only for fp8_block and mxfp4, with no gradients")
    is_ragged = workload.hidden % FP8_BLOCK or workload.intermediate % FP8_BLOCK
    if workload.weight_format == "fp8_block" and is_ragged:
        raise NotSupportedError(f"it takes only whole blocks of {FP8_BLOCK}")
    arrays = {}
    for name, parts in (
        ("in", up_projections(experts)),
        ("down", [(experts.w_down, experts.b_down)]),
    ):
        matrices: Any = [w for w, _ in parts]
        arrays[f"codes_{name}"] = np.asarray(jnp.concatenate([_bytes(w) for w in matrices], axis=1))
        arrays[f"scales_{name}"] = np.concatenate([np.asarray(w.scales).mT for w in matrices], 1)
        if workload.has_bias:
            arrays[f"b_{name}"] = np.concatenate([np.asarray(b) for _, b in parts], axis=1)
    return arrays


@jax.jit
def _bytes(w: moe_jax.QuantizedArray) -> jax.Array:
    """[E, N, bytes along K]. Of two 4-bit codes, the first is the low one."""

    def convert(blocks: jax.Array) -> jax.Array:
        codes = scheme_of(w.format).packing.unpack(blocks)[: w.shape[1]].T.view(jnp.uint8)
        return codes[:, ::2] | codes[:, 1::2] << 4 if w.format.name == "mxfp4" else codes

    return map_matrices(convert, w.codes, w.shape[:1])
