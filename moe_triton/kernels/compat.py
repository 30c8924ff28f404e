"""Every difference between the supported Triton versions."""

from triton.backends.nvidia import driver

# jax-triton imports this name, which came with Triton 3.7. Without it, jax-triton concludes that
# Triton has no NVIDIA back end.
if not hasattr(driver, "TMA_TF32"):
    driver.TMA_TF32 = 11

from jax_triton import triton_call

__all__ = ["triton_call"]
