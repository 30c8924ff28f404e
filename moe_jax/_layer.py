"""The layer as a Flax NNX module."""

from collections.abc import Mapping
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Initializer
from jax.typing import ArrayLike, DTypeLike

from moe_jax._activations import ActivationLike
from moe_jax._aux import Aux
from moe_jax._experts import Experts
from moe_jax._forward import Forward, Routes
from moe_jax._initializers import unbox
from moe_jax._parallel.config import Parallel
from moe_jax._parameters import (
    DEFAULT_BIAS_INIT,
    DEFAULT_KERNEL_INIT,
    NAMES,
    experts_in,
    initial_selection_bias,
    parameters,
)
from moe_jax._quant.array import QuantizedArray
from moe_jax._quant.format import FormatLike, resolve_format
from moe_jax._quant.variables import QuantizedWeight
from moe_jax._rule import DEFAULT_RULE, RoutingRule
from moe_jax._settings import Settings

_ARRAYS = jax.Array, np.ndarray, QuantizedArray


class SelectionBias(nnx.Variable[jax.Array]):
    """The router's float32 selection bias. It is no `nnx.Param`, so optimisers leave it alone."""

    def __setitem__(self, key: Any, value: Any) -> None:
        # A model that was cast to 16 bits as a whole would round every small update away.
        if (bias := self.get_value()).dtype != jnp.float32:
            self.set_value(jnp.asarray(bias, jnp.float32))
        super().__setitem__(key, value)


class MoE(nnx.Module):
    """A Mixture-of-Experts layer: a router, its experts, and optionally a shared expert.

    >>> layer = MoE(hidden_size=16, intermediate_size=32, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
    >>> y, aux = layer(jnp.ones((3, 5, 16)), return_aux=True)
    >>> y.shape, aux.tokens_per_expert.sum().item()
    ((3, 5, 16), 30)

    Args:
      hidden_size: H, the width of a token.
      intermediate_size: I, the width inside an expert.
      num_experts: E.
      top_k: How many experts each token goes to.
      activation: "swiglu", "geglu", "relu", "relu2", "gelu", "silu", "identity", or a
        `ClampedSwiGLU`.
      routing: How router logits become experts and weights.
      use_bias: Whether every expert's projections have biases, the shared expert's too.
      use_router_bias: Whether the router's logits have a trained bias.
      use_selection_bias: Whether there is a `SelectionBias`, which steers only the choice.
      shared_intermediate_size: The width inside an expert that every token goes to; 0 for none.
      use_shared_gate: Whether sigmoid(x · shared_w_router) weighs the shared expert.
      dtype: The dtype of the experts' arithmetic and of the output; by default the common one of
        x and the parameters. Parameters of another dtype are cast on every call.
      param_dtype: The dtype that parameters are created in.
      router_dtype: The dtype of the router's logits.
      weight_format: A `WeightFormat` or its name, to hold the routed experts quantised and frozen.
      backend: "auto", "hopper", "triton", "xla" or "reference".
      parallel: A `Parallel`, to spread the layer over a mesh. The experts are created sharded.
      kernel_init: Initialises expert matrices. It is called for one expert at a time, with shape
        [1, in, out], so any of Flax's initialisers finds the right fan-in.
      down_init: Initialises the down matrices, by default as `kernel_init` does, with the names
        of its last two axes swapped.
      router_init: Initialises `w_router` and `shared_w_router`.
      bias_init: Initialises biases.
      param_metadata: Metadata by parameter name, such as
        `{"w_up": {"out_sharding": ("expert", None, None)}}`.
      rngs: The source of the "params" keys.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: ActivationLike = "swiglu",
        routing: RoutingRule = DEFAULT_RULE,
        use_bias: bool = False,
        use_router_bias: bool = False,
        use_selection_bias: bool = False,
        shared_intermediate_size: int = 0,
        use_shared_gate: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        router_dtype: DTypeLike = jnp.float32,
        weight_format: FormatLike | None = None,
        backend: str = "auto",
        parallel: Parallel | None = None,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        down_init: Initializer | None = None,
        router_init: Initializer = DEFAULT_KERNEL_INIT,
        bias_init: Initializer = DEFAULT_BIAS_INIT,
        param_metadata: Mapping[str, Mapping[str, Any]] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.num_experts = num_experts
        self.top_k = top_k
        self.activation = activation
        self.routing = routing
        self.use_bias = use_bias
        self.use_router_bias = use_router_bias
        self.use_selection_bias = use_selection_bias
        self.shared_intermediate_size = shared_intermediate_size
        self.use_shared_gate = use_shared_gate
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.router_dtype = router_dtype
        self.weight_format = resolve_format(weight_format)
        self.backend = backend
        self.parallel = parallel

        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but got {rngs!r}.")
        found = parameters(
            Settings.of(self), kernel_init, down_init, router_init, bias_init, param_metadata
        )
        for name, parameter in found.items():
            if parameter is None:
                setattr(self, name, nnx.data(None))
                continue
            value: Any = parameter.init(rngs.params(), parameter.shape, param_dtype)
            if parameter.format is None:
                setattr(self, name, nnx.Param(value, **parameter.metadata))
            else:
                is_boxed = isinstance(value, nnx.VariableMetadata)
                metadata = value.metadata if is_boxed else parameter.metadata
                setattr(self, name, QuantizedWeight(unbox(value), metadata))
        bias = initial_selection_bias(Settings.of(self))
        self.selection_bias = nnx.data(SelectionBias(bias) if use_selection_bias else None)

    def __setattr__(self, name: str, value: Any) -> None:
        held = vars(self).get(name)
        if isinstance(held, nnx.Variable | QuantizedWeight) and isinstance(value, _ARRAYS):
            raise TypeError(
                f"Assigning an array would take {name} out of the layer's variables, where "
                f"optimisers and checkpoints look. Write layer.{name}[...] = value."
            )
        super().__setattr__(name, value)

    @overload
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        return_aux: Literal[False] = False,
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        return_aux: Literal[True],
    ) -> tuple[jax.Array, Aux]: ...

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        routes: Routes | None = None,
        return_aux: bool = False,
    ) -> jax.Array | tuple[jax.Array, Aux]:
        """Maps [..., H] to [..., H].

        Args:
          x: The tokens.
          mask: [...], true for real tokens. The others give zeros and count for nothing.
          routes: (ids, weights), both [..., k], to use in place of the router's.
          return_aux: Whether to return an `Aux` too, with losses and counts.
        """
        return Forward(Settings.of(self), self._arrays())(x, mask, routes, return_aux)

    def route(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """The router's (ids, weights), both [..., k]. Masked tokens get id -1 and weight 0."""
        return Forward(Settings.of(self), self._arrays()).route(x, mask)

    @property
    def experts(self) -> Experts:
        """The routed experts, as `apply_experts` takes them."""
        return experts_in(self._arrays())

    def _arrays(self) -> dict[str, Any]:
        members = {name: getattr(self, name) for name in NAMES}
        return {
            name: member.get_value()
            if isinstance(member, nnx.Variable | QuantizedWeight)
            else member
            for name, member in members.items()
            if member is not None
        }
