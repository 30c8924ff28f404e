"""Low-rank adapters. A thin matmul gives each row a few values, for an epilogue to multiply."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from moe_jax._experts.weights import Adapter, Experts, adapter_of
from pallas_kernels.contract import (
    RANK_STEP,
    Choices,
    Form,
    Kernels,
    LowRank,
    Operands,
    Transposed,
    round_up,
)

type Adapters = Sequence[Adapter | None]  # Of the matrices that multiply the same rows.


def adapters_of(experts: Experts) -> tuple[Adapters, Adapters]:
    """Those of the up projection, in the order of its matrices, and of the down projection."""
    ups = ["w_up"] if experts.w_gate is None else ["w_gate", "w_up"]
    return [adapter_of(experts, name) for name in ups], [adapter_of(experts, "w_down")]


@dataclasses.dataclass(frozen=True)
class Thin:
    """The adapters' matmuls, on the tiles of one call. The results are called "narrow rows"."""

    kernels: Kernels
    routing: Any  # A `Sorted`, or its like for one token.
    form: Form
    batch_invariant: bool = False

    def forward(
        self, x: jax.Array, adapters: Adapters, gathers: bool
    ) -> tuple[LowRank | None, ...]:
        """The terms (x · A) · B. They share their narrow rows, where each has its own columns."""
        if not (present := _padded(adapters)):
            return (None,) * len(adapters)
        all_a = jnp.concatenate([a.mT for a, _ in present], 1)
        # Kernels may have filled x up with zeros.
        all_a = jnp.pad(all_a, ((0, 0), (0, 0), (0, x.shape[1] - all_a.shape[2])))
        rows = self._narrow([(x, all_a)], gathers)
        terms = (LowRank(rows, b.mT, i * b.shape[1]) for i, (_, b) in enumerate(present))
        return tuple(adapter and next(terms) for adapter in adapters)

    def backward(
        self, gradients: Sequence[jax.Array], adapters: Adapters, gathers: bool
    ) -> LowRank | None:
        """The sum of the terms (gradient · Bᵀ) · Aᵀ, with narrow rows laid out as in `forward`."""
        if not (present := _padded(adapters)):
            return None
        own, rank = _of_adapted(gradients, adapters), present[0][1].shape[1]
        placed = (
            jnp.pad(b, ((0, 0), (i * rank, (len(present) - 1 - i) * rank), (0, 0)))
            for i, (_, b) in enumerate(present)
        )
        rows = self._narrow(list(zip(own, placed, strict=True)), gathers)
        return LowRank(rows, jnp.concatenate([a for a, _ in present], 2))

    def gradients(
        self,
        adapters: Adapters,
        x: jax.Array,
        gradients: Sequence[jax.Array],
        narrow_x: jax.Array,
        narrow_gradient: jax.Array,
        is_down: bool,
    ) -> list[Adapter | None]:
        """Of each A and B, in float32, from what `forward` and `backward` took and made.

        The down projection gathers its gradient, and the up projection its input.
        """
        experts, _, rank = next(filter(None, adapters))[0].shape
        columns = round_up(rank, RANK_STEP) * sum(map(bool, adapters))
        of_a, found = self._sum(x, narrow_gradient, columns, experts, not is_down), []
        for i, gradient in enumerate(_of_adapted(gradients, adapters)):
            own = slice(first := i * round_up(rank, RANK_STEP), first + rank)
            of_b = self._sum(gradient, narrow_x, columns, experts, is_down)
            found.append((of_a[..., own], of_b[..., own].mT))
        return [adapter and found.pop(0) for adapter in adapters]

    def _narrow(self, terms: list[tuple[jax.Array, jax.Array]], gathers: bool) -> jax.Array:
        """Σ x @ matrices[expert]ᵀ."""
        (x, matrices), *plus = ((x, Transposed(matrices)) for x, matrices in terms)
        experts, columns, inputs = matrices.matrices.shape
        choices = self._choices((experts, inputs, columns), x, is_transposed=True)
        table, token_of_row, _ = self.routing
        gather = token_of_row if gathers else None
        operands = Operands(x, (matrices,), table, gather=gather, plus=tuple(plus))
        tactic = choices.choose(len(table.expert) * self.form.tile_rows, self.form)
        return self.kernels.tiled_matmul(operands, tactic=tactic, name="moe_adapter").values

    def _sum(
        self, x: jax.Array, narrow: jax.Array, columns: int, experts: int, gathers: bool
    ) -> jax.Array:
        """Each expert's xᵀ @ narrow, with at least its first `columns`."""
        shape = experts, x.shape[1], narrow.shape[1]
        choices = self._choices(shape, x, is_training=True, is_weight_gradient=True)
        gather = self.routing.token_of_row if gathers else None
        options = {
            "experts": experts,
            "tactic": choices.choose(len(narrow)),
            "dtype": jnp.float32,
            "columns": columns,
            "name": "moe_adapter_gradient",
        }
        return self.kernels.weight_gradient(x, gather, narrow, self.routing.table, **options)

    def _choices(self, shape: tuple[int, ...], x: jax.Array, **flags: Any) -> Choices:
        options: Any = {"item_bytes": x.dtype.itemsize, "batch_invariant": self.batch_invariant}
        return self.kernels.choices(shape, 1, self.kernels.gpu, **options, **flags)


def _padded(adapters: Adapters) -> list[Adapter]:
    """Those that are there, with zeros up to a rank that the tensor cores take."""

    def padded(a: jax.Array, b: jax.Array) -> Adapter:
        spare = 0, -a.shape[2] % RANK_STEP
        return jnp.pad(a, ((0, 0), (0, 0), spare)), jnp.pad(b, ((0, 0), spare, (0, 0)))

    return [padded(*adapter) for adapter in adapters if adapter]


def _of_adapted(arrays: Sequence[jax.Array], adapters: Adapters) -> list[jax.Array]:
    return [array for array, adapter in zip(arrays, adapters, strict=True) if adapter]
