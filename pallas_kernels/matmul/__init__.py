"""The grouped matmul behind the up projection, the down projection and `grouped_matmul`."""
