"""A grouped matmul's operands as a kernel takes them: pointers, and constants about them."""

import dataclasses
from typing import Any

import jax
import triton

from moe_jax._backends.triton.kernels.launch import launch
from moe_jax._backends.triton.tactics import TritonTactic
from pallas_kernels.contract import Gpu, Operands, Quantized, Transposed


@dataclasses.dataclass(frozen=True)
class Static:
    """All that is known about a matmul when it is compiled."""

    inputs: int  # K. For fp8, with the zeros that fill its last block.
    columns: int  # N.
    kind: str  # "transposed", or a `Coding`'s kind.
    bits: int  # Of a packed code.
    block_depth: int  # Inputs in a block of them.
    group: int  # Inputs that share a scale, or 0 if all do.
    per_column: bool  # Whether fp8 has a scale for each.
    precision: str  # Of float32 products, as `tl.dot` names it.
    has_fp8: bool
    tile_rows: int
    tile_columns: int
    depth: int
    band_tiles: int
    swap: bool


def launch_matmul(
    body: Any,
    operands: Operands,
    more_inputs: dict[str, Any],
    outputs: tuple[Any, ...],
    *,
    tactic: TritonTactic,
    gpu: Gpu,
    precision: str,
    **options: Any,
) -> Any:
    """Launches a block for each tile of each column of tiles."""
    static = Static(
        inputs=operands.x.shape[1],
        columns=operands.columns,
        kind="transposed" if isinstance(operands.weights[0], Transposed) else operands.coding.kind,
        bits=operands.coding.bits,
        block_depth=operands.coding.block_depth,
        group=operands.coding.group or 0,
        per_column=operands.coding.per_column,
        precision=precision,
        has_fp8=gpu.has_fp8,
        tile_rows=tactic.tile_rows,
        tile_columns=tactic.tile_columns,
        depth=tactic.depth,
        band_tiles=tactic.band_tiles,
        swap=tactic.swap,
    )
    inputs = {
        "terms": tuple((term.x, tuple(map(_arrays_of, term.weights))) for term in operands.terms),
        "table": tuple(jax.tree.leaves(operands.table)),
        "gather": operands.gather,
        "row_scales": operands.row_scales,
    }
    return launch(
        body,
        inputs | more_inputs,
        outputs,
        blocks=len(operands.table.expert) * triton.cdiv(operands.columns, tactic.tile_columns),
        gpu=gpu,
        warps=tactic.warps,
        stages=tactic.stages,
        static=static,
        **options,
    )


def _arrays_of(w: Any) -> tuple[jax.Array, ...]:
    """The matrices; or the codes, the scales, and any zero points or global scale."""
    return tuple(jax.tree.leaves(w)) if isinstance(w, Quantized | Transposed) else (w,)
