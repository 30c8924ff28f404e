"""Reads and overwrites one parameter, or one expert's share of it, in whatever layout it lies."""

import dataclasses
import math

import numpy as np

from moe_jax._checkpoints.block import Block
from moe_jax._checkpoints.layouts import Layout
from moe_jax._checkpoints.members import Member
from moe_jax._checkpoints.tensors import DTYPES, Box, Tensor


@dataclasses.dataclass(frozen=True)
class Stored:
    """Its values come and go in Flax's order: [inputs, outputs], or [outputs] for a vector.

    Its tensors go by the names that they have as members of a PyTorch linear layer: "weight" and,
    if it is quantised, such others as "weight_scale".

    Attributes:
      expert: Which of the `num_experts` routed experts it belongs to, if any.
    """

    block: Block
    layout: Layout
    parameter: str
    shape: tuple[int, ...]
    expert: int | None
    num_experts: int

    @property
    def name(self) -> str:
        return self.layout.name.format(expert=self.expert)

    def name_of(self, *members: str) -> str:
        """The name in the block of the first of these members that is there."""
        names = [name for member in members for name in self._spellings(member)]
        return next((name for name in names if name in self.block), names[0])

    def has(self, *members: str) -> bool:
        return self.name_of(*members) in self.block

    def tensor(self, *members: str) -> Tensor:
        return self.block.take(self.name_of(*members))

    def read(self, member: Member, window: Box | None = None) -> np.ndarray:
        """The member's values that bear on a window of the parameter, by default on all of it."""
        region = self._region(member, window)
        with np.errstate(divide="ignore"):  # Whoever asked refuses what is not finite.
            values = member.meaning.decode(region.read()[region.cut]).T
        return values[0] if len(self.shape) == 1 else values

    def write(self, member: Member, values: np.ndarray) -> None:
        region = self._region(member, None)
        around, new = region.read(), np.atleast_2d(values).T
        if member.block == (None, None):
            self._claim(region, new.item())
        # A value that was rounded or inverted on its way in might not give the same bits again.
        old = member.meaning.decode(around[region.cut])
        with np.errstate(over="ignore"):
            if old.astype(new.dtype).tobytes() == new.tobytes():
                return
            around[region.cut] = member.meaning.encode(new, around.dtype)
        _check_rounding(region.tensor, new, member.meaning.decode(around[region.cut]))
        region.write(around)

    def _claim(self, region: "_Region", value: float) -> None:
        place = region.tensor.name, region.box[0][0] * region.tensor.shape[1] + region.box[1][0]
        if self.block.factors.setdefault(place, value) != value:
            raise ValueError(
                f"{region.tensor.name} has one scale for several matrices, but the layer's "
                f"{self.parameter} needs one of its own. Save it like a checkpoint that has a "
                "tensor for each matrix, or that is not quantised."
            )

    def _region(self, member: Member, window: Box | None) -> "_Region":
        if member.block == (None, None):
            return self._region_of_factor(member)
        window = window or tuple(map(range, self.shape))
        # From here on the outputs come first, and a vector has one input.
        sizes, window = (*self.shape[::-1], 1)[:2], (*window[::-1], range(1))[:2]
        steps = [step or size for step, size in zip(member.block, sizes, strict=True)]
        totals = [math.ceil(size / step) for size, step in zip(sizes, steps, strict=True)]
        wanted = [_in_units(side, step) for side, step in zip(window, steps, strict=True)]
        if member.block[0] and (parts := len(self.layout.parameters)) > 1:
            self._check_blocks(member, sizes[0], steps[0])
            own = self.layout.outputs_of(self.parameter, totals[0])
            wanted[0], totals[0] = own[wanted[0].start : wanted[0].stop], parts * totals[0]

        per_word = [1, 1]
        if member.packing:
            per_word[member.packing.axis] = member.packing.per_word
        box = [_in_units(side, n) for side, n in zip(wanted, per_word, strict=True)]
        cut = tuple(
            slice(side.start - words.start * n, side[-1] + 1 - words.start * n, side.step)
            for side, words, n in zip(wanted, box, per_word, strict=True)
        )
        shape = [math.ceil(total / n) for total, n in zip(totals, per_word, strict=True)]

        order = member.is_input_major
        is_input_major = bool(self.layout.is_input_major if order is None else order)
        if is_input_major:
            box, shape = box[::-1], shape[::-1]
        if self._is_stacked:
            assert self.expert is not None
            box, shape = [range(self.expert, self.expert + 1), *box], [self.num_experts, *shape]
        tensor = self._checked(member, tuple(shape))
        return _Region(tensor, tuple(box), cut, is_input_major, member)

    def _checked(self, member: Member, shape: tuple[int, ...]) -> Tensor:
        """The member's tensor, as one of `shape`."""
        stored = [shape]
        if member.last_axis:
            stored = [(*shape[:-1], shape[-1] // member.last_axis, member.last_axis)]
        elif self.layout.is_flat:
            stored = [(shape[0] * shape[1], *shape[2:])]
        elif len(self.shape) == 1:
            stored = [shape[:-1], (1, *shape[:-1])]
        elif None in member.block:  # Its axis of length one may be left out.
            stored += [(*shape[:-2], math.prod(shape[-2:]))]
        tensor = self.tensor(*member.names).checked(member.dtypes, *stored)
        return dataclasses.replace(tensor, shape=shape)

    def _check_blocks(self, member: Member, outputs: int, step: int) -> None:
        if outputs % step or (step > 1 and self.layout.is_interleaved):
            raise ValueError(
                f"{self.tensor(*member.names)} has scales that gate and up matrices share, which "
                "load_layer does not support. It takes them one after the other with I a "
                f"multiple of {step}, or a tensor for each."
            )

    def _region_of_factor(self, member: Member) -> "_Region":
        """Matrices in one tensor may share their factor."""
        tensor = self.tensor(*member.names)
        experts, parts = self.num_experts if self._is_stacked else 1, len(self.layout.parameters)
        size = math.prod(tensor.shape)
        if size != 1 and (tensor.shape[:1] != (experts,) or size not in (experts, experts * parts)):
            raise ValueError(
                f"{tensor} has shape {tensor.shape}, but config.json calls for one scale a matrix."
            )
        grid = min(size, experts), math.ceil(size / experts)
        place = (self.expert or 0) % grid[0], self.layout.parameters.index(self.parameter) % grid[1]
        tensor = tensor.checked(member.dtypes, grid, tensor.shape)
        box = tuple(range(at, at + 1) for at in place)
        return _Region(tensor, box, (slice(None),) * 2, False, member)

    @property
    def _is_stacked(self) -> bool:
        return self.expert is not None and "{expert}" not in self.layout.name

    def _spellings(self, member: str) -> list[str]:
        name = self.name
        if member == "weight":
            return [name]
        if name.endswith(".weight"):
            return [name.removesuffix("weight") + member]
        # Beside a bare "down_proj", transformers puts "down_proj_scale_inv", without "weight_".
        return [f"{name}_{member.removeprefix('weight_')}", f"{name}_{member}"]


@dataclasses.dataclass(frozen=True)
class _Region:
    """A box of a tensor's words, as a matrix with the outputs first. `cut` is what was wanted."""

    tensor: Tensor
    box: Box
    cut: tuple[slice, ...]
    is_input_major: bool
    member: Member

    def read(self) -> np.ndarray:
        words = self.tensor.read(self.box).reshape(len(self.box[-2]), -1)
        words = words.T if self.is_input_major else words
        return self.member.packing.unpack(words) if self.member.packing else words

    def write(self, values: np.ndarray) -> None:
        if self.member.packing:
            values = self.member.packing.pack(values, np.dtype(DTYPES[self.tensor.dtype]))
        self.tensor.write(self.box, values.T if self.is_input_major else values)


def _in_units(side: range, unit: int) -> range:
    """The units that `side` touches."""
    return range(side.start // unit, side[-1] // unit + 1)


def _check_rounding(tensor: Tensor, values: np.ndarray, rounded: np.ndarray) -> None:
    """Allows what bfloat16 does, but no overflow, and no scale that jumps to a power of two."""
    if values.dtype == rounded.dtype == np.uint8:
        return
    values, rounded = values.astype(np.float32), rounded.astype(np.float32)
    is_finite = np.isfinite(values)
    error = np.abs(rounded[is_finite] - values[is_finite]).max(initial=0)
    if not error <= max(2**-7 * np.abs(values[is_finite]).max(initial=0), 2**-24):
        raise ValueError(
            f"{tensor.name} is stored as {tensor.dtype}, which cannot hold the layer's values: "
            f"one would change by {error:.3g}."
        )
