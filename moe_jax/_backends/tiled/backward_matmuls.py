"""The large matmuls of the backward pass, on the tokens' own tensor cores or on those for fp8."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from moe_jax._backends.base import Recipe
from moe_jax._backends.plans import Plan
from moe_jax._backends.tiled.adapters import adapters_of
from moe_jax._backends.tiled.matmul import as_operand, rounding_of
from moe_jax._base.addable import addable
from moe_jax._experts.weights import Experts
from pallas_kernels.contract import (
    ActivationGradient,
    Elementwise,
    Fp8Gradient,
    Kernels,
    LowRank,
    Operands,
    Sorted,
    Transposed,
)


@dataclasses.dataclass(frozen=True)
class Matmuls:
    """Quantised matrices are decoded inside the kernels."""

    kernels: Kernels
    recipe: Recipe
    experts: Experts
    routing: Sorted
    scales: jax.Array | None  # Each sorted row's routing weight.
    preactivations: tuple[jax.Array, ...]
    dy: jax.Array
    down_term: LowRank | None  # Of the down projection's adapter.

    @functools.cached_property
    def inner(self) -> ActivationGradient:
        operands = Operands(
            self.dy,
            (Transposed(self._matrix("w_down")),),
            self.routing.table,
            row_scales=None if self.recipe.weight_input else self.scales,
            gather=self.routing.token_of_row,
            saved=self.preactivations,
            adapters=(self.down_term,),
        )
        options = {"tactic": self._plan.activation_gradient, "sums_columns": self._has_biases}
        return self.kernels.activation_gradient(operands, activation=self._activation, **options)

    def input_gradient(self, term: LowRank | None, dtype: jnp.dtype) -> jax.Array:
        """For each sorted row. `term` is that of the up projection's adapters."""
        (rows, matrix, *scales), *plus = self._input_products()
        operands = Operands(rows, (matrix,), self.routing.table, plus=tuple(plus), adapters=(term,))
        operands = operands._replace(x_scales=scales[0]) if scales else operands
        options = {
            "name": "moe_input_gradient",
            "tactic": self._plan.input_gradient,
            "dtype": dtype,
        }
        return self.kernels.tiled_matmul(operands, **options).values

    def matrix_gradients(
        self, x: jax.Array, dtypes: Mapping[str, jnp.dtype]
    ) -> dict[str, jax.Array]:
        """Of those that `dtypes` names, each rounded just once from its float32 sums."""
        if "w_up" not in dtypes:
            return {}
        (table, token_of_row, _), gradients = self.routing, {}
        for name, rows in zip(self.ups, self.inner.of_arguments, strict=True):
            if self.recipe.weight_input and self.scales is not None:
                rows = (rows * self.scales[:, None]).astype(rows.dtype)
            gradients[name] = self._sum(
                self.kernels.weight_gradient, dtypes[name], x, token_of_row, rows, table
            )
        transposing = functools.partial(self.kernels.weight_gradient, transpose=True)
        operands = self.dy, token_of_row, self.inner.scaled_activation, table
        return gradients | {"w_down": self._sum(transposing, dtypes["w_down"], *operands)}

    @property
    def ups(self) -> tuple[str, ...]:
        return ("w_up",) if self.experts.w_gate is None else ("w_gate", "w_up")

    def _input_products(self) -> list[tuple[Any, ...]]:
        """As `Operands.plus` has them."""
        matrices = (Transposed(self._matrix(name)) for name in self.ups)
        return list(zip(self.inner.of_arguments, matrices, strict=True))

    def _sum(self, kernel: Callable[..., jax.Array], dtype: jnp.dtype, *operands: Any) -> jax.Array:
        kernel = functools.partial(
            kernel, experts=self.experts.num_experts, tactic=self._plan.weight_gradient
        )

        def add_to(total: jax.Array, *operands: Any) -> jax.Array:
            return kernel(*operands, dtype=jnp.float32, onto=total)

        is_written = dtype in (self.dy.dtype, jnp.float32)
        result = kernel(*operands, dtype=dtype if is_written else jnp.float32).astype(dtype)
        return addable(result, add_to, *operands)

    def _matrix(self, name: str) -> Any:
        return as_operand(getattr(self.experts, name))

    @property
    def _has_biases(self) -> bool:
        return self.experts.b_up is not None or self.experts.b_gate is not None

    @property
    def _activation(self) -> Elementwise:
        return self.recipe.activation.with_slopes or self.recipe.activation.function

    @property
    def _plan(self) -> Plan:
        assert self.recipe.training_plan is not None
        return self.recipe.training_plan


class Fp8Matmuls(Matmuls):
    """Its experts hold the transposes of their matrices, since fp8 cannot be read both ways."""

    @functools.cached_property
    def inner(self) -> ActivationGradient:
        """Only biases and adapters get the unrounded gradients."""
        return jax.tree.map(
            lambda a: a if a.itemsize == 4 else a.astype(self.dy.dtype), self._rounded.unrounded
        )

    def matrix_gradients(
        self, x: jax.Array, dtypes: Mapping[str, jnp.dtype]
    ) -> dict[str, jax.Array]:
        (table, token_of_row, _), kernels = self.routing, self.kernels
        of_x, of_dy = (
            kernels.round_columns(rows, token_of_row, table, self._rule) for rows in (x, self.dy)
        )
        sides = [(of_x, each) for each in self._rounded.columns_of_arguments]
        sides.append((self._rounded.scaled_activation, of_dy))
        return {
            name: self._sum(kernels.fp8_weight_gradient, dtypes[name], *pair, table)
            for name, pair in zip((*self.ups, "w_down"), sides, strict=True)
        }

    def _input_products(self) -> list[tuple[Any, ...]]:
        pairs = zip(self._rounded.of_arguments, self.ups, strict=True)
        return [(rows.values, self._matrix(name), rows.scales) for rows, name in pairs]

    @functools.cached_property
    def _rounded(self) -> Fp8Gradient:
        (table, token_of_row, _), experts = self.routing, self.experts
        rows = self.kernels.quantize_rows(self.dy, self._rule)
        operands = Operands(
            rows.values,
            (self._matrix("w_down"),),
            table,
            gather=token_of_row,
            x_scales=rows.scales,
            adapters=(self.down_term,),
        )
        products, _ = self.kernels.tiled_matmul(
            operands,
            tactic=self._plan.activation_gradient,
            dtype=self.preactivations[0].dtype,
            name="moe_activation_gradient",
        )
        return self.kernels.fp8_activation_gradient(
            products,
            self.preactivations,
            self.scales,
            table,
            activation=self._activation,
            rule=self._rule,
            weight_input=self.recipe.weight_input,
            keeps_unrounded=self._has_biases or any(map(any, adapters_of(experts))),
        )

    @property
    def _rule(self) -> Any:
        return rounding_of(self.experts.w_up)
