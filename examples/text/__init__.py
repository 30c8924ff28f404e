"""Compares training in fp8 with training in bfloat16, on real text."""
