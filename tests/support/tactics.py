"""The tactics that the heuristic picks on an H100, as (matrices, tactic) pairs."""

import dataclasses
import itertools

from pallas_kernels.hopper import HopperChoices
from tests.support.targets import H100

_PROBLEMS = itertools.product(
    [int(1.2**i) for i in range(60)],
    [(64, 2048, 1024), (64, 1024, 2048), (8, 4096, 14336), (8, 14336, 4096), (4, 64, 64)],
    (1, 2),
)
# Bands only reorder the tiles, so one height stands for all. Splits have tests of their own.
_PLAIN = {"band_tiles": 16, "split_k": 1}
TACTICS = list(
    dict.fromkeys(
        (m, dataclasses.replace(HopperChoices(shape, m, H100).choose(rows), **_PLAIN))
        for rows, shape, m in _PROBLEMS
    )
)
# One of each structure.
FORMS = list({(m, t.swap, t.consumers): (m, t) for m, t in reversed(TACTICS)}.values())
