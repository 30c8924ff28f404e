"""`apply_experts`: checks its arguments, then hands them to a back end on each device."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from moe_jax._backends.base import Backend, Recipe, Routed
from moe_jax._backends.choice import BACKEND_NAMES, choose_backend
from moe_jax._backends.problem import experts_problem
from moe_jax._backends.staging import Staged, Target
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._base.meshes import on_whole_arrays, shard_like
from moe_jax._experts.activations import Activation, ActivationLike, resolve_activation
from moe_jax._experts.weights import Experts, checked_experts, matrices_in, whole_sizes
from moe_jax._parallel.config import Parallel
from moe_jax._parallel.layout import Layout
from moe_jax._parallel.shard import apply_in_parallel
from moe_jax._quant.array import format_of
from moe_jax._quant.format import FormatLike, WeightFormat, resolve_format
from moe_jax._quant.training import check_compute_format
from moe_jax._tuning.lookup import plan_for
from pallas_kernels.contract import vary_like


def apply_experts(
    x: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike | None,
    experts: Experts,
    activation: ActivationLike = "swiglu",
    weight_input: bool = False,
    backend: str = "auto",
    parallel: Parallel | None = None,
    *,
    compute_format: FormatLike | None = None,
    batch_invariant: bool = False,
) -> jax.Array:
    """Returns y[t] = Σⱼ weights[t, j] · expert[ids[t, j]](x[t]), in x's dtype.

    >>> doubler = Experts(None, w_up=jnp.full((1, 1, 1), 2.0), w_down=jnp.ones((1, 1, 1)))
    >>> x, ids, weights = jnp.array([[3.0]]), jnp.array([[0, -1]]), jnp.array([[0.5, 9.0]])
    >>> apply_experts(x, ids, weights, doubler, activation="relu").tolist()
    [[3.0]]

    Args:
      x: [..., H].
      ids: Integers [..., k]. One outside [0, E) means "no expert" and adds exactly zero. A
        repeated one counts each time.
      weights: [..., k], or None for ones.
      experts: The matrices and biases.
      activation: As for `MoE`.
      weight_input: Whether a weight multiplies the expert's input rather than its output.
      backend: As for `MoE`.
      parallel: How to spread the work over a mesh. Inside a `jax.shard_map`, the arrays are this
        device's shards, and the tokens are the same along the tensor axis.
      compute_format: As for `MoE`. The matrices must be floats.
      batch_invariant: As for `MoE`.
    """
    layout = None if parallel is None else Layout.of(parallel)
    options: Any = {"compute_format": compute_format, "batch_invariant": batch_invariant}
    y, _ = apply_and_count(
        x, ids, weights, experts, activation, weight_input, backend, layout, **options
    )
    return y


@with_standard_promotion
def apply_and_count(
    x: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike | None,
    experts: Experts,
    activation: ActivationLike,
    weight_input: bool,
    backend: str,
    layout: Layout | None,
    dtype: DTypeLike | None = None,
    compute_format: FormatLike | None = None,
    batch_invariant: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`apply_experts` with the experts cast to `dtype`, and the number of pairs dropped."""
    experts = checked_experts(experts, activation, layout.manual_shards if layout else None)
    x = checks.floats("x", x)
    checks.last_axis("x", x, experts.hidden_size * _hidden_shards(layout), "H")
    ids = checks.ids("ids", ids, x)
    weights = None if weights is None else checks.float32s("weights", weights)
    if weights is not None:
        checks.shape("weights", weights, ids.shape, "ids.shape")
    checks.flag("weight_input", weight_input)
    checks.choice("backend", backend, BACKEND_NAMES)
    checks.flag("batch_invariant", batch_invariant)
    compute_format = resolve_format(compute_format)
    if compute_format is not None:
        _check_trainable(experts, compute_format, layout)
    target = Target.of(backend, x, experts, mesh=layout and layout.mesh)
    pipeline = Pipeline(
        resolve_activation(activation),
        bool(weight_input),
        target,
        compute_format,
        bool(batch_invariant),
    )
    routed, none_dropped = Routed(x, ids, weights), jnp.zeros((), jnp.int32)
    if ids.size == 0:
        target.run(
            choose_backend, backend, experts_problem(x.dtype, experts, dtype, compute_format)
        )
        return jnp.zeros_like(x), none_dropped

    if layout := layout or Layout.implied(x, experts):
        layout = _fitted(layout, experts, compute_format)
        y, dropped = apply_in_parallel(layout, pipeline, routed, experts, dtype)
        return shard_like(y, x, last_axis=True), dropped

    def run(routed: Routed, experts: Experts) -> jax.Array:
        return pipeline(jax.tree.map(_as_rows, routed), experts, dtype=dtype).reshape(x.shape)

    return shard_like(on_whole_arrays(run, routed, experts), x, last_axis=True), none_dropped


def _check_trainable(experts: Experts, compute_format: WeightFormat, layout: Layout | None) -> None:
    for name, w in matrices_in(experts).items():
        if found := format_of(w):
            raise ValueError(
                f"compute_format rounds float matrices, but {name} is already quantised, as "
                f"{found.name}. Dequantise it, or leave compute_format out."
            )
    hidden = experts.hidden_size * _hidden_shards(layout)
    check_compute_format(compute_format, hidden, experts.intermediate_size)


def _hidden_shards(layout: Layout | None) -> int:
    return 1 if layout is None else layout.manual_shards("w_up")[1]


def _fitted(layout: Layout, experts: Experts, compute_format: WeightFormat | None) -> Layout:
    """Shards that have been cut already stay as they are."""
    sizes = whole_sizes(experts.w_up, layout.manual_shards)
    fits = [
        layout.fit(sizes, compute_format or format_of(w)) for w in matrices_in(experts).values()
    ]
    if layout.open(layout.tensor_axes) != layout.tensor_axes:
        return layout
    return max(fits, key=lambda fit: fit.deals_experts)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """`apply_experts` on one device, for checked rows."""

    activation: Activation
    weight_input: bool
    target: Target
    compute_format: WeightFormat | None = None
    batch_invariant: bool = False
    prefix: str = ""  # `SHARED` for a shared expert, so that messages name its own setting.

    def __call__(
        self,
        routed: Routed,
        experts: Experts,
        live_share: float = 1.0,
        most_pairs: int | None = None,
        narrow: jnp.dtype | None = None,
        dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """The experts are cast to `dtype`. `Recipe` says what the others mean."""
        tokens_dtype, size = narrow or routed.x.dtype, routed.ids.size
        options: Any = {
            "compute_format": self.compute_format,
            "batch_invariant": self.batch_invariant,
        }

        def run(backend: Backend, routed: Routed, experts: Experts) -> jax.Array:
            checks.rows("rows × top_k", pairs := routed.ids.size)
            # If lowering splits the call, gradients are added up here, before any cast.
            experts = vary_like(experts, routed)
            plans: list[Any] = []
            if backend.has_tactics:
                rows, top_k = math.ceil(pairs * live_share), routed.ids.shape[1]
                jobs = (
                    backend.job(experts, top_k, tokens_dtype, t, **options) for t in (False, True)
                )
                plans = [plan_for(job, rows) for job in jobs]
            most = most_pairs and min(pairs, most_pairs * pairs // size)  # `vmap` may add rows.
            recipe = Recipe(self.activation, self.weight_input, live_share, most, narrow, *plans)
            recipe = dataclasses.replace(recipe, dtype=dtype, **options)
            return backend.apply_experts(routed, experts, recipe)

        problem = experts_problem(tokens_dtype, experts, dtype, self.compute_format, self.prefix)
        choose = functools.partial(choose_backend, self.target.backend, problem)
        return Staged(self.target, choose, run)(routed, experts)


def _as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(-1, array.shape[-1])
