"""What a back end gives the tiled pipeline."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax

from pallas_kernels.contract.operands import (
    ActivationGradient,
    Columns,
    Fp8Gradient,
    Quantized,
    Rounding,
    Rows,
)
from pallas_kernels.contract.tactics import Choices, Gpu
from pallas_kernels.contract.tiles import Sorted

MAX_EXPERTS = 1024  # The sort and the gating keep a value per expert in registers.


@dataclasses.dataclass(frozen=True, eq=False)
class Kernels:
    """One back end's kernels, bound to a card. `pallas_kernels.hopper` documents their arguments.

    They trust their caller to check shapes and dtypes. A set is part of a trace's key by its
    identity, so a back end makes each only once.
    """

    gpu: Gpu
    choices: type[Choices[Any]]
    decoders: Collection[str]  # The kinds of packed `Coding` that `tiled_matmul` takes.
    fused_roundings: tuple[Rounding, ...]  # Those that it can apply to its result.
    takes_one_token: bool  # Whether it and `combine` take a `OneToken`, in place of a sort.
    takes_shared: bool  # Whether those two and the sort take a shared expert, as one more.
    training_step: int  # The kernels for gradients need I to be a multiple of this.
    sort_by_expert: Callable[..., Sorted]
    quantize_rows: Callable[..., Rows]
    tiled_matmul: Callable[..., Rows]
    combine: Callable[..., jax.Array]
    matmul_and_save: Callable[..., tuple[Rows, tuple[jax.Array, ...]]]
    activation_gradient: Callable[..., ActivationGradient]
    weight_gradient: Callable[..., jax.Array]
    # For training in fp8.
    round_weights: Callable[..., tuple[Quantized, Quantized | None]]
    round_columns: Callable[..., Columns]
    fp8_activation_gradient: Callable[..., Fp8Gradient]
    fp8_weight_gradient: Callable[..., jax.Array]
