"""What a module would need of each device, worked out from its shapes alone."""

import math
from typing import NamedTuple

from benchmarks._problems.block import Array, Block
from benchmarks._problems.cards import Card
from benchmarks._problems.layer import Entry

_ADAM_BYTES = 8  # Two float32 moments.
_TILE_ROWS = 128  # Each expert's rows are padded to whole tiles.
# With experts on several devices, buffers hold this much more than even routing needs.
_ROW_HEADROOM, _PAIR_HEADROOM = 1.25, 1.5


class Estimate(NamedTuple):
    """Bytes on one device, for all the blocks, and one block's time."""

    weights: float
    gradients: float
    optimizer: float
    scratch: float  # For the block in hand, with its tokens and results.
    kept: float  # What the other blocks keep for their backward passes.
    kept_with_remat: float
    limit_microseconds: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.scratch + self.kept

    @property
    def total_with_remat(self) -> float:
        return self.total - self.kept + self.kept_with_remat


def estimate(entry: Entry, tokens: int, card: Card, blocks: int = 1) -> Estimate:
    """For uniform routing, on the `hopper` or `triton` back end."""
    device, block = _Device(entry, tokens), Block(entry.workload)
    trained = [array for array in block.arrays if array.is_trained]
    gradients = sum(device.gradient_bytes(array) for array in trained)
    # Devices that split only the tokens, or the weights between calls, each read a whole share.
    replicas = entry.dp * entry.fsdp
    own_tokens = math.ceil(tokens / replicas)
    flops = block.flops(own_tokens) / (entry.ep * entry.tp)
    nbytes = sum(
        block.bytes_read(array, own_tokens) * array.passes / device.splits(array, entry.tp)
        for array in block.arrays
    )
    others = (blocks - 1) * entry.workload.is_training
    return Estimate(
        weights=blocks * sum(array.nbytes / device.parts(array) for array in block.arrays),
        gradients=blocks * gradients,
        optimizer=blocks * _ADAM_BYTES * sum(array.size / device.parts(array) for array in trained),
        scratch=device.scratch(block, gradients),
        kept=others * device.kept(block),
        kept_with_remat=others * device.token_bytes,
        limit_microseconds=card.limits(entry.workload.format_name).microseconds(flops, nbytes),
    )


class _Device:
    """One device's part in a call."""

    def __init__(self, entry: Entry, tokens: int) -> None:
        self._entry, self._workload, self._share = entry, entry.workload, entry.share
        self._tokens = math.ceil(tokens / (entry.dp * entry.fsdp * entry.ep))
        self._itemsize = entry.workload.dtype.itemsize
        self.token_bytes = self._tokens * entry.workload.hidden * self._itemsize

    def splits(self, array: Array, ways: int) -> int:
        """Into how many parts the expert axis, and `ways` more within each expert, cut an array."""
        return (self._entry.ep if array.is_routed else 1) * (ways if array.is_in_expert else 1)

    def parts(self, array: Array) -> int:
        return self.splits(array, self._entry.tp * self._entry.fsdp)

    def gradient_bytes(self, array: Array) -> float:
        is_summed = self._workload.module and self._workload.module.micro_batches > 1
        return (4 * array.size if is_summed else array.nbytes) / self.parts(array)

    def scratch(self, block: Block, gradient_bytes: float) -> float:
        workload, passes = self._workload, 1 + self._workload.is_training
        # The sorted rows at both widths. Training adds the activation's arguments.
        inner = self._share.intermediate * (workload.matrices if workload.is_training else 1)
        # Scratch borrows the room of the experts' gradients, unless those are absent or sums.
        batches = block.module.micro_batches
        is_frozen = workload.is_training and (workload.weight_format or block.module.lora_rank)
        wide_rows = 2 if is_frozen or batches > 1 else 1
        sorted_rows = self._rows * (wide_rows * block.width + inner) * self._itemsize
        # In float32: the router's logits, and the shared expert's inner rows and result.
        shared = block.module.shared and 3 * block.module.shared / self._entry.tp + workload.hidden
        dense = 4 * self._tokens * (workload.experts + shared)
        # The backward pass adds up the gradients of the rounds that an overflow would take.
        rounds = 2 * gradient_bytes * (self._entry.ep > 1)
        buffers = 2 * (self.token_bytes + self._exchange_bytes(block))  # In and out.
        waiting = (batches - 1) * self.token_bytes
        return sorted_rows + passes * (dense + buffers + waiting) + rounds + self._copies(block)

    def kept(self, block: Block) -> float:
        arguments = (self._workload.matrices - 1) * self._share.intermediate * self._itemsize
        shared = 4 * 3 * block.module.shared / self._entry.tp
        rows = self._rows * arguments + self._tokens * shared
        return rows + self.token_bytes + self._exchange_bytes(block) + self._copies(block)

    @property
    def _rows(self) -> float:
        pairs = self._tokens * self._workload.top_k * (_PAIR_HEADROOM if self._entry.ep > 1 else 1)
        return pairs + _TILE_ROWS * min(self._share.experts, pairs)

    def _exchange_bytes(self, block: Block) -> float:
        """Of one buffer, for the rows that all the ranks send to this one."""
        if (ranks := self._entry.ep) == 1:
            return 0
        reach = 1 - (1 - 1 / ranks) ** self._workload.top_k
        return min(_ROW_HEADROOM * reach, 1) * ranks * self._tokens * block.width * self._itemsize

    def _copies(self, block: Block) -> float:
        """Of the weights that a call gathers, casts or rounds."""
        is_gathered, total = self._entry.fsdp > 1, 0.0
        for array in (each for each in block.arrays if each.is_in_expert):
            nbytes = array.nbytes if array.is_quantized else array.size * self._itemsize
            # A gathered matrix's gradient is whole too, until the devices have added theirs up.
            copies = nbytes * (1 + array.is_trained) * is_gathered
            if self._workload.compute_format and array.is_routed:
                copies += array.size  # No format's codes are wider than a byte.
            elif nbytes != array.nbytes and not is_gathered:
                copies += nbytes
            total += copies / self.splits(array, self._entry.tp)
        return total
