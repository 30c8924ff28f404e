"""What PEFT calls the adapter of one of a model's tensors, and how it lays out A and B."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from moe_jax._checkpoints.families.family import Family
from moe_jax._checkpoints.layouts import Layout
from moe_jax._checkpoints.model import Model
from moe_jax._experts.weights import SHARED

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WRAPPER = "base_model.model."  # Starts the name of every tensor in the file.

type Factors = tuple[np.ndarray, np.ndarray]  # A [E, inputs, R] and B [E, R, outputs].


@dataclasses.dataclass(frozen=True)
class Target:
    """A tensor that may have an adapter: a linear layer's weight, or all the experts' stacked.

    Attributes:
      name: In the model.
      layout: Which of the layer's matrices it holds.
      expert: Whose they are, if each routed expert has its own linear layers.
      is_reversed: Whether PEFT takes its inputs for its outputs.
    """

    name: str
    layout: Layout
    expert: int | None = None
    is_reversed: bool = False

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_stacked(self) -> bool:
        return self.expert is None and not self.layout.parameters[0].startswith(SHARED)

    def keys(self, adapted: Sequence["Target"]) -> tuple[str, str]:
        """Those of A and B in the file. PEFT wraps a module once more for each of its tensors."""
        later = adapted[adapted.index(self) + 1 :] if self.is_stacked else []
        wrappers = ".base_layer" * sum(other.module == self.module for other in later)
        stem = f"{WRAPPER}{self.module}{wrappers}"
        return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"

    def shapes(self, count: int, inputs: int, outputs: int, rank: int) -> list[tuple[int, int]]:
        """Those of A and B in the file, for `count` experts' matrices of this size."""
        outputs *= len(self.layout.parameters)
        inputs, outputs = (outputs, inputs) if self.is_reversed else (inputs, outputs)
        return [(count * rank, inputs), (outputs, rank * count)]

    def pack(self, adapters: Mapping[str, Factors]) -> tuple[np.ndarray, np.ndarray]:
        """Gate and up in one tensor have their As side by side, and their Bs on a diagonal."""
        names = [name for name in self.layout.parameters if name in adapters]
        a = np.concatenate([adapters[name][0] for name in names], axis=2)
        count, rank, outputs = adapters[names[0]][1].shape
        b = np.zeros((count, a.shape[2], outputs * len(self.layout.parameters)), a.dtype)
        for index, name in enumerate(names):
            columns = self.layout.outputs_of(name, outputs)
            b[:, index * rank : (index + 1) * rank, columns] = adapters[name][1]
        a, b = (b.mT, a.mT) if self.is_reversed else (a, b)
        return a.mT.reshape(-1, a.shape[1]), b.T.reshape(b.shape[2], -1)

    def unpack(self, a: np.ndarray, b: np.ndarray, count: int) -> dict[str, Factors]:
        """Each matrix gets all of A, and its own columns of B."""
        a, b = a.reshape(count, -1, a.shape[1]).mT, b.reshape(len(b), -1, count).T
        a, b = (b.mT, a.mT) if self.is_reversed else (a, b)
        names = self.layout.parameters
        return {n: (a, b[..., self.layout.outputs_of(n, b.shape[2] // len(names))]) for n in names}


def target_of(
    family: Family, layer: str, block: str, layout: Layout, expert: int | None = None
) -> Target:
    """Within the decoder layer whose names start with `layer`."""
    own = layout.name.format(expert=expert)
    name = layer + own[1:] if own.startswith("/") else f"{layer}{block}.{own}"
    return Target(name, layout, expert, bool(layout.is_input_major) and family.held.hides_order)


def held_targets(model: Model, layer: str) -> list[Target]:
    """The experts' matrices as transformers holds them, in its order."""
    family = model.family
    if family.held.obstacle:
        raise ValueError(
            f"PEFT cannot adapt each expert of the model in {model.config.path}. "
            f"{family.held.obstacle} Use moe_jax.merge_lora and save_layers instead."
        )
    block = family.blocks[-1] if family.blocks else ""
    return [target_of(family, layer, block, layout) for layout in family.held_layouts]
