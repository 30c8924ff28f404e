"""The public methods that the NNX and Linen modules share."""

from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from moe_jax._experts.weights import SHARED, Experts
from moe_jax._layer.forward import Forward
from moe_jax._layer.inputs import Inputs, Routes
from moe_jax._layer.parameters import experts_in
from moe_jax._layer.settings import Settings, layout_of
from moe_jax._routing.balancing import Aux


class Layer(Settings):
    """The methods of both modules."""

    @overload
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        router_input: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
        return_aux: Literal[False] = False,
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        router_input: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
        return_aux: Literal[True],
    ) -> tuple[jax.Array, Aux]: ...

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        router_input: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
        return_aux: bool = False,
    ) -> jax.Array | tuple[jax.Array, Aux]:
        """Maps [..., H] to [..., H].

        Args:
          x: The tokens.
          mask: [...], true for real tokens. The others give zeros and count for nothing.
          routes: (ids, weights), both [..., k], to use in place of the router's.
          router_input: [..., H], for the router to read in place of x.
          token_ids: Integers [...], for a layer with a routing table. One that is outside the table
            gets no routed expert.
          expert_ids: Integers [..., k], to use with the router's weights for them. -1 is no expert.
          return_aux: Whether to return an `Aux` too, with losses and counts.
        """
        inputs = Inputs(mask, routes, router_input, token_ids, expert_ids)
        return Forward(self, self._arrays())(x, inputs, return_aux)

    def route(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        token_ids: ArrayLike | None = None,
        expert_ids: ArrayLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The router's (ids, weights), both [..., k]. Masked tokens get id -1 and weight 0.

        Here `x` is what the router reads, even in a layer whose experts read something else.
        """
        inputs = Inputs(mask, token_ids=token_ids, expert_ids=expert_ids)
        return Forward(self, self._arrays()).route(x, inputs)

    @property
    def experts(self) -> Experts:
        """The routed experts, as `apply_experts` takes them."""
        layout = layout_of(self) if jax.sharding.get_abstract_mesh().manual_axes else None
        if layout and layout.deals_experts:
            raise ValueError(
                "This layer's tensor axis deals out whole experts, which apply_experts would take "
                "for slices inside a shard_map. Call the layer itself."
            )
        return experts_in(self, self._arrays())

    @property
    def shared_experts(self) -> Experts | None:
        """The shared expert as `Experts` with E = 1, for the tuner and `apply_experts`, or None."""
        if not self.shared_intermediate_size:
            return None
        expert = experts_in(self, self._arrays(), SHARED)
        return jax.tree.map(lambda array: jnp.expand_dims(array, expert.w_up.ndim - 2), expert)

    def _arrays(self) -> dict[str, Any]:
        """The parameters that this layer has, by name."""
        raise NotImplementedError
