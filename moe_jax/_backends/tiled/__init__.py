"""The pipeline over sorted tiles that `hopper` and `triton` share. Each hands it its kernels."""

from moe_jax._backends.tiled.kernels import Kernels
from moe_jax._backends.tiled.planning import Stages, shared_obstacle

__all__ = ["Kernels", "Stages", "shared_obstacle"]
