"""The pipeline over sorted tiles that `hopper` and `triton` share. Each hands it its kernels."""
