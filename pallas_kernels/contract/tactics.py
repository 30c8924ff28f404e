"""The ways to cut up a grouped matmul. Each back end has a subclass of `Tactic` and `Choices`."""

import abc
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from pallas_kernels.contract.operands import DENSE, Coding
from pallas_kernels.contract.tiles import busy_expert_rows, likely_row_tiles


@dataclasses.dataclass(frozen=True)
class Gpu:
    """The facts about an NVIDIA card that tactics and grids depend on."""

    sms: int
    smem_bytes: int  # The most that one block may use.
    l2_bytes: int
    capability: int  # 89 for compute capability 8.9.

    @property
    def has_fp8(self) -> bool:
        """Whether its tensor cores multiply fp8."""
        return self.capability >= 89

    @property
    def multiplies_from_smem(self) -> bool:
        """Whether its tensor cores read shared memory, so that operands take no registers."""
        return self.capability // 10 in (9, 10, 11)

    def resident_clusters(self, size: int) -> int:
        """How many clusters of `size` blocks run at once, with a block to an SM."""
        # A cluster lies within one group of 14 to 18 SMs, which only pairs always fill.
        return max(1, (self.sms if size <= 2 else self.sms * 15 // 16) // size)


class Form(NamedTuple):
    """What the tactics of a layer's matmuls have in common, since they share one sort."""

    tile_rows: int
    swap: bool = False  # Whether all of them must compute the transpose.


@dataclasses.dataclass(frozen=True)
class Tactic(abc.ABC):
    """One way to run a grouped matmul. All tactics compute the same function.

    Its fields are integers and flags, which tuning tables store by name.
    """

    tile_rows: int  # Of one expert.
    tile_columns: int

    @property
    @abc.abstractmethod
    def form(self) -> Form: ...

    @property
    @abc.abstractmethod
    def label(self) -> str: ...


@dataclasses.dataclass(frozen=True)
class Choices[T: Tactic](abc.ABC):
    """The tactics that one matmul can run with. They do not depend on how many rows it has."""

    tactic_type: ClassVar[type[Any]]

    shape: tuple[int, ...]  # [E, K, N]
    matrices: int  # How many of that shape multiply the same rows.
    gpu: Gpu
    coding: Coding = DENSE
    is_training: bool = False
    item_bytes: int = 2  # Of the tokens' dtype.
    saved: int = 0  # The arrays in `Operands.saved`.
    # Whether it multiplies by a `Transposed` matrix, or makes a matrix's gradient.
    # The latter has `Columns` for operands if the coding is fp8.
    is_transposed: bool = False
    is_weight_gradient: bool = False
    # Whether all its tactics must give a row the same bits, and the same as in training.
    batch_invariant: bool = False
    has_adapters: bool = False  # In the layer. They need registers, and matmuls in the same form.

    @property
    @abc.abstractmethod
    def forms(self) -> list[Form]:
        """From the one for the fewest rows per expert to the one for the most."""

    @property
    @abc.abstractmethod
    def widths(self) -> list[int]:
        """The values of `tile_columns`, widest first."""

    @abc.abstractmethod
    def tactic(self, form: Form, width: int) -> T:
        """With the other fields as they are usually best."""

    @abc.abstractmethod
    def variants(self, form: Form, width: int) -> Iterator[T]:
        """`tactic(form, width)`, and then that with one of its other fields changed."""

    @abc.abstractmethod
    def likely_best(self, rows: int, form: Form) -> T:
        """The back end's heuristic."""

    @property
    def tactics(self) -> list[T]:
        each = (t for form in self.forms for w in self.widths for t in self.variants(form, w))
        return list(dict.fromkeys(each))  # Some forms have only one width.

    def choose(self, rows: int, form: Form | None = None) -> T:
        """For `rows` rows in all. The form does not depend on K or N, so a layer has just one."""
        if self.is_weight_gradient:  # Its tiles cut up the matrices, rather than the rows.
            rows = self.shape[0] * self.shape[1]
        return self.likely_best(rows, form or self.likely_form(rows))

    def likely_form(self, rows: int) -> Form:
        # While one tile can hold a busy expert's rows, its weights are read once, and reading them
        # takes most of the time.
        busy_rows = busy_expert_rows(rows, self.shape[0])
        return next((each for each in self.forms if busy_rows <= each.tile_rows), self.forms[-1])

    def form_beside(self, form: Form) -> Form:
        """Its own form in a layer whose up projection has `form`.

        In training they need only be equally tall, and a weight gradient's not even that.
        """
        alike = (each for each in self.forms if each.tile_rows == form.tile_rows)
        return next(alike, self.forms[-1]) if self.is_training else form

    def likely_tiles(self, rows: int, form: Form, width: int) -> float:
        experts, _, columns = self.shape
        return likely_row_tiles(rows, experts, form.tile_rows) * math.ceil(columns / width)
