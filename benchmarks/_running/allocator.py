"""The allocator that lets processes share a card, by handing freed memory back to the driver."""

import os
import time

from benchmarks._problems import devices

_VARIABLE = "XLA_PYTHON_CLIENT_ALLOCATOR"
_SETTLING_SECONDS = 0.25  # On an H100, the slowdown from freeing 26 GB is over within 0.1 s.


def share_the_device() -> None:
    """Call it before JAX starts, whose usual allocator never gives memory back."""
    os.environ.setdefault(_VARIABLE, "platform")


def let_memory_settle() -> None:
    """Just after many gigabytes are handed back, a memory-bound layer takes up to 17% longer.

    Call it before a row, and not between its runs: that would cool the card, and flatter the row.
    """
    if devices.has_gpu() and os.environ.get(_VARIABLE, "").lower() == "platform":
        time.sleep(_SETTLING_SECONDS)
