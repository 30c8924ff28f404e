"""Every difference between the supported Triton versions."""

import sys
import warnings
from typing import Any

import triton
from triton.backends.nvidia import driver

# An older one, which PyTorch may have installed, would fail later and less clearly.
if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"Triton {triton.__version__} is older than 3.6")

# jax-triton imports this name, which came with Triton 3.7. Without it, jax-triton concludes that
# Triton has no NVIDIA back end.
if not hasattr(driver, "TMA_TF32"):
    if "jax_triton" in sys.modules:
        raise ImportError(
            "with Triton 3.6, set triton.backends.nvidia.driver.TMA_TF32 = 11 before you import "
            "jax_triton"
        )
    driver.TMA_TF32 = 11

import jax_triton

# Triton writes the PTX version of its own ptxas, which can be newer than the one that JAX runs.
# These are CUDA 12.8's and 12.9's. Cards that came later need CUDA 13 anyway.
_PTX_VERSIONS = dict.fromkeys([80, 86, 87, 89, 90, 100, 120], 87) | {103: 88, 121: 88}


def triton_call(**arguments: Any) -> Any:
    # jax-triton would rather have references, whose effects would keep unused kernels alive.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated")
        return jax_triton.triton_call(**arguments)


def compiler_options(capability: int) -> dict[str, Any]:
    return {
        "ptx_version": _PTX_VERSIONS.get(capability),
        # Which products were fused could differ between two tactics, and with it a result's bits.
        "enable_fp_fusion": False,
        # Where sums are not in registers, CUDA 12's ptxas would spill a few to fit more blocks.
        "maxnreg": 255 if capability // 10 == 10 else None,
        # Kernels read fp8 as bytes where they must, so every card may be handed an fp8 array.
        "supported_fp8_dtypes": ("fp8e4nv", "fp8e5"),
    }
