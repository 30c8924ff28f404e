"""The tactic for a problem, from its shape and the card alone."""

import math

from moe_triton.choices import Choices
from moe_triton.tactic import Form, Tactic
from pallas_kernels import busy_expert_rows, likely_row_tiles


def choose_tactic(choices: Choices, rows: int, form: Form | None = None) -> Tactic:
    """For `rows` rows in all.

    The form does not depend on K or N, so a layer's matmuls can share one sort.
    """
    experts, _, columns = choices.shape
    # While one tile can hold a busy expert's rows, its weights are read once.
    busy_rows = busy_expert_rows(rows, experts)
    form = form or next((f for f in choices.forms if busy_rows <= f.tile_rows), choices.forms[-1])

    # Wide tiles read the rows less often. Narrow ones keep every SM busy when the work is small.
    row_tiles = likely_row_tiles(rows, experts, form.tile_rows)
    widest = (256 if form == choices.forms[-1] else 128) // choices.matrices
    suitable = (
        width
        for width in choices.widths
        if width <= widest and row_tiles * math.ceil(columns / width) >= 0.9 * choices.gpu.sms
    )
    return choices.tactic(form, next(suitable, choices.widths[-1]))
