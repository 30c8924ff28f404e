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
# Plain operands for the 8-bit tensor cores, which take two integers or any two of the floats.
BYTE_DTYPES = jnp.dtype(jnp.int8), E4M3, jnp.dtype(jnp.float8_e5m2)
FP8_BLOCK = 128  # Inputs that one fp8 wgmma group spans, and the side of a block with one scale.
MX_BLOCK = 32
# With `Coding.to_fp8`, a column's largest scale gets this exponent. Codes up to 15 then fit e4m3.
TOP_SCALE_EXPONENT = 3
MX_SCALE_SPAN = 11  # An "mxfp4" group that lies more binades below that is taken for zero.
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
      to_fp8: For packed codes, whether the forward pass decodes them to e4m3 rather than 16 bits.
    """

    kind: str
    bits: int
    group: int | None = None
    group_bytes: int = 0
    per_column: bool = False
    to_fp8: bool = False

    @property
    def is_packed(self) -> bool:
        """Whether the codes are decoded in registers."""
        return self.kind not in ("dense", "fp8")

    @property
    def block_depth(self) -> int:
        """The inputs that one column of a block of packed codes holds."""
        return WORDS * 32 // self.bits

    @property
    def multiplies_fp8(self) -> bool:
        """Whether the forward pass takes rows of e4m3 codes."""
        return self.kind == "fp8" or self.to_fp8

    @property
    def row_item_bytes(self) -> int:
        """Of the activations that these weights multiply."""
        return 1 if self.multiplies_fp8 else 2

    def groups_in(self, depth: int) -> int:
        """How many groups a step of `depth` inputs touches."""
        return -(-depth // (self.group or depth))

    def column_bytes(self, depth: int) -> int:
        """The most shared memory that a step needs for one column's codes and scales."""
        return depth * self.bits // 8 + self.groups_in(depth) * self.group_bytes


DENSE, FP8_BLOCKS = Coding("dense", 16), Coding("fp8", 8, FP8_BLOCK)
BYTES = Coding("fp8", 8)  # For tactics alone: plain 8-bit operands are cut up as these codes are.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Stands for matrices [E, K, N]."""

    codes: Ref  # [E, blocks along K, N, a column's codes in one block]
    scales: Ref  # [E, groups along K, groups along N]
    zero_points: Ref | None
    global_scale: Ref | None  # [E]
    coding: Coding = dataclasses.field(metadata={"static": True})
    inputs: int = dataclasses.field(metadata={"static": True})  # K


class Transposed(NamedTuple):
    """Stands for matrices [E, K, N]."""

    matrices: Ref  # [E, N, K], or a `Quantized` for those, which is decoded even if it is fp8.


RANK_STEP = 16  # The depth of one tensor-core instruction.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """An adapter's term in a product: `rows[:, first : first + R] @ matrices[expert]ᵀ`.

    Both have the tokens' dtype. R and `first` are multiples of `RANK_STEP`.
    """

    rows: Ref  # Sorted and padded. Padding rows hold anything.
    matrices: Ref  # [E, N, R]
    first: int = dataclasses.field(default=0, metadata={"static": True})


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


class Columns(NamedTuple):
    """A sorted buffer of 128-row tiles, as an fp8 weight gradient takes it. Padding rows are zero.

    Only live tiles are defined. The order of a tile's rows is up to the back end.
    """

    codes: jax.Array  # e4m3 [tiles, columns, 128 rows]
    scales: jax.Array  # float32 [tiles, columns]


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
    # Output rows before the first entry, and from the last one on, are zero.
    group_starts: Ref | None = None
    x_scales: Ref | None = None  # If `x` holds fp8 codes: see `Rows`.
    # More products to add: each has an x and weights, and with fp8 also the scales of that x.
    plus: tuple[tuple[Ref, ...], ...] = ()
    saved: tuple[Ref, ...] = ()  # The activation's arguments, for its gradient.
    # In the order of `weights`. Each is added to its product before `row_scales` are applied.
    adapters: tuple[LowRank | None, ...] = (None, None)
    # The `weights` and `biases` of the table's expert number E, in arrays of their own with E = 1.
    shared: tuple[tuple[Ref, ...], tuple[Ref | None, ...]] | None = None

    @property
    def experts(self) -> int:
        """Without the shared one."""
        return jax.tree.leaves(self.weights)[0].shape[0]

    @property
    def for_shared(self) -> "Operands":
        """These operands, with the shared expert as the only one."""
        assert self.shared is not None
        return self._replace(weights=self.shared[0], biases=self.shared[1], shared=None)

    @property
    def terms(self) -> list["Operands"]:
        """The products that are added up."""
        first = self._replace(plus=())
        return [first] + [
            first._replace(x=x, weights=(weights,), x_scales=scales[0] if scales else None)
            for x, weights, *scales in self.plus
        ]

    @property
    def coding(self) -> Coding:
        w = w.matrices if isinstance(w := self.weights[0], Transposed) else w
        return w.coding if isinstance(w, Quantized) else DENSE

    @property
    def columns(self) -> int:
        if isinstance(w := self.weights[0], Transposed):
            return w.matrices.inputs if isinstance(w.matrices, Quantized) else w.matrices.shape[1]
        if isinstance(w, Quantized):
            return (w.scales if w.coding.is_packed else w.codes).shape[2]
        return w.shape[2]

    def output_shape(self, tile_rows: int) -> tuple[int, int]:
        padded_rows = self.table.tiles * tile_rows
        return padded_rows if self.group_starts is None else len(self.x), self.columns

    @property
    def is_padded(self) -> bool:
        """Whether `x` is a sorted buffer in which each tile has its own place."""
        return self.gather is None and self.group_starts is None


class ActivationGradient(NamedTuple):
    """For G = rows @ weights, a = activation(*saved), and each row's scale s."""

    of_arguments: tuple[jax.Array, ...]  # What s · G becomes on its way back through a.
    scaled_activation: jax.Array  # s · a, for the gradient of the down projection's matrix.
    of_scales: jax.Array  # float32 [rows, column tiles]: each row adds up to ⟨G, a⟩.
    # If asked for, and the kernel can: `of_arguments`, with equal runs of rows added up in float32.
    column_sums: tuple[jax.Array, ...] = ()


class Fp8Gradient(NamedTuple):
    """`ActivationGradient`, rounded for the fp8 matmuls that take it."""

    of_arguments: tuple[Rows, ...]
    columns_of_arguments: tuple[Columns, ...]
    scaled_activation: Columns
    unrounded: ActivationGradient  # Only `of_scales`, unless more was asked for.
