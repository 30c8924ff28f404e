"""The public functions: each checks its arguments, then hands them to a back end."""

import contextlib
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from moe_jax import _checks
from moe_jax._activations import Activation, ActivationLike, resolve_activation
from moe_jax._backends import (
    BACKEND_NAMES,
    BACKENDS,
    Problem,
    choose_backend,
    choose_routing_backend,
)
from moe_jax._experts import MATRICES, Experts, checked_experts
from moe_jax._meshes import on_whole_arrays, shard_like
from moe_jax._parallel.config import Parallel
from moe_jax._parallel.dispatch.exchange import Routed
from moe_jax._parallel.layout import Layout
from moe_jax._parallel.shard import apply_in_parallel
from moe_jax._promotion import with_standard_promotion
from moe_jax._quant.array import Matrix, QuantizedArray, checked_matrix, common_dtype, format_of
from moe_jax._quant.format import WeightFormat
from moe_jax._rule import DEFAULT_RULE, RoutingRule, check_rule


@with_standard_promotion
def route(
    logits: ArrayLike,
    top_k: int,
    rule: RoutingRule = DEFAULT_RULE,
    bias: ArrayLike | None = None,
    *,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Chooses each token's `top_k` experts, best first. Ties go to the lowest id; NaN ranks last.

    >>> ids, weights = route(jnp.log(jnp.array([[1.0, 6.0, 1.0, 2.0]])), top_k=2)
    >>> ids.tolist(), weights.round(2).tolist()
    ([[1, 3]], [[0.75, 0.25]])

    Args:
      logits: [..., E].
      top_k: How many distinct experts a token gets.
      rule: How logits become scores, and scores weights. Its `weight_input` plays no part here:
        pass that to `apply_experts`.
      bias: [E], added to the scores for the choice only. The weights do not see it.
      backend: "auto", "hopper", "triton", "xla" or "reference".

    Returns:
      int32 ids and float32 weights, both [..., top_k].
    """
    logits = _checks.floats("logits", logits).astype(jnp.float32)
    if logits.ndim == 0:
        raise ValueError("logits must have shape [..., E], but got a scalar.")
    *batch, experts = logits.shape
    _checks.count("E, the last axis of logits,", experts, most=_checks.MAX_EXPERTS)
    _checks.instance("rule", rule, RoutingRule)
    check_rule(rule, experts, top_k)
    _checks.rows("tokens × top_k", math.prod(batch) * int(top_k))
    if bias is not None:
        bias = _checks.float32s("bias", bias)
        _checks.shape("bias", bias, (experts,), "[E]")
    stages = BACKENDS[choose_routing_backend(backend, Problem(experts))]
    shape = (*batch, top_k)
    if logits.size == 0:
        return jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)

    def run(logits: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        ids, weights = stages.route(_as_rows(logits), bias, int(top_k), rule)
        return ids.reshape(shape), weights.reshape(shape)

    ids, weights = on_whole_arrays(run, logits, bias)
    return shard_like(ids, logits), shard_like(weights, logits)


def experts_problem(dtype: DTypeLike, experts: Experts) -> Problem:
    """What `apply_experts` asks of a back end, for an x of `dtype`."""
    matrices = {name: w for name in MATRICES if (w := getattr(experts, name)) is not None}
    return Problem(
        experts.num_experts,
        {"x": jnp.dtype(dtype).name} | _plain_dtypes(**matrices),
        {"hidden_size": experts.hidden_size, "intermediate_size": experts.intermediate_size},
        {name: _kernel_format(w) for name, w in matrices.items()},
    )


def _kernel_format(w: Matrix) -> WeightFormat | None:
    """XLA applies static input scales, so matrices may differ in those."""
    return (found := format_of(w)) and dataclasses.replace(found, input_scale=False)


def _plain_dtypes(**arrays: Matrix) -> dict[str, str]:
    return {name: a.dtype.name for name, a in arrays.items() if not isinstance(a, QuantizedArray)}


def apply_experts(
    x: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike | None,
    experts: Experts,
    activation: ActivationLike = "swiglu",
    weight_input: bool = False,
    backend: str = "auto",
    parallel: Parallel | None = None,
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
      activation: "swiglu", "geglu", "relu", "relu2", "gelu", "silu", "identity", or a
        `ClampedSwiGLU`.
      weight_input: Whether a weight multiplies the expert's input rather than its output.
      backend: "auto", "hopper", "triton", "xla" or "reference".
      parallel: How to spread the work over a mesh. Inside a `jax.shard_map`, the arrays are this
        device's shards, and the tokens are the same along the tensor axis.
    """
    return apply_and_count(x, ids, weights, experts, activation, weight_input, backend, parallel)[0]


@with_standard_promotion
def apply_and_count(
    x: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike | None,
    experts: Experts,
    activation: ActivationLike,
    weight_input: bool,
    backend: str,
    parallel: Parallel | None,
) -> tuple[jax.Array, jax.Array]:
    """`apply_experts`, and the number of pairs that were dropped."""
    layout = None if parallel is None else Layout.of(parallel)
    experts = checked_experts(experts, activation, layout.manual_shards if layout else None)
    x = _checks.floats("x", x)
    _checks.last_axis("x", x, experts.hidden_size * _hidden_shards(layout), "H")
    ids = _checks.ids("ids", ids, x)
    weights = None if weights is None else _checks.float32s("weights", weights)
    if weights is not None:
        _checks.shape("weights", weights, ids.shape, "ids.shape")
    _checks.flag("weight_input", weight_input)
    _checks.choice("backend", backend, BACKEND_NAMES)
    pipeline = Pipeline(resolve_activation(activation), bool(weight_input), backend)
    none_dropped = jnp.zeros((), jnp.int32)
    if ids.size == 0:
        choose_backend(backend, experts_problem(x.dtype, experts))
        return jnp.zeros_like(x), none_dropped

    if layout is not None:
        y, dropped = apply_in_parallel(layout, pipeline, Routed(x, ids, weights), experts)
        return shard_like(y, x, last_axis=True), dropped

    def run(routed: Routed, experts: Experts) -> jax.Array:
        return pipeline(jax.tree.map(_as_rows, routed), experts).reshape(x.shape)

    y = on_whole_arrays(run, Routed(x, ids, weights), experts)
    return shard_like(y, x, last_axis=True), none_dropped


def _hidden_shards(layout: Layout | None) -> int:
    return 1 if layout is None else layout.manual_shards("w_up")[1]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """`apply_experts` on one device, for checked rows."""

    activation: Activation
    weight_input: bool
    backend: str

    def __call__(self, routed: Routed, experts: Experts, live_share: float = 1.0) -> jax.Array:
        _checks.rows("rows × top_k", routed.ids.size)
        stages = BACKENDS[choose_backend(self.backend, experts_problem(routed.x.dtype, experts))]
        return stages.apply_experts(
            *routed, experts, self.activation, self.weight_input, live_share
        )


@with_standard_promotion
def grouped_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedArray,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    backend: str = "auto",
) -> jax.Array:
    """Multiplies consecutive groups of rows each by its own matrix, like `jax.lax.ragged_dot`.

    >>> rhs = jnp.array([[[2.0]], [[3.0]]])
    >>> grouped_matmul(jnp.ones((4, 1)), rhs, jnp.array([1, 2])).tolist()
    [[2.0], [3.0], [3.0], [0.0]]

    Args:
      lhs: [M, K].
      rhs: [G, K, N], maybe quantised.
      group_sizes: Integers [G]. Rows after the last group give zeros. A group is cut off at row
        M, and a negative size counts as zero.
      precision: For float32 operands, as in `jax.lax.dot`. Sums are always in float32.
      preferred_element_type: The result's dtype; by default the operands' common one.
      backend: "auto", "hopper", "triton", "xla" or "reference".
    """
    lhs, rhs = _checks.floats("lhs", lhs), checked_matrix("rhs", rhs)
    sizes = _checks.int32s("group_sizes", group_sizes)
    _checks.rank("lhs", lhs, 2, "[M, K]")
    _checks.rank("rhs", rhs, 3, "[G, K, N]")
    (rows, depth), (groups, _, columns) = lhs.shape, rhs.shape
    _checks.shape("rhs", rhs, (groups, depth, columns), "[G, lhs.shape[1], N]")
    _checks.shape("group_sizes", sizes, (groups,), "[G]")
    _checks.count("G, the number of groups,", groups, most=_checks.MAX_EXPERTS)
    _checks.rows("M, the number of rows,", rows)
    dtype = common_dtype(lhs, rhs) if preferred_element_type is None else preferred_element_type
    _checks.float_dtype("preferred_element_type", dtype)
    stages = BACKENDS[choose_backend(backend, _matmul_problem(lhs, rhs, jnp.dtype(dtype)))]

    def run(lhs: jax.Array, rhs: Matrix, sizes: jax.Array) -> jax.Array:
        return stages.grouped_matmul(lhs, rhs, _group_starts(sizes, rows), jnp.dtype(dtype))

    with _matmul_precision(precision):
        if 0 in (rows, depth, columns):
            return jnp.zeros((rows, columns), dtype)
        return shard_like(on_whole_arrays(run, lhs, rhs, sizes), lhs)


def _matmul_problem(lhs: jax.Array, rhs: Matrix, result: jnp.dtype) -> Problem:
    groups, depth, columns = rhs.shape
    # Not float16: the backward kernels round the result's gradient, which might leave its range.
    widens = lhs.dtype == jnp.bfloat16 and result == jnp.float32
    dtypes = _plain_dtypes(lhs=lhs, rhs=rhs) | ({} if widens else {"the result": result.name})
    return Problem(groups, dtypes, {"K": depth, "N": columns}, widens_result=widens)


def _as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(-1, array.shape[-1])


def _group_starts(sizes: jax.Array, rows: int) -> jax.Array:
    """[G + 1] offsets that rise and stay within `rows`, whatever `sizes` holds."""
    sizes = jnp.pad(sizes.clip(0, rows), (1, 0))
    return lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)


def _matmul_precision(
    precision: Any,
) -> contextlib.AbstractContextManager[None]:
    if precision is None:
        return contextlib.nullcontext()
    try:
        wanted = map(lax.Precision, precision if isinstance(precision, tuple) else [precision])
        return jax.default_matmul_precision(max(wanted, key=lambda p: p.value).name.lower())
    except (TypeError, ValueError) as error:
        raise ValueError(
            "precision must be None, a jax.lax.Precision, 'default', 'high', 'highest' or a pair, "
            f"but got {precision!r}."
        ) from error
