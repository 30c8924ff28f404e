"""Triton kernels for any NVIDIA GPU from Ampere on: arrays and a tactic in, arrays out.

These are the private building blocks of `moe_jax`'s `triton` back end. They take the same operands,
tile table and packed weights as `pallas_kernels`. Only `moe_triton.kernels` imports Triton.
"""

from moe_triton.card import MIN_CAPABILITY, Card
from moe_triton.choices import Choices
from moe_triton.heuristic import choose_tactic
from moe_triton.tactic import Form, Tactic

__all__ = ["MIN_CAPABILITY", "Card", "Choices", "Form", "Tactic", "choose_tactic"]
