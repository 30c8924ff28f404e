"""How a grouped matmul is cut up."""

import dataclasses

from pallas_kernels.contract import Form, Tactic

# 64 is wgmma's height, and 64 16-bit values are the 128 bytes that one swizzled row holds. It is
# the least depth of a pipeline step, and the width of the chunks that results are stored in.
CHUNK = 64
ITEM_BYTES = 2
MIN_STAGES, MAX_STAGES = 3, 32
BARRIER_BYTES = 1024
# The one being decoded, and one for each consumer, which may be a step apart.
DECODED_BUFFERS = 3
TRADE_SHAPE = 2, 2, CHUNK, 16  # Float32 [consumers, turns, columns, rows].

LARGE = Form(128, swap=False)  # For many rows per expert, and for training.


@dataclasses.dataclass(frozen=True)
class HopperTactic(Tactic):
    """How the Hopper kernels run a grouped matmul.

    Attributes:
      stages: Pipeline steps that shared memory holds at once.
      consumers: Warpgroups that multiply; one more loads.
      swap: False gives each consumer 64 rows of the tile: the form for large batches. True makes
        the weights wgmma's tall operand and gives each consumer a share of the columns, so a
        tile can be any multiple of 16 rows: the swapped form, for few rows per expert.
        With only 64 columns between them, two consumers take a matrix each: see `trades`.
      band_tiles: Row tiles of an expert that sweep over its columns together, sharing L2.
      depth: Inputs that a step covers: a multiple of 64, or of 128 if the rows have 8 bits.
      split_k: Blocks that share each tile's inputs, as a cluster: for when tiles are few.
      stream_weights: Whether L2 is told to evict them first: it then keeps the rows longer.
    """

    stages: int
    consumers: int
    swap: bool
    band_tiles: int = 24
    depth: int = CHUNK
    split_k: int = 1
    stream_weights: bool = False

    def __post_init__(self) -> None:
        if self.trades:
            fits = self.tile_rows % CHUNK == 0
        elif self.swap:
            fits = self.tile_rows % 16 == 0 and self.tile_columns % (self.consumers * CHUNK) == 0
        else:
            fits = self.tile_rows == self.consumers * CHUNK and self.tile_columns % CHUNK == 0
        if not (fits and self.consumers in (1, 2) and MIN_STAGES <= self.stages <= MAX_STAGES):
            raise ValueError(
                f"{self} cannot run: it needs {MIN_STAGES} to {MAX_STAGES} stages, and 1 or 2 "
                "consumers with a multiple of 64 columns each. Each has 64 rows, or if swapped "
                "they share a multiple of 16 rows. Two that trade share 64 columns, and a multiple "
                "of 64 rows."
            )

    @property
    def form(self) -> Form:
        return Form(self.tile_rows, self.swap)

    @property
    def label(self) -> str:
        """Rows × columns × depth, "T" if swapped, then the stages, band, split and stream."""
        tile = f"{self.tile_rows}x{self.tile_columns}x{self.depth}{'T' * self.swap}"
        split = f"/k{self.split_k}" if self.split_k > 1 else ""
        stream = "/stream" if self.stream_weights else ""
        return f"{tile}/s{self.stages}/b{self.band_tiles}{split}{stream}"

    @property
    def is_short(self) -> bool:
        """Whether its tiles have so few rows that reading the weights takes most of the time."""
        return self.tile_rows < 128

    @property
    def is_dependent(self) -> bool:
        """Whether it is launched while the kernel before it still runs.

        That hides the launch. But large batches, whose blocks must keep in step to share their
        loads, then run slower.
        """
        return self.is_short

    @property
    def trades(self) -> bool:
        """Whether each consumer sums one of two packed matrices, and stores half the rows."""
        return (self.swap, self.consumers, self.tile_columns) == (True, 2, CHUNK)

    @property
    def producer_registers(self) -> int:
        """Enough for the addresses of its rows. Tiles of one chunk have more, and few sums."""
        if self.trades or self.tile_rows > 192:
            return 72
        return 56 if self.swap else 40

    @property
    def shares_columns(self) -> bool:
        """Whether consumers divide up the result by its columns, rather than its rows."""
        return self.swap and not self.trades

    @property
    def consumer_rows(self) -> int:
        return self.tile_rows if self.shares_columns else self.tile_rows // self.consumers

    @property
    def row_shares(self) -> int:
        return self.tile_rows // self.consumer_rows

    @property
    def consumer_columns(self) -> int:
        return self.tile_columns // self.consumers if self.shares_columns else self.tile_columns

    @property
    def staging_buffers(self) -> int:
        """Two let one chunk be stored while the next is made, if they alternate across tiles.

        The swapped form has more use for the memory as stages.
        """
        return 2 if not self.swap and self.tile_columns % (2 * CHUNK) == 0 else 1

    @property
    def staging_bytes(self) -> int:
        """For 16-bit results."""
        return self.consumers * self.staging_buffers * self.consumer_rows * CHUNK * ITEM_BYTES
