"""A decoding step that runs the shared expert in the routed experts' launches, as one more."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax

from moe_jax._backends.base import Backend, Recipe, Routed, Shared
from moe_jax._backends.choice import choose_backend
from moe_jax._backends.plans import Plan
from moe_jax._backends.problem import experts_problem
from moe_jax._backends.staging import Staged, Target
from moe_jax._backends.tiled.backend import TiledBackend
from moe_jax._backends.tiled.matmul import has_static_scale
from moe_jax._base.meshes import mesh_of
from moe_jax._experts.activations import resolve_activation
from moe_jax._experts.weights import SHARED, Experts, matrices_in
from moe_jax._layer.parameters import experts_in
from moe_jax._layer.settings import Settings, shared_activation_of
from pallas_kernels.contract import MAX_EXPERTS, shaped

type Arrays = Mapping[str, jax.Array]

# The shortest tile holds this many. With more, the shared expert's weights would be read again.
_MOST_TOKENS = 16


def suits(settings: Settings, routed: Routed, arrays: Arrays) -> bool:
    """Whether `every_expert` takes this call."""
    x = routed.x
    has_few_tokens = routed.ids.size and x.size <= _MOST_TOKENS * x.shape[-1]
    if not (
        settings.shared_intermediate_size and has_few_tokens and mesh_of((routed, arrays)).empty
    ):
        return False
    experts = experts_in(settings, arrays)
    reasons_to_stay_apart = (
        not _are_alike(experts, experts_in(settings, arrays, SHARED)),
        shared_activation_of(settings) != resolve_activation(settings.activation),
        any(map(has_static_scale, matrices_in(experts).values())),
        settings.latent_size,
        settings.num_identity_experts,
        settings.routing.weight_input,
        settings.compute_format,
        settings.batch_invariant,
        settings.lora_rank,
        settings.use_output_bias or settings.use_output_norm,  # They take an unrounded sum.
    )
    if any(reasons_to_stay_apart):
        return False
    target = Target.of(settings.backend, x, experts)
    return target.run(lambda: _takes_shared(_chooser(settings, x, experts)(), x))


def every_expert(
    settings: Settings,
    routed: Routed,
    arrays: Arrays,
    share_of: Callable[[jax.Array, Arrays], jax.Array | None],
    apart: Callable[[Routed, Arrays], jax.Array],
) -> jax.Array:
    """The routed experts' weighted sum, plus the shared expert's output times `share_of` x.

    `apart` gives the same in separate launches. Neither may close over a traced array.
    """

    def long_way(rows: Routed, arrays: Arrays) -> jax.Array:
        return apart(rows, arrays).astype(rows.x.dtype)

    def together(backend: Backend, rows: Routed, arrays: Arrays) -> jax.Array:
        # Since `suits`, a `vmap` may have added tokens, or lowering found another device.
        if len(rows.x) > _MOST_TOKENS or not _takes_shared(backend, rows.x):
            return long_way(rows, arrays)
        assert isinstance(backend, TiledBackend)
        experts, expert = (experts_in(settings, arrays, prefix) for prefix in ("", SHARED))
        shared = Shared(jax.tree.map(lambda array: array[None], expert), share_of(rows.x, arrays))
        plan, activation = _plan(backend, rows, experts), resolve_activation(settings.activation)
        recipe = Recipe(activation, plan=plan, dtype=settings.dtype)
        return backend.apply_with_shared(rows, experts, shared, recipe)

    x, experts = routed.x, experts_in(settings, arrays)
    target = Target.of(settings.backend, x, experts)
    staged = Staged(target, _chooser(settings, x, experts), together, long_way)
    rows = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), routed)
    return staged(rows, dict(arrays)).reshape(x.shape)


def _are_alike(experts: Experts, shared: Experts) -> bool:
    """In their formats, shapes and dtypes."""
    one_routed = jax.tree.map(lambda array: shaped(array.shape[1:], array.dtype), experts)
    return bool(one_routed == jax.tree.map(lambda array: shaped(array.shape, array.dtype), shared))


def _chooser(settings: Settings, x: jax.Array, experts: Experts) -> Callable[[], Backend]:
    problem = experts_problem(x.dtype, experts, settings.dtype)
    return functools.partial(choose_backend, settings.backend, problem)


def _takes_shared(backend: Backend, x: jax.Array) -> bool:
    return isinstance(backend, TiledBackend) and backend.kernels(x.dtype).takes_shared


def _plan(backend: Backend, rows: Routed, experts: Experts) -> Plan:
    """The heuristic's. It counts on random choices, which can repeat an expert.

    One token's never do, so for one token it is told of so many experts that they seldom would.
    """
    tokens, top_k = rows.ids.shape
    job = backend.job(experts, top_k + 1, rows.x.dtype, is_training=False)
    job = dataclasses.replace(job, experts=MAX_EXPERTS if tokens == 1 else job.experts + 1)
    return job.heuristic(tokens * job.top_k)
