"""The tactic for a problem, from its shape and the card alone."""

import dataclasses
import math

from pallas_kernels.matmul.choices import Choices
from pallas_kernels.matmul.tactic import ITEM_BYTES, Form, Tactic
from pallas_kernels.tiles import busy_expert_rows, likely_row_tiles


def choose_tactic(choices: Choices, rows: int, form: Form | None = None) -> Tactic:
    """For `rows` rows in all.

    The form depends only on `rows`, E and the coding, so a layer's matmuls can share one sort.
    """
    experts, _, columns = choices.shape
    # While one tile can hold a busy expert's rows, its weights are read once, and reading them
    # takes most of the time.
    busy_rows = busy_expert_rows(rows, experts)
    form = form or next((f for f in choices.forms if busy_rows <= f.tile_rows), choices.forms[-1])

    # Wide tiles read the rows less often, which matters once they are tall. Narrow ones keep
    # every SM busy when the work is small.
    is_light = choices.coding.kind == "dense" and form.tile_rows <= 96
    row_tiles = likely_row_tiles(rows, experts, form.tile_rows)

    def tiles(width: int) -> float:
        return row_tiles * math.ceil(columns / width)

    suitable = (
        width
        for width in choices.widths
        if not (is_light and width * choices.matrices > 128)
        and tiles(width) >= 0.75 * choices.gpu.sms
    )
    tactic = choices.tactic(form, next(suitable, choices.widths[-1]))

    # Half of the SMs keep memory busy, but decoding wants nearly all.
    most = choices.gpu.sms * (0.9 if choices.coding.is_packed else 0.5) / tiles(tactic.tile_columns)
    if splits := [split for split in choices.splits(tactic) if split.split_k <= most]:
        return splits[-1]  # With so few tiles, the results are few too.
    # Streamed weights leave most of L2 to the results, and slow down once those are many.
    has_few_results = busy_rows <= 32 and rows * columns * ITEM_BYTES <= choices.gpu.l2_bytes // 2
    return tactic if has_few_results else dataclasses.replace(tactic, stream_weights=False)
