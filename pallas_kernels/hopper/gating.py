"""Scores and top-k in one launch. Each warp routes one token, with the experts over its lanes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.contract import Elementwise, Ref, round_up
from pallas_kernels.hopper import ptx
from pallas_kernels.hopper.common import bits_of, from_bits, full
from pallas_kernels.hopper.launch import launch

_WARPS, _LANES = 4, 32
_ROW_PER_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((_WARPS, _LANES), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
# Candidates are at least `_WORST`, so one that is ruled out never wins, even against a NaN.
_WORST = float(jnp.finfo(jnp.float32).min)
_RULED_OUT = float("-inf")
_LEAST = -(2**31)  # Below every rank, since -0.0 ranks as 0.0.


@functools.partial(
    jax.jit,
    static_argnames=(
        *("top_k", "log", "is_shared", "by_logit", "normalize"),
        *("num_groups", "top_groups", "scores_per_group", "scale"),
    ),
)
def top_k_gating(
    logits: jax.Array,
    bias: jax.Array | None,
    given: jax.Array | None = None,
    *,
    top_k: int,
    log: Elementwise,
    is_shared: bool,
    by_logit: bool,
    normalize: bool,
    num_groups: int,
    top_groups: int,
    scores_per_group: int,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """Returns int32 ids and float32 weights [T, k] for float32 `logits` [T, E] and `bias` [E].

    `logits` may also be [T, terms, E], for the kernel to add up, which saves XLA a launch.

    `log` gives the logarithms of the scores, which with `is_shared` are then made to add up to one.
    Experts rank by score, or `by_logit`, plus the bias. Ids come best first, and ties go to the
    lowest id. `given` ids [T, k] are weighed in place of a choice, and -1 weighs nothing.
    """
    tokens, *terms, experts = logits.shape
    width, slots = round_up(experts, _LANES), round_up(top_k, _LANES)
    is_grouped = top_groups < num_groups

    def body(inputs: tuple[Ref, Ref, Ref], outputs: tuple[Ref, Ref]) -> None:
        (logits_gmem, bias_gmem, given_gmem), (ids_gmem, weights_gmem) = inputs, outputs
        first_token, expert = lax.axis_index("block") * _WARPS, _iota(width, axis=1)
        token = first_token + _iota(width, axis=0)
        where = first_token + _iota(slots, axis=0), _iota(slots, axis=1)
        places = [(token, *map(jnp.int32, term), expert) for term in np.ndindex(*terms)]
        logit = functools.reduce(
            jnp.add, [ptx.take(logits_gmem, *at, layout=_ROW_PER_WARP) for at in places]
        )
        log_score = jnp.where(expert < experts, log(logit), _RULED_OUT)
        log_score = _log_softmax(log_score) if is_shared else log_score

        merit = logit if by_logit else jnp.exp(log_score)
        if bias is not None:
            merit += ptx.take(bias_gmem, expert, layout=_ROW_PER_WARP)
        merit = jnp.where(expert < experts, _at_least_worst(merit), _RULED_OUT)
        if is_grouped:
            size = experts // num_groups
            merit = _keep_best_groups(merit, size, num_groups, top_groups, scores_per_group)

        ids = None if given_gmem is None else ptx.take(given_gmem, *where, layout=_ROW_PER_WARP)
        ids, log_weights = _pick(merit, log_score, top_k, slots, ids)
        if given_gmem is not None:
            log_weights = jnp.where(ids >= 0, log_weights, _RULED_OUT)
        weights = jnp.exp(_log_softmax(log_weights) if normalize else log_weights) * scale
        if given_gmem is not None:
            weights = jnp.where(ids >= 0, weights, 0)
        ptx.put(ids_gmem, *where, values=ids, layout=_ROW_PER_WARP)
        ptx.put(weights_gmem, *where, values=weights, layout=_ROW_PER_WARP)

    outputs = tuple(jax.ShapeDtypeStruct((tokens, top_k), t) for t in (jnp.int32, jnp.float32))
    blocks = pl.cdiv(tokens, _WARPS)
    return launch(body, (logits, bias, given), name="moe_gating", outputs=outputs, blocks=blocks)


def _iota(width: int, axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (_WARPS, width), axis, layout=_ROW_PER_WARP)


def _filled(width: int, value: jax.Array) -> jax.Array:
    return full((_WARPS, width), value, _ROW_PER_WARP)


def _spread(per_token: jax.Array, width: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_token, (_WARPS, width), (0,)), _ROW_PER_WARP)


def _in_order(bits: jax.Array) -> jax.Array:
    """From a float's sign and magnitude to an integer that ranks as it does, or back."""
    return jnp.where(bits < 0, _LEAST - bits, bits)


def _rank(x: jax.Array) -> jax.Array:
    """A warp reduces integers in one instruction, and floats in five rounds."""
    return _in_order(bits_of(x))


def _max(x: jax.Array) -> jax.Array:
    return from_bits(_in_order(_rank(x).max(1)))


def _log_softmax(x: jax.Array) -> jax.Array:
    x -= _spread(_max(x), x.shape[1])
    return x - _spread(jnp.log(jnp.exp(x).sum(1)), x.shape[1])


def _at_least_worst(x: jax.Array) -> jax.Array:
    return jnp.where(x > _WORST, x, _WORST)


def _argmax(rank: jax.Array) -> jax.Array:
    width = rank.shape[1]
    # The least index, by way of `max`: Mosaic has no single instruction for `min`.
    return -jnp.where(rank == _spread(rank.max(1), width), -_iota(width, axis=1), -width).max(1)


def _keep_best_groups(merit: jax.Array, size: int, groups: int, keep: int, best: int) -> jax.Array:
    """Rules out the experts outside the `keep` groups whose `best` highest add up to most."""
    width = merit.shape[1]
    expert = _iota(width, axis=1)
    group = lax.div(expert, jnp.int32(size))

    def rate_group(g: jax.Array, group_merit: jax.Array) -> jax.Array:
        members = jnp.where(group == g, merit, _RULED_OUT)
        total = _max(members)
        for _ in range(min(best, size) - 1):
            is_best = expert == _spread(_argmax(_rank(members)), width)
            members = jnp.where(is_best, _RULED_OUT, members)
            total += _max(members)
        return jnp.where(group == g, _at_least_worst(_spread(total, width)), group_merit)

    def keep_group(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        group_merit, kept = state
        wins = group == lax.div(_spread(_argmax(_rank(group_merit)), width), jnp.int32(size))
        return jnp.where(wins, _RULED_OUT, group_merit), jnp.where(wins, merit, kept)

    nobody = _filled(width, jnp.float32(_RULED_OUT))
    group_merit = lax.fori_loop(0, groups, rate_group, nobody)
    return lax.fori_loop(0, keep, keep_group, (group_merit, nobody))[1]


def _pick(
    merit: jax.Array, log_score: jax.Array, top_k: int, slots: int, given: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The ids and log scores of the `top_k` best or given, in the first of `slots` columns."""
    width = merit.shape[1]
    expert, slot = _iota(width, axis=1), _iota(slots, axis=1)

    def pick_next(j: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        rank, ids, log_weights = state
        winner = _argmax(rank) if given is None else jnp.where(slot == j, given, 0).sum(1)
        wins = expert == _spread(winner, width)
        # The only term of this sum is the winner's.
        log_weight = from_bits(jnp.where(wins, bits_of(log_score), 0).sum(1))
        return (
            jnp.where(~wins, rank, _LEAST),  # With the scalar first, Mosaic makes it unsigned.
            jnp.where(slot == j, _spread(winner, slots), ids),
            jnp.where(slot == j, _spread(log_weight, slots), log_weights),
        )

    empty = _filled(slots, jnp.int32(0)), _filled(slots, jnp.float32(_RULED_OUT))
    _, ids, log_weights = lax.fori_loop(0, top_k, pick_next, (_rank(merit), *empty))
    return ids, log_weights
