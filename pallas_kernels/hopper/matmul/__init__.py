"""The grouped matmuls behind both projections and `grouped_matmul`, and their gradients."""
