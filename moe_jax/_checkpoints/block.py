"""The tensors of one MoE block."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from moe_jax._checkpoints.families.family import Family
from moe_jax._checkpoints.files import listing
from moe_jax._checkpoints.layouts import Layout, Layouts
from moe_jax._checkpoints.tensors import Tensor, Weights

# A language model, one without its head, and the ways in which other models nest one.
ROOT = r"(?:(?:model|language_model|llm|backbone|transformer|thinker|decoder)\.)*"


class Block:
    """Hands out tensors by their names in a `Layout`, and notes which were never asked for."""

    def __init__(self, weights: Weights, family: Family, layer_names: Sequence[str]) -> None:
        self.weights, self.family = weights, family
        beside = {each.name[1:].split(".")[0] for each in family.layouts if each.name[0] == "/"}
        layers, parts = "|".join(map(re.escape, layer_names)), "|".join({*family.blocks, *beside})
        matches = map(re.compile(rf"({ROOT}(?:{layers}))(?:{parts})\.").match, weights.names)
        prefixes = {match.string: match[1] for match in matches if match}
        self._names = prefixes.keys()
        self._layer = self._only(sorted({*prefixes.values()}) or [f"model.{layer_names[0]}"])
        self._block = self._only([f"{self._layer}{block}." for block in family.blocks] or [""])
        self._unused = set(self._names)
        self.factors: dict[tuple[str, int], float] = {}  # Those written, by tensor and place.

    def __bool__(self) -> bool:
        return bool(self._names)

    def __contains__(self, name: str) -> bool:
        return self.full_name(name) in self._names

    def full_name(self, name: str) -> str:
        return self._layer + name[1:] if name.startswith("/") else self._block + name

    def aliases(self, name: str) -> Iterator[str]:
        """What the same tensor is called under the block's other names."""
        if not name.startswith("/"):
            yield from (f"{self._layer}{block}.{name}" for block in self.family.blocks)

    def take(self, name: str) -> Tensor:
        self.account_for(name)
        return self.weights.tensor(self.full_name(name))

    def account_for(self, name: str) -> None:
        self._unused.discard(self.full_name(name))

    def refuse_unused(self) -> None:
        """An extra bias, scale or expert means that the layer would compute something else."""
        if self._unused:
            raise ValueError(
                f"{self.weights.catalogue} has tensors in this MoE block that config.json does "
                f"not account for: {listing(self._unused, 3)}."
            )

    def layouts(self, hidden: int, inner: int) -> Layouts:
        """The family's, each with a definite order."""
        undecided = [each for each in self.family.layouts if each.is_input_major is None]
        is_input_major = False
        for layout in undecided:  # Of gate-and-up and down, at most one is square.
            outputs, inputs = (
                (hidden, inner) if "w_down" in layout.parameters else (2 * inner, hidden)
            )
            if layout.name in self and outputs != inputs:
                is_input_major = self.take(layout.name).shape[1:2] == (inputs,)

        def decided(layout: Layout) -> Layout:
            return dataclasses.replace(layout, is_input_major=is_input_major)

        return tuple(decided(each) if each in undecided else each for each in self.family.layouts)

    def _only(self, prefixes: Sequence[str]) -> str:
        used = [p for p in prefixes if any(name.startswith(p) for name in self._names)]
        if len(used) > 1:
            raise ValueError(
                f"{self.weights.catalogue} has tensors under both {used[0]} and {used[1]}, "
                "which name the same block. Keep one."
            )
        return (used or prefixes)[0]
