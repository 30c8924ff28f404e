"""The matmuls of a layer, and a tactic for each, which the tuner and the back ends share."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from pallas_kernels.contract import DENSE, Choices, Coding, Form, Gpu, Tactic


@dataclasses.dataclass(frozen=True)
class Plan:
    """A tactic for each matmul, all on the same tiles. Only training has the last three."""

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
    rounds_gradients: bool = False  # Whether the backward pass is in fp8 too.
    batch_invariant: bool = False
    has_adapters: bool = False
    saved: int = 0  # The activation's arguments, if they are not `up_matrices`.

    @property
    def matmuls(self) -> dict[str, Choices]:
        """By their names in `Plan`."""

        def choices(inputs: int, outputs: int, matrices: int = 1, **fields: Any) -> Choices:
            usual: Any = {
                "coding": self.coding,
                "is_training": self.is_training,
                "item_bytes": self.item_bytes,
                "has_adapters": self.has_adapters,
            }
            return self.choices(
                (self.experts, inputs, outputs), matrices, self.gpu, **usual | fields
            )

        inward, outward = (self.hidden, self.intermediate), (self.intermediate, self.hidden)
        matmuls = {
            "up": choices(*inward, self.up_matrices, batch_invariant=self.batch_invariant),
            "down": choices(*outward, batch_invariant=self.batch_invariant),
        }
        if self.is_training:
            is_plain = not self.rounds_gradients  # In fp8, these are like any forward matmul.
            saved, coding = (
                (self.saved or self.up_matrices) * is_plain,
                DENSE if is_plain else self.coding,
            )
            matmuls["activation_gradient"] = choices(*inward, saved=saved, is_transposed=is_plain)
            matmuls["input_gradient"] = choices(*outward, is_transposed=is_plain)
            matmuls["weight_gradient"] = choices(*inward, coding=coding, is_weight_gradient=True)
        return matmuls

    def heuristic(self, rows: int, form: Form | None = None) -> Plan:
        form = form or self.matmuls["up"].choose(rows).form
        tactics = {
            name: choices.choose(rows, choices.form_beside(form))
            for name, choices in self.matmuls.items()
        }
        return Plan(**tactics)

    def allows(self, plan: Plan) -> bool:
        matmuls = self.matmuls
        return plan.tactics.keys() == matmuls.keys() and all(
            tactic.form == matmuls[name].form_beside(plan.form) and tactic in _listed(matmuls[name])
            for name, tactic in plan.tactics.items()
        )


# Takes a job that tells the back end, the device and the weights; one matmul; and its rows. Gives
# the tactic that was tuned for such a matmul in some layer, if there is one.
type Lookup = Callable[[Job, Choices, int], Tactic | None]


@functools.lru_cache(maxsize=256)  # Outside `jit`, every call checks its plan.
def _listed(choices: Choices) -> frozenset[Tactic]:
    return frozenset(choices.tactics)
