"""Copies of a timed program's operands. A model reads each layer from memory, not from L2."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax._base.device import l2_bytes, memory_bytes
from moe_jax._experts.weights import Experts

MAX_COPIES = 64


class Reads(NamedTuple):
    """Bytes of one copy of the operands."""

    by_each_call: float
    by_any_call: float

    @classmethod
    def of_layer(cls, x: jax.Array, routes: Sequence[Any], experts: Experts) -> "Reads":
        """Each route starts with its expert ids."""
        is_used = np.array([np.isin(np.arange(experts.num_experts), ids) for ids, _ in routes])
        shares = is_used.mean(), is_used.any(0).mean()
        return cls(*(x.nbytes + share * bytes_in(experts) for share in shares))


def copies_for(reads: Reads, operands: Any) -> int:
    """Enough to read three times the L2 cache, within a quarter of the free memory."""
    if reads.by_any_call >= (wanted := 3 * cache_bytes()):
        return 1
    affordable = 1 + max(free_bytes(), 0) // 4 // bytes_in(operands)
    # The calls are dealt out among the copies, so a copy may get only one.
    return min(math.ceil(wanted / reads.by_each_call), affordable, MAX_COPIES)


def calls_that_fit(calls: int, gradient_bytes: int) -> int:
    """A program keeps every call's gradients. They may have half of the free memory."""
    return max(1, min(calls, free_bytes() // 2 // gradient_bytes))


def rotate(
    copies: int, x: Any, calls: Sequence[tuple[Any, ...]], *shared: Any
) -> tuple[list[Any], Sequence[tuple[Any, ...]], *tuple[Any, ...]]:
    """The arguments of `trial.in_sequence`'s program. The last call stays last."""
    if copies == 1:
        return [x], calls, *shared
    spares = (jax.tree.map(jnp.copy, (x, shared)) for _ in range(copies - 1))
    xs, rests = map(list, zip((x, shared), *spares, strict=True))
    repeated = list(calls) * math.ceil(copies / len(calls))
    return xs, [(*call, *rests[index % copies]) for index, call in enumerate(repeated)]


def bytes_in(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def cache_bytes() -> int:
    """Of the GPU's L2, or 0 with no GPU."""
    return l2_bytes(jax.local_devices()[0]) if jax.default_backend() == "gpu" else 0


def free_bytes() -> int:
    """Device memory that JAX could still allocate."""
    device = jax.local_devices()[0]
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    held = sum(array.nbytes for array in jax.live_arrays())
    if device.platform == "gpu":  # The platform allocator keeps no count.
        return memory_bytes(device) * 9 // 10 - held  # CUDA needs some for itself.
    # Half of the host's memory is left for everything else.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 - held
