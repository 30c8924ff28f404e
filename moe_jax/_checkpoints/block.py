"""The tensors of one MoE block, and each parameter among them, whatever layout holds it."""

import dataclasses
import math
from collections.abc import Collection

import numpy as np

from moe_jax._checkpoints.families import Family
from moe_jax._checkpoints.files import listing
from moe_jax._checkpoints.layouts import Layout
from moe_jax._checkpoints.tensors import FLOATS, Tensor, Weights

# A language model, one without its head, and the ways in which multimodal models nest one.
_ROOTS = "model.", "", "language_model.model.", "model.language_model.", "language_model."


class Block:
    """Hands out tensors by their names within the block, and notes which were never asked for."""

    def __init__(self, weights: Weights, family: Family, layer: int) -> None:
        self.weights, self.family = weights, family
        prefixes = tuple(
            f"{root}layers.{layer}.{block}." for root in _ROOTS for block in family.blocks
        )
        self._names = {name for name in weights.names if name.startswith(prefixes)}
        used = [p for p in prefixes if any(name.startswith(p) for name in self._names)]
        if len(used) > 1:
            raise ValueError(
                f"{weights.catalogue} has tensors under both {used[0]} and {used[1]}, "
                "which name the same block. Keep one."
            )
        self.prefix = (used or prefixes)[0]
        self._unused = set(self._names)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._names

    def take(self, name: str) -> Tensor:
        self._unused.discard(self.prefix + name)
        return self.weights.tensor(self.prefix + name)

    def tensors(self) -> list[Tensor]:
        return [self.weights.tensor(name) for name in sorted(self._names)]

    def refuse_unused(self) -> None:
        """An extra bias, scale or expert means that the layer would compute something else."""
        if self._unused:
            raise ValueError(
                f"{self.weights.catalogue} has tensors in this MoE block that config.json does "
                f"not account for: {listing(self._unused, 3)}."
            )


@dataclasses.dataclass(frozen=True)
class Stored:
    """A parameter, or one expert's share of it.

    Its tensors go by the names that they have as members of a PyTorch linear layer: "weight" and,
    if it is quantised, such others as "weight_scale".

    Attributes:
      shape: [outputs, inputs], or [outputs] for a vector.
      expert: Which of the `num_experts` routed experts it belongs to, if any.
    """

    block: Block
    layout: Layout
    parameter: str
    shape: tuple[int, ...]
    expert: int | None
    num_experts: int

    def name_of(self, *members: str) -> str:
        """The name in the block of the first of these members that is there."""
        names = [name for member in members for name in self._spellings(member)]
        return next((name for name in names if name in self.block), names[0])

    def has(self, *members: str) -> bool:
        return self.name_of(*members) in self.block

    def tensor(self, *members: str) -> Tensor:
        return self.block.take(self.name_of(*members))

    def ignore(self, *members: str) -> None:
        for member in filter(self.has, members):
            self.tensor(member)

    @property
    def is_float(self) -> bool:
        return self.has("weight") and self.tensor("weight").dtype in FLOATS

    def read(self, member: str, shape: tuple[int, ...], dtypes: Collection[str]) -> np.ndarray:
        """This parameter's and expert's share of a tensor, of `shape` with the outputs first."""
        whole = len(self.layout.parameters) * shape[0], *shape[1:]
        whole = whole[::-1] if self.layout.is_input_major else whole
        if self._is_stacked:
            array = self.tensor(member).read((self.num_experts, *whole), dtypes, self.expert)
        else:
            array = self.tensor(member).read(whole, dtypes)
        array = array.T if self.layout.is_input_major else array
        return array[self.layout.outputs_of(self.parameter, shape[0])]

    def scales(self, member: str, shape: tuple[int, ...], dtypes: Collection[str]) -> np.ndarray:
        """Like `read`, for floats that must be finite."""
        scales = self.read(member, shape, dtypes)
        if not np.isfinite(scales).all():
            raise ValueError(f"{self.tensor(member)} holds a scale that is NaN or infinite.")
        return scales

    def factor(self, *members: str) -> np.float32:
        """A positive scale for the whole matrix. Matrices in one tensor may share theirs."""
        tensor = self.tensor(*members)
        grid = self.num_experts if self._is_stacked else 1, len(self.layout.parameters)
        size = math.prod(tensor.shape)
        if size != 1 and (tensor.shape[:1] != grid[:1] or size not in (grid[0], math.prod(grid))):
            raise ValueError(
                f"{tensor} has shape {tensor.shape}, but config.json calls for one scale a matrix."
            )
        factors = tensor.read(tensor.shape, FLOATS).reshape(min(size, grid[0]), -1)
        place = self.expert if self._is_stacked else 0, self.layout.parameters.index(self.parameter)
        factor = np.float32(np.broadcast_to(factors, grid)[place])
        if not 0 < factor < np.inf:
            raise ValueError(f"{tensor} must be positive and finite, but holds {factor}.")
        return factor

    @property
    def _is_stacked(self) -> bool:
        return self.expert is not None and "{expert}" not in self.layout.name

    def _spellings(self, member: str) -> list[str]:
        name = self.layout.name.format(expert=self.expert)
        if member == "weight":
            return [name]
        if name.endswith(".weight"):
            return [name.removesuffix("weight") + member]
        # Beside a bare "down_proj", transformers puts "down_proj_scale_inv", without "weight_".
        return [f"{name}_{member.removeprefix('weight_')}", f"{name}_{member}"]
