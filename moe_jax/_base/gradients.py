"""Values that take their gradient from elsewhere."""

import jax


@jax.custom_jvp
def with_gradient_of(value: jax.Array, stand_in: jax.Array) -> jax.Array:
    """`value`, differentiated as if it were `stand_in`, whose own values XLA then drops."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[1]))
