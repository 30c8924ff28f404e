"""A decoding step that runs the shared expert in the routed experts' launches, as one more."""

import dataclasses
import functools
from collections.abc import Mapping

import jax

from moe_jax._backends.base import Backend, Recipe, Routed, Shared
from moe_jax._backends.choice import choose_backend
from moe_jax._backends.problem import experts_problem
from moe_jax._backends.staging import Staged, Target
from moe_jax._backends.tiled.backend import TiledBackend
from moe_jax._backends.tiled.matmul import has_static_scale
from moe_jax._base.device import current_device
from moe_jax._base.gradients import unless_differentiated
from moe_jax._base.meshes import mesh_of
from moe_jax._experts.activations import resolve_activation
from moe_jax._experts.weights import SHARED, Experts, matrices_in
from moe_jax._layer.parameters import experts_in
from moe_jax._layer.settings import Settings, shared_activation_of, snapshot
from moe_jax._layer.shared_expert import shared_expert
from moe_jax._ops.apply_experts import Pipeline
from pallas_kernels.contract import MAX_EXPERTS, shaped

type Rows = tuple[Routed, jax.Array | None]  # With `Shared.weights`.
type Matrices = tuple[Experts, Experts]  # The routed experts, and the shared one with no axis E.

# The shortest tile holds this many. With more, the shared expert's weights would be read again.
_MOST_TOKENS = 16


def suits(settings: Settings, x: jax.Array, arrays: Mapping[str, jax.Array]) -> bool:
    """Whether `every_expert` takes this call, which is on no mesh."""
    if not (settings.shared_intermediate_size and 0 < x.size <= _MOST_TOKENS * x.shape[-1]):
        return False
    experts, shared = _matrices(settings, arrays)
    treats_them_apart = (
        settings.latent_size,
        settings.num_identity_experts,
        settings.routing.weight_input,
        settings.compute_format,
        settings.batch_invariant,
        settings.lora_rank,
        any(map(has_static_scale, matrices_in(experts).values())),
        shared_activation_of(settings) != resolve_activation(settings.activation),
    )
    if any(treats_them_apart) or not (mesh_of((x, arrays)).empty and _are_alike(experts, shared)):
        return False
    target, problem = (
        Target.of(settings.backend, x, experts),
        experts_problem(x.dtype, experts, settings.dtype),
    )
    return target.run(lambda: _takes_shared(choose_backend(settings.backend, problem), x))


def every_expert(
    settings: Settings, routed: Routed, share: jax.Array | None, arrays: Mapping[str, jax.Array]
) -> jax.Array:
    """The routed experts' weighted sum, plus `share` [..., 1] times the shared expert's output."""
    settings, matrices, x = snapshot(settings), _matrices(settings, arrays), routed.x
    target = Target.of(settings.backend, x, matrices)
    problem = experts_problem(x.dtype, matrices[0], settings.dtype)
    choose = functools.partial(choose_backend, settings.backend, problem)
    together = Staged(target, choose, functools.partial(_together, settings, target))
    apart = functools.partial(target.run, _apart, settings, target)
    rows = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (routed, share))
    return unless_differentiated(together, apart, rows, matrices).reshape(x.shape)


def _matrices(settings: Settings, arrays: Mapping[str, jax.Array]) -> Matrices:
    return experts_in(settings, arrays), experts_in(settings, arrays, SHARED)


def _are_alike(experts: Experts, shared: Experts) -> bool:
    """In their formats, shapes and dtypes."""
    one_routed = jax.tree.map(lambda array: shaped(array.shape[1:], array.dtype), experts)
    return bool(one_routed == jax.tree.map(lambda array: shaped(array.shape, array.dtype), shared))


def _takes_shared(backend: Backend, x: jax.Array) -> bool:
    return isinstance(backend, TiledBackend) and backend.kernels(x.dtype).takes_shared


def _together(
    settings: Settings, target: Target, backend: Backend, rows: Rows, matrices: Matrices
) -> jax.Array:
    (routed, share), (experts, shared) = rows, matrices
    tokens, top_k = routed.ids.shape
    # Since `suits`, a `vmap` may have added tokens, or lowering found another device.
    if tokens > _MOST_TOKENS or not _takes_shared(backend, routed.x):
        return _apart(
            settings, dataclasses.replace(target, device=current_device()), rows, matrices
        )
    assert isinstance(backend, TiledBackend)
    job = backend.job(experts, top_k + 1, routed.x.dtype, is_training=False)
    # One token's choices all differ, as random ones do only among very many experts.
    job = dataclasses.replace(job, experts=job.experts + 1 if tokens > 1 else MAX_EXPERTS)
    plan = job.heuristic(tokens * job.top_k)
    recipe = Recipe(resolve_activation(settings.activation), plan=plan, dtype=settings.dtype)
    one_more = Shared(jax.tree.map(lambda array: array[None], shared), share)
    return backend.apply_with_shared(routed, experts, one_more, recipe)


def _apart(settings: Settings, target: Target, rows: Rows, matrices: Matrices) -> jax.Array:
    (routed, share), (experts, shared) = rows, matrices
    pipeline = Pipeline(resolve_activation(settings.activation), weight_input=False, target=target)
    own = shared_expert(settings, None, routed.x, shared)
    y = pipeline(routed, experts, dtype=settings.dtype) + (own if share is None else own * share)
    return y.astype(routed.x.dtype)
