"""A grouped matmul's operands as a kernel takes them: pointers, and constants about them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moe_jax._backends.triton.kernels.launch import launch
from moe_jax._backends.triton.kernels.tf32 import round_to_tf32
from moe_jax._backends.triton.tactics import TritonTactic
from pallas_kernels.contract import E4M3, Gpu, LowRank, Operands, Transposed

_RANK_STEP_BYTES = 64


@dataclasses.dataclass(frozen=True)
class Rank:
    """The shape of a `LowRank`."""

    size: int = 0  # R, or 0 for no adapter.
    depth: int = 0  # Of a step.
    first: int = 0
    row_width: int = 0
    place: int = 0  # Of its rows among all the adapters' arrays. Its matrices come next.


@dataclasses.dataclass(frozen=True)
class Static:
    """All that is known about a matmul when it is compiled."""

    inputs: int  # K. For fp8 weights, with the zeros that fill its last block.
    row_width: int  # Of `x`. For fp8 rows, likewise.
    columns: int  # N.
    kind: str  # A `Coding`'s.
    is_transposed: bool
    bits: int  # Of a packed code.
    block_depth: int  # Inputs in a block of them.
    group: int  # Inputs that share a scale, or 0 if all do.
    per_column: bool  # Whether fp8 has a scale for each.
    to_fp8: bool  # Whether packed codes are decoded to e4m3.
    is_e4m3: bool  # Whether dense weights are.
    sums: Any  # Their Triton type.
    precision: str  # Of float32 products, as `tl.dot` names it.
    has_fp8: bool
    tile_rows: int
    tile_columns: int
    depth: int
    band_tiles: int
    swap: bool
    rounds_first: bool
    ranks: tuple[Rank, ...]  # Of each matrix's adapter.

    @property
    def multiplies_fp8(self) -> bool:
        return (self.kind == "fp8" or self.to_fp8) and not self.is_transposed

    @property
    def stored(self) -> "Static":
        """For transposed weights: the matmul that would read the same pieces as they are stored."""
        sides = {"inputs": self.columns, "columns": self.inputs}
        piece = {"depth": self.tile_columns, "tile_columns": self.depth}
        changes: dict[str, Any] = sides | piece
        return dataclasses.replace(self, is_transposed=False, **changes)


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
    adapters = (*operands.adapters, None, None)[: len(operands.weights)]
    first, row_width = operands.weights[0], operands.x.shape[1]
    to_fp8 = operands.coding.to_fp8 and not isinstance(first, Transposed)
    static = Static(
        inputs=first.inputs if to_fp8 else row_width,
        row_width=row_width,
        columns=operands.columns,
        kind=operands.coding.kind,
        is_transposed=isinstance(first, Transposed),
        bits=operands.coding.bits,
        block_depth=operands.coding.block_depth,
        group=operands.coding.group or 0,
        per_column=operands.coding.per_column,
        to_fp8=to_fp8,
        is_e4m3=_arrays_of(first)[0].dtype == E4M3,
        sums=tl.int32 if operands.x.dtype == jnp.int8 else tl.float32,
        precision=precision,
        has_fp8=gpu.has_fp8,
        tile_rows=tactic.tile_rows,
        tile_columns=tactic.tile_columns,
        depth=tactic.depth,
        band_tiles=tactic.band_tiles,
        swap=tactic.swap,
        rounds_first=tactic.rounds_first,
        ranks=tuple(_rank_of(a, len(_arrays_of(adapters[:i]))) for i, a in enumerate(adapters)),
    )
    terms = operands.terms
    if tactic.rounds_first:
        table: Any = operands.table if operands.is_padded else None
        terms = [term._replace(x=round_to_tf32(term.x, table, gpu)) for term in terms]
    inputs = {
        "terms": tuple(
            (_arrays_of((term.x, term.x_scales)), tuple(map(_arrays_of, term.weights)))
            for term in terms
        ),
        "adapters": _arrays_of(adapters) or None,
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


def _arrays_of(tree: Any) -> tuple[jax.Array, ...]:
    """Of `Quantized`: the codes, the scales, and any zero points or global scale."""
    return tuple(jax.tree.leaves(tree))


def _rank_of(adapter: LowRank | None, place: int) -> Rank:
    if adapter is None:
        return Rank()
    size, deepest = adapter.matrices.shape[2], _RANK_STEP_BYTES // adapter.rows.dtype.itemsize
    return Rank(size, math.gcd(size, deepest), adapter.first, adapter.rows.shape[1], place)
