"""Load balancing with no auxiliary loss."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from moe_jax import _checks
from moe_jax._promotion import with_standard_promotion


@with_standard_promotion
def update_selection_bias(
    bias: ArrayLike, tokens_per_expert: ArrayLike, rate: ArrayLike = 1e-3
) -> jax.Array:
    """DeepSeek-V3's step: an expert's bias rises if its load is below the mean, and falls if above.

    >>> update_selection_bias(jnp.zeros(3), jnp.array([9, 4, 2]), rate=0.5).tolist()
    [-0.5, 0.5, 0.5]

    Args:
      bias: [..., E], as in a layer's `selection_bias`. Leading axes are stacked layers.
      tokens_per_expert: Integers [..., E], as in `Aux`, summed over the step's whole batch.
        Each counts up to 2³¹ − 1.
      rate: The size of the step, a scalar.

    Returns:
      The new bias, in float32.
    """
    bias = _checks.float32s("bias", bias)
    loads = _checks.int32s("tokens_per_expert", tokens_per_expert)
    if bias.ndim == 0:
        raise ValueError("bias must have shape [..., E], but got a scalar.")
    _checks.shape("tokens_per_expert", loads, bias.shape, "bias.shape")
    rate = _checks.array("rate", rate)
    _checks.rank("rate", rate, 0, "[]")
    # In integers, since float32 cannot tell large loads apart; divided first, to stay in range.
    shares, rests = jnp.divmod(loads, bias.shape[-1])
    carry, rest = jnp.divmod(rests.sum(-1, jnp.uint32, keepdims=True), bias.shape[-1])
    mean = shares.sum(-1, keepdims=True) + carry.astype(jnp.int32)
    direction = jnp.where((loads == mean) & (rest > 0), 1, jnp.sign(mean - loads))
    return bias + rate.astype(jnp.float32) * direction.astype(jnp.float32)
