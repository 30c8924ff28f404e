"""What the kernels need to know about a GPU."""

import dataclasses

from pallas_kernels import Gpu

MIN_CAPABILITY = 80  # Older cards have no bfloat16 and no asynchronous copies.


@dataclasses.dataclass(frozen=True)
class Card(Gpu):
    capability: int  # 89 for compute capability 8.9.

    @property
    def has_fp8(self) -> bool:
        """Whether its tensor cores multiply fp8."""
        return self.capability >= 89

    @property
    def multiplies_from_smem(self) -> bool:
        """Whether its tensor cores read shared memory, so that operands take no registers."""
        return self.capability // 10 in (9, 10, 11)
