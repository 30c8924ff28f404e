"""The expert that every token visits."""

import functools

import jax
import jax.numpy as jnp

from moe_jax._backends import reference
from moe_jax._backends.base import Backend, Recipe, Routed
from moe_jax._backends.choice import BACKENDS
from moe_jax._backends.problem import experts_problem
from moe_jax._backends.staging import Staged, Target
from moe_jax._backends.xla_mlp import dense_mlp
from moe_jax._base.meshes import on_whole_arrays, shard_like
from moe_jax._experts.weights import SHARED, Experts, cast_experts
from moe_jax._layer.settings import Settings, shared_activation_of
from moe_jax._ops.apply_experts import Pipeline
from moe_jax._parallel.layout import Layout
from moe_jax._parallel.shard import summed_over
from moe_jax._parallel.weights import gather, uncast
from moe_jax._quant.array import is_quantized
from pallas_kernels.contract import vary_like


def shared_expert(
    settings: Settings, layout: Layout | None, x: jax.Array, expert: Experts
) -> jax.Array:
    """On one device, which may hold a slice of the expert. The result may be float32."""
    needs_pipeline = settings.batch_invariant or is_quantized(expert.w_up)
    compute = _as_a_routed_expert if needs_pipeline and x.size else _by_dense_matmuls
    part, rows = functools.partial(compute, settings), x.reshape(-1, x.shape[-1])
    if layout is None:
        return part(rows, expert).reshape(x.shape)
    expert = uncast(gather(layout, expert, x, settings.dtype, SHARED))
    if axes := layout.splits(SHARED + "w_up")[1]:
        return summed_over(axes, part, rows, expert, settings.batch_invariant).reshape(x.shape)
    return part(rows, expert).reshape(x.shape)


def _by_dense_matmuls(
    settings: Settings, rows: jax.Array, expert: Experts, narrow: jnp.dtype | None = None
) -> jax.Array:
    """XLA's own are the fast ones."""
    recipe = Recipe(shared_activation_of(settings), narrow=narrow, dtype=settings.dtype)
    backend = BACKENDS["reference" if settings.backend == "reference" else "xla"]

    def run(_: Backend, rows: jax.Array, expert: Experts) -> jax.Array:
        expert = vary_like(expert, rows)
        if backend.name == "reference":
            return reference.mlp(rows, cast_experts(expert, recipe.dtype), recipe)
        return dense_mlp(rows, expert, recipe)

    # Staged, so that if lowering splits the tokens, gradients add up before the cast.
    return Staged(Target.of(backend.name, rows), lambda: backend, run)(rows, expert)


def _as_a_routed_expert(
    settings: Settings, rows: jax.Array, expert: Experts, narrow: jnp.dtype | None = None
) -> jax.Array:
    """Unlike XLA's, a back end's matmuls decode weights as they go, and can be batch-invariant."""
    if rows.dtype == jnp.float16:  # The layer's output may fit where this part of it does not.
        rows, narrow = rows.astype(jnp.float32), rows.dtype
    experts = jax.tree.map(lambda array: array[None], expert)
    pipeline = Pipeline(
        shared_activation_of(settings),
        weight_input=False,
        target=_target_for(settings, rows, experts, narrow or rows.dtype),
        batch_invariant=settings.batch_invariant,
        prefix=SHARED,
    )

    def run(rows: jax.Array, experts: Experts) -> jax.Array:
        routed = Routed(rows, jnp.zeros_like(rows[:, :1], jnp.int32), None)
        return pipeline(routed, experts, narrow=narrow, dtype=settings.dtype)

    return shard_like(on_whole_arrays(run, rows, experts), rows)


def _target_for(settings: Settings, rows: jax.Array, experts: Experts, dtype: jnp.dtype) -> Target:
    target = Target.of(name := settings.backend, rows)
    problem = experts_problem(dtype, experts, settings.dtype, prefix=SHARED)
    if name == "auto" or not (reason := target.run(BACKENDS[name].obstacle, problem)):
        return target
    if is_quantized(experts.w_up):
        raise ValueError(
            f"backend={name!r} cannot run the quantised shared expert: {reason}. Use 'auto', or "
            "keep the shared expert in floats."
        )
    return Target.of("auto", rows)  # In floats it is not bound to the routed experts' back end.
