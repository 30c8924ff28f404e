"""The matmuls of a layer, and a tactic for each, which the tuner and the back ends share."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from pallas_kernels.contract import Choices, Coding, Form, Gpu, Tactic


@dataclasses.dataclass(frozen=True)
class Plan:
    """A tactic for each matmul, all of one form. Only training has the last three."""

    up: Tactic
    down: Tactic
    activation_gradient: Tactic | None = None
    input_gradient: Tactic | None = None
    weight_gradient: Tactic | None = None

    @property
    def tactics(self) -> dict[str, Tactic]:
        return {name: tactic for name, tactic in vars(self).items() if tactic is not None}

    @property
    def form(self) -> Form:
        return self.up.form

    def replace(self, tactics: Mapping[str, Tactic]) -> "Plan":
        return dataclasses.replace(self, **tactics)

    def __str__(self) -> str:
        return ", ".join(f"{name} {tactic.label}" for name, tactic in self.tactics.items())


@dataclasses.dataclass(frozen=True)
class Job:
    """All that the best plan depends on, except the number of tokens."""

    backend: str
    device: str
    weights: str  # Their dtype, or their format with its options.
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    up_matrices: int  # How many one kernel multiplies x by.
    is_training: bool
    gpu: Gpu
    coding: Coding
    choices: type[Choices[Any]]
    item_bytes: int = 2  # Of the tokens' dtype.

    @property
    def matmuls(self) -> dict[str, Choices]:
        """By their names in `Plan`."""

        def choices(inputs: int, outputs: int, matrices: int = 1, saved: int = 0) -> Choices:
            shape = self.experts, inputs, outputs
            return self.choices(
                shape, matrices, self.gpu, self.coding, self.is_training, self.item_bytes, saved
            )

        inward, outward = (self.hidden, self.intermediate), (self.intermediate, self.hidden)
        matmuls = {"up": choices(*inward, self.up_matrices), "down": choices(*outward)}
        if self.is_training:
            matmuls["activation_gradient"] = choices(*inward, saved=self.up_matrices)
            matmuls["input_gradient"] = choices(*outward)
            matmuls["weight_gradient"] = choices(*inward)
        return matmuls

    def heuristic(self, rows: int, form: Form | None = None) -> Plan:
        form = form or self.matmuls["up"].choose(rows).form
        # A weight gradient's tiles cut up the matrices, rather than the rows.
        heights = {"weight_gradient": self.experts * self.hidden}
        tactics = {
            name: choices.choose(heights.get(name, rows), form)
            for name, choices in self.matmuls.items()
        }
        return Plan(**tactics)

    def allows(self, plan: Plan) -> bool:
        matmuls = self.matmuls
        return plan.tactics.keys() == matmuls.keys() and all(
            tactic.form == plan.form and tactic in _listed(matmuls[name])
            for name, tactic in plan.tactics.items()
        )


@functools.lru_cache(maxsize=256)  # Outside `jit`, every call checks its plan.
def _listed(choices: Choices) -> frozenset[Tactic]:
    return frozenset(choices.tactics)
