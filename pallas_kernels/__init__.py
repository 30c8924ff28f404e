"""The private kernels behind `moe_jax`. They may change between releases."""
