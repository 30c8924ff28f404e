"""What a back end gives the pipeline."""

import dataclasses
from collections.abc import Callable

import jax

from pallas_kernels import ActivationGradient, Gpu, Rounding, Rows, Sorted


@dataclasses.dataclass(frozen=True, eq=False)
class Kernels:
    """One back end's kernels, bound to a card. `pallas_kernels` documents their arguments.

    A set is part of a trace's key by its identity, so a back end makes each only once.
    """

    backend: str
    gpu: Gpu
    fused_roundings: tuple[Rounding, ...]  # Those that `tiled_matmul` can apply to its result.
    takes_one_token: bool  # Whether it and `combine` take a `OneToken`, in place of a sort.
    sort_by_expert: Callable[..., Sorted]
    quantize_rows: Callable[..., Rows]
    tiled_matmul: Callable[..., Rows]
    combine: Callable[..., jax.Array]
    matmul_and_save: Callable[..., tuple[jax.Array, tuple[jax.Array, ...]]]
    activation_gradient: Callable[..., ActivationGradient]
    weight_gradient: Callable[..., jax.Array]
