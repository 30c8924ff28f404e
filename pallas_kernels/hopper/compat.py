"""The differences between the supported JAX versions, but for one in `ptx/barriers.py`."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

# JAX 0.12 refuses to hand a kernel input to `inline_mgpu` unless it is marked read-only;
# JAX 0.11 has no such mark.
_READ_ONLY_MARK: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}
READ_ONLY_REF = plgpu.RefType(**_READ_ONLY_MARK)
