"""What is timed: layers and grouped matmuls, and their random operands."""
