"""The back ends that have tactics, and what the tuner needs of those."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

import moe_triton
import pallas_kernels
from pallas_kernels import Coding, Gpu

type Form = Any  # The fields that a layer's tactics share, `tile_rows` among them.


class Tactic(Protocol):
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def tile_rows(self) -> int: ...
    @property
    def tile_columns(self) -> int: ...
    @property
    def form(self) -> Form: ...
    @property
    def label(self) -> str: ...


class Choices(Protocol):
    """The tactics of one matmul."""

    @property
    def forms(self) -> Sequence[Form]: ...
    @property
    def widths(self) -> Sequence[int]: ...
    @property
    def tactics(self) -> Sequence[Any]: ...
    def __hash__(self) -> int: ...
    def tactic(self, form: Form, width: int) -> Tactic: ...
    def variants(self, form: Form, width: int) -> Iterator[Tactic]: ...


TACTIC_TYPES: dict[str, type[Tactic]] = {
    "hopper": pallas_kernels.Tactic,
    "triton": moe_triton.Tactic,
}


def list_choices(
    gpu: Gpu,
    shape: tuple[int, ...],
    matrices: int,
    coding: Coding,
    is_training: bool,
    item_bytes: int,
    saved: int = 0,
) -> Choices:
    """Those of the back end that describes its GPU as `gpu`.

    `item_bytes` is the tokens', and `saved` counts the arrays that an activation gradient reads.
    """
    if isinstance(gpu, moe_triton.Card):
        return moe_triton.Choices(shape, matrices, gpu, coding, is_training, item_bytes)
    return pallas_kernels.Choices(shape, matrices, gpu, coding, is_training, saved)


def choose_tactic(choices: Any, rows: int, form: Form | None = None) -> Tactic:
    """The heuristic of the back end that `choices` is from."""
    kernels = moe_triton if isinstance(choices, moe_triton.Choices) else pallas_kernels
    return kernels.choose_tactic(choices, rows, form)
