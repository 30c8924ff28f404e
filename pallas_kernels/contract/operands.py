"""What the kernels read and write. docs/quantization.md gives the quantised layouts."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.contract.tiles import OneToken, TileTable

# An array outside a kernel, and a reference to it inside. Pallas has no public type for those.
type Ref = Any
# Takes a float32 array for each matrix, and works element by element.
type Elementwise = Callable[..., jax.Array]

E4M3 = jnp.dtype(jnp.float8_e4m3fn)
FP8_BLOCK = 128  # Inputs that one fp8 wgmma group spans, and the side of a block with one scale.
MX_BLOCK = 32
WIDTH_STEP = 64  # The Hopper kernels work on whole multiples of this, along K and N.
WORDS = 8  # uint32 words in one column of a block of packed codes.


@dataclasses.dataclass(frozen=True)
class Coding:
    """How codes stand for weights.

    Attributes:
      kind: "dense", "fp8", or the name of the decoder that each back end has for packed codes.
      bits: Of one code.
      group: How many inputs share a scale, or None for all.
      group_bytes: The most that a decoder reads for one column of a group: scale and zero point.
      per_column: For "fp8" with no groups, whether each column has a scale of its own.
    """

    kind: str
    bits: int
    group: int | None = None
    group_bytes: int = 0
    per_column: bool = False

    @property
    def is_packed(self) -> bool:
        """Whether the codes are decoded in registers."""
        return self.kind not in ("dense", "fp8")

    @property
    def block_depth(self) -> int:
        """The inputs that one column of a block of packed codes holds."""
        return WORDS * 32 // self.bits

    @property
    def row_item_bytes(self) -> int:
        """Of the activations that these weights multiply."""
        return 1 if self.kind == "fp8" else 2

    def groups_in(self, depth: int) -> int:
        """How many groups a step of `depth` inputs touches."""
        return -(-depth // (self.group or depth))

    def column_bytes(self, depth: int) -> int:
        """The most shared memory that a step needs for one column's codes and scales."""
        return depth * self.bits // 8 + self.groups_in(depth) * self.group_bytes


DENSE = Coding("dense", 16)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Stands for matrices [E, K, N]."""

    codes: Ref  # [E, blocks along K, N, a column's codes in one block]
    scales: Ref  # [E, groups along K, groups along N]
    zero_points: Ref | None
    global_scale: Ref | None  # [E]
    coding: Coding = dataclasses.field(metadata={"static": True})


class Transposed(NamedTuple):
    """Stands for matrices [E, K, N]."""

    matrices: Ref  # [E, N, K]


# e4m3 with a float32 scale per "row" or per "block" of 128, or with a power of two per 32: "mx".
# With "block_up", a block's scale is rounded up to a power of two.
type Rounding = Literal["row", "block", "block_up", "mx"]
BLOCK_ROUNDINGS: tuple[Rounding, ...] = "block", "block_up"


class Rows(NamedTuple):
    """Rows as a matmul takes them.

    fp8 codes have scales, and zeros that fill their last block of 128. With "mx" rounding the
    values themselves are exact in bfloat16, so they need no scales.
    """

    values: jax.Array
    scales: jax.Array | None = None  # float32 [rows, 1] or [rows, blocks]


class Operands(NamedTuple):
    """Arrays outside the kernel, and references to them inside.

    By default, `x` and the output are both sorted, padded buffers. `gather` and `group_starts`
    each change that.
    """

    x: Ref  # [rows, K]
    # One or two of [E, K, N] or of `Quantized` with one coding, or one `Transposed`. All multiply
    # the same rows.
    weights: tuple[Ref, ...]
    table: TileTable | OneToken
    biases: tuple[Ref | None, ...] = (None, None)  # [E, N], in the order of `weights`.
    row_scales: Ref | None = None  # float32 per sorted row, applied before the biases.
    gather: Ref | None = None  # For each sorted row, the row of `x` that it reads.
    # int32 [E + 1]: `x` and the output have no padding, and expert e starts at this row of both.
    # Output rows from the last entry on are zero.
    group_starts: Ref | None = None
    x_scales: Ref | None = None  # With fp8 weights, `x` holds codes: see `Rows`.
    plus: tuple[tuple[Ref, Ref], ...] = ()  # More pairs of x and weights, whose products are added.
    saved: tuple[Ref, ...] = ()  # The activation's arguments, for its gradient.

    @property
    def terms(self) -> list["Operands"]:
        """The products that are added up."""
        first = self._replace(plus=())
        return [first, *(first._replace(x=x, weights=(weights,)) for x, weights in self.plus)]

    @property
    def coding(self) -> Coding:
        return w.coding if isinstance(w := self.weights[0], Quantized) else DENSE

    @property
    def columns(self) -> int:
        if isinstance(w := self.weights[0], Transposed):
            return w.matrices.shape[1]
        if isinstance(w, Quantized):
            return (w.scales if w.coding.is_packed else w.codes).shape[2]
        return w.shape[2]

    def output_shape(self, tile_rows: int) -> tuple[int, int]:
        padded_rows = self.table.expert.shape[0] * tile_rows
        return padded_rows if self.group_starts is None else len(self.x), self.columns

    @property
    def copies_rows(self) -> bool:
        """Whether `x` is read row by row, because its tiles are not where TMA can fetch them."""
        return self.gather is not None or self.group_starts is not None


class ActivationGradient(NamedTuple):
    """For G = rows @ weights, a = activation(*saved), and each row's scale s."""

    of_arguments: tuple[jax.Array, ...]  # What s · G becomes on its way back through a.
    scaled_activation: jax.Array  # s · a, for the gradient of the down projection's matrix.
    of_scales: jax.Array  # float32 [rows, column tiles]: each row adds up to ⟨G, a⟩.
