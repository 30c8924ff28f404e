"""The PyTorch baselines. They import neither JAX nor moe-jax, so any PyTorch can run them."""
