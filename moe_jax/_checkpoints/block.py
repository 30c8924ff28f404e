"""The tensors of one MoE block."""

from moe_jax._checkpoints.families import Family
from moe_jax._checkpoints.files import listing
from moe_jax._checkpoints.tensors import Tensor
from moe_jax._checkpoints.weights import Weights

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
