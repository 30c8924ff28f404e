"""The tactics that a matmul can run with on Hopper, and the heuristic that picks one."""

import dataclasses
import math
from collections.abc import Iterator

from pallas_kernels.contract import (
    DENSE,
    FP8_BLOCK,
    Choices,
    Form,
    busy_expert_rows,
    tiles_per_expert,
)
from pallas_kernels.hopper.common import SWIZZLE_BYTES
from pallas_kernels.hopper.matmul.tactic import (
    BARRIER_BYTES,
    CHUNK,
    DECODED_BUFFERS,
    ITEM_BYTES,
    LARGE,
    MAX_STAGES,
    MIN_STAGES,
    TRADE_SHAPE,
    HopperTactic,
)

_SWAPPED_ROWS = 16, 32, 48, 64, 96, 128, 160  # The swapped form's usual heights.
_BETWEEN_ROWS = 80, 112, 144  # For packed weights and 16-bit rows, where padding costs time.
_TALL, _TALLEST = Form(192, swap=True), Form(256, swap=True)
# By their height, how long packed tiles take for the same weights, relative to each other.
_TILE_TIMES = {96: 0.71, 112: 0.8, 128: 0.86, 144: 0.92, 160: 1, 192: 1.23}
_FP8_TILE_TIMES = {96: 0.81, 128: 0.88, 160: 1, 192: 1.19, 256: 1.33}
_WIDEST = 256  # Weight columns in a tile, over all its matrices: the most that wgmma spans.
# Blocks that run side by side share rows through L2 even when a whole band is too large for it.
_MIN_BAND_TILES = 24
_SPLITS, _MIN_SPLIT_INPUTS = (2, 4), 1024  # Adding up takes as long as a few hundred inputs.
_INPUTS_WORTH_HALVES = 5120  # From here on, half a turn takes longer than adding up three times.
# A block's weights in flight that keep memory busy. With more, they arrive 2% to 5% slower.
_BYTES_IN_FLIGHT = 64 * 1024
_NARROW_BANDS = 1, 8  # With one tile to a band, tiles run along the columns first.


class HopperChoices(Choices[HopperTactic]):
    tactic_type = HopperTactic

    @property
    def forms(self) -> list[Form]:
        swapped = [Form(rows, True) for rows in _SWAPPED_ROWS]
        if self.is_training:
            return [Form(LARGE.tile_rows, swap=self._decodes_in_registers)]
        if self.coding.kind == "fp8":
            return [Form(CHUNK, False), LARGE]
        # Each decoded weight should serve as many rows as the registers allow.
        if self.coding.to_fp8:
            return [*swapped, _TALL] if self.has_adapters else [*swapped, _TALL, _TALLEST]
        if self.coding.is_packed:
            return sorted([*swapped, *(Form(rows, True) for rows in _BETWEEN_ROWS), _TALL])
        return [*swapped, LARGE] if self.has_adapters else [*swapped, _TALL, LARGE]

    @property
    def widths(self) -> list[int]:
        if self.coding.is_packed or self._decodes_to_smem or self._is_fp8_gradient:
            narrowest = 2 * CHUNK  # Decoding takes two consumers to keep up with memory.
        else:  # The fp8 epilogue needs whole blocks to find their scales.
            narrowest = FP8_BLOCK if self.coding.group else CHUNK
        wider = (width for width in (4 * CHUNK, 2 * CHUNK) if narrowest < width < 2 * self.shape[2])
        fitting = (w for w in wider if w * self.matrices <= _WIDEST and self._has_room_for(w))
        return [*fitting, narrowest]

    def tactic(self, form: Form, width: int) -> HopperTactic:
        consumers = min(2, width // CHUNK) if form.swap else form.tile_rows // CHUNK
        if self._has_one_chunk(form):  # That leaves no choice of width.
            width, consumers = 2 * CHUNK // self.matrices, 2
        row_tile_bytes = form.tile_rows * self.shape[1] * self.coding.row_item_bytes
        band_tiles = max(_MIN_BAND_TILES, self.gpu.l2_bytes // 2 // row_tile_bytes)
        depth = self._depth(form.tile_rows)
        tactic = HopperTactic(
            form.tile_rows, width, MIN_STAGES, consumers, form.swap, band_tiles, depth
        )
        is_streamed = form == self.forms[0] and self.coding != DENSE and not self.is_training
        return self._with_stages(dataclasses.replace(tactic, stream_weights=is_streamed))

    def variants(self, form: Form, width: int) -> Iterator[HopperTactic]:
        yield (usual := self.tactic(form, width))
        most = self._most_stages(usual)
        if usual.stages < most:
            yield dataclasses.replace(usual, stages=most)
        elif most > MIN_STAGES:
            yield dataclasses.replace(usual, stages=max(MIN_STAGES, most // 2))
        if self._decodes_in_registers and usual.depth * self.coding.row_item_bytes > SWIZZLE_BYTES:
            yield self._with_stages(dataclasses.replace(usual, depth=usual.depth // 2))
        is_large = form == self.forms[-1] or (self.coding.is_packed and form.tile_rows > 128)
        if is_large:  # In the other forms, an expert seldom has a second tile.
            yield from (dataclasses.replace(usual, band_tiles=tiles) for tiles in _NARROW_BANDS)
        if (is_large or form == self.forms[0]) and not self.is_training:
            yield dataclasses.replace(usual, stream_weights=not usual.stream_weights)
        yield from self.splits(usual)

    def splits(self, tactic: HopperTactic) -> list[HopperTactic]:
        """`tactic` with each `split_k` that leaves a block enough to do, the largest last."""
        # Taller tiles are seldom few. A split also changes the order of a row's sums.
        if self.is_training or self.batch_invariant or tactic.form != self.forms[0]:
            return []
        if self.item_bytes == 1:  # Its shares of a sum are float32, which would round integers.
            return []
        steps = math.ceil(self.shape[1] / tactic.depth)
        sizes = (n for n in _SPLITS if steps % n == 0 and self.shape[1] >= n * _MIN_SPLIT_INPUTS)
        return [dataclasses.replace(tactic, split_k=size) for size in sizes]

    def likely_form(self, rows: int) -> Form:
        if not self._has_one_chunk(roomy := super().likely_form(rows)):
            return roomy
        times = _FP8_TILE_TIMES if self.coding.to_fp8 else _TILE_TIMES

        def time(form: Form) -> float:
            return times[form.tile_rows] * tiles_per_expert(rows, self.shape[0], form.tile_rows)

        return min((form for form in self.forms if form.tile_rows in times), key=time)

    def likely_best(self, rows: int, form: Form) -> HopperTactic:
        # Wide tiles read the rows less often, which matters once they are tall. Narrow ones keep
        # every SM busy when the work is small.
        is_light = self.coding.kind == "dense" and form.tile_rows <= 96
        suitable = (
            width
            for width in self.widths
            if not (is_light and width * self.matrices > 128)
            and self.likely_tiles(rows, form, width) >= 0.75 * self.gpu.sms
        )
        tactic = self.tactic(form, next(suitable, self.widths[-1]))

        # Half of the SMs keep memory busy, but decoding wants nearly all.
        busy_sms = self.gpu.sms * (0.9 if self.coding.is_packed else 0.5)
        tiles = self.likely_tiles(rows, form, tactic.tile_columns)
        most = 2 if self._halves_save_time(tiles) else busy_sms / tiles
        if splits := [split for split in self.splits(tactic) if split.split_k <= most]:
            return splits[-1]  # With so few tiles, the results are few too.
        # Streamed weights leave most of L2 to the results, and slow down once those are many.
        experts, _, columns = self.shape
        results_fit = rows * columns * ITEM_BYTES <= self.gpu.l2_bytes // 2
        has_few_results = results_fit and busy_expert_rows(rows, experts) <= 32
        return tactic if has_few_results else dataclasses.replace(tactic, stream_weights=False)

    def _halves_save_time(self, tiles: float) -> bool:
        """Whether these long, quantised tiles take two turns whole, and only three as halves."""
        is_long = self.coding != DENSE and self.shape[1] >= _INPUTS_WORTH_HALVES
        return is_long and self.gpu.sms < tiles <= 1.5 * self.gpu.sms

    def _depth(self, tile_rows: int) -> int:
        """Deep steps wait on barriers less often, but shared memory must still hold a few."""
        if self._decodes_to_smem:
            return CHUNK
        if not self.coding.is_packed:
            return FP8_BLOCK if self.coding.kind == "fp8" else CHUNK
        if self.coding.to_fp8:
            return 256 if tile_rows == 16 and self.shape[1] >= 256 else FP8_BLOCK
        is_lightest = (tile_rows, self.coding.bits) == (16, 4)
        has_room = tile_rows <= 112 or (tile_rows, self.coding.bits) == (_TALL.tile_rows, 4)
        deepest = min(256 if is_lightest else 128 if has_room else CHUNK, self.shape[1])
        return next(depth for depth in (256, 128, CHUNK) if depth <= deepest)

    def _with_stages(self, tactic: HopperTactic) -> HopperTactic:
        stages = self._most_stages(tactic)
        if tactic.tile_rows <= CHUNK:
            step_bytes = self.matrices * tactic.tile_columns * tactic.depth * self.coding.bits // 8
            stages = min(stages, max(MIN_STAGES, _BYTES_IN_FLIGHT // step_bytes))
        return dataclasses.replace(tactic, stages=stages)

    def _has_one_chunk(self, form: Form) -> bool:
        """Whether a consumer has registers for the sums of only 64 columns while it decodes."""
        return self._decodes_in_registers and form in (_TALL, _TALLEST)

    def _has_room_for(self, width: int) -> bool:
        """Only decoding into shared memory can leave too little of it for the stages."""
        least = HopperTactic(LARGE.tile_rows, width, MIN_STAGES, consumers=2, swap=False)
        return not self._decodes_to_smem or self._most_stages(least) >= MIN_STAGES

    def _most_stages(self, tactic: HopperTactic) -> int:
        coding, columns = self.coding, self.matrices * tactic.tile_columns
        row_bytes = ITEM_BYTES if self._decodes_to_smem else coding.row_item_bytes
        rows = tactic.tile_rows * tactic.depth * row_bytes
        weights, codes, fixed = columns * coding.column_bytes(tactic.depth), 0, tactic.staging_bytes
        if self._decodes_to_smem:
            scales = max(2, coding.groups_in(columns)) * (coding.group_bytes or 4)
            codes = CHUNK * (columns * coding.bits // 8 + scales + 8 * (coding.kind == "nvfp4"))
            weights = columns * CHUNK * ITEM_BYTES
        if self._decodes_to_smem and self.saved:  # It decodes into the stages, and stages nothing.
            weights, fixed = max(weights, self.saved * rows), 0
        elif self._decodes_to_smem:
            weights, fixed = 0, fixed + DECODED_BUFFERS * weights
        elif self._is_fp8_gradient:  # It has scales too, and wants its whole result staged at once.
            weights, fixed = weights + 4 * (tactic.tile_rows + columns), fixed // 2
        elif self.is_training and coding.is_packed:  # What it saves may have a dtype of its own.
            fixed *= 2
        fixed += tactic.trades * 4 * math.prod(TRADE_SHAPE)
        spare = self.gpu.smem_bytes - fixed - BARRIER_BYTES
        # Each stage must also hold a chunk of all the results, however narrow the tile is.
        for_results = self.gpu.smem_bytes // ((self.saved + 1) * rows)
        return min(MAX_STAGES, spare // (rows + weights + codes), for_results)

    @property
    def _decodes_to_smem(self) -> bool:
        return self.is_transposed and self.coding != DENSE

    @property
    def _decodes_in_registers(self) -> bool:
        return self.coding.is_packed and not self.is_transposed

    @property
    def _is_fp8_gradient(self) -> bool:
        return self.is_weight_gradient and self.coding.kind == "fp8"
