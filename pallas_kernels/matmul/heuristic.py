"""The tactic for a problem, from its shape and the card alone."""

from pallas_kernels.common import Gpu, round_up
from pallas_kernels.matmul.tactic import Tactic
from pallas_kernels.tiles import busy_expert_rows


def choose_tactic(rows: int, shape: tuple[int, ...], matrices: int, gpu: Gpu) -> Tactic:
    experts, depth, columns = shape
    busy = round_up(busy_expert_rows(rows, experts), 16)
    if busy > 160:
        tactic = Tactic(128, 256 // matrices, 3, 2, False)
    elif busy > 32:
        tactic = Tactic(busy, 256 // matrices, 3, 2, True)
    else:
        tactic = Tactic(busy, 64, 3, 1, True)
    return tactic.with_most_stages(matrices, gpu.smem_bytes)
