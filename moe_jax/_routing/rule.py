"""How router logits become a choice of experts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax._base import checks
from moe_jax._base.elementwise import check_elementwise, simplified
from moe_jax._base.indexing import pick


@dataclasses.dataclass(frozen=True)
class Score:
    """How a logit becomes a score, which must rise with it.

    Attributes:
      log: The logarithm of each score, so that scores which underflow can still be normalised.
      is_shared: Whether a token's scores are then divided by their sum over all the experts.
      in_kernel: A shorter form of `log` for the gating kernel, in simple operations.
    """

    log: Callable[[jax.Array], jax.Array]
    is_shared: bool = False
    in_kernel: Callable[[jax.Array], jax.Array] | None = None


def _log_sqrt_softplus(x: jax.Array) -> jax.Array:
    is_far = x < -20.0  # There softplus(x) is exp(x), which would go on to underflow.
    return 0.5 * jnp.where(is_far, x, jnp.log(jax.nn.softplus(jnp.where(is_far, 0.0, x))))


SCORES = {
    "softmax": Score(lambda x: x, is_shared=True),
    "sigmoid": Score(
        jax.nn.log_sigmoid,
        in_kernel=lambda x: jnp.minimum(x, 0.0) - jnp.log(1.0 + jnp.exp(-jnp.abs(x))),
    ),
    "sqrtsoftplus": Score(_log_sqrt_softplus),
}

type ScoreLike = str | Callable[[jax.Array], jax.Array]


def resolve_score(score: ScoreLike) -> Score:
    if callable(score):
        return _own_score(score)
    checks.choice("score", score, SCORES)
    return SCORES[score]


@functools.lru_cache
def _own_score(function: Callable[[jax.Array], jax.Array]) -> Score:
    check_elementwise("the score", function, 1)
    logits = np.linspace(-16, 16, 129, dtype=np.float32)
    with jax.core.eval_context():
        scores = np.asarray(function(jnp.asarray(logits)))
    falls = np.diff(scores, prepend=np.float32(0)) < -1e-6 * np.abs(scores)
    if (is_wrong := falls | ~np.isfinite(scores)).any():
        raise ValueError(
            "A score must be finite, never negative, and never fall as the logit rises, but "
            f"{function!r} gives {scores[is_wrong][0]} for {logits[is_wrong][0]}."
        )
    least = float(jnp.finfo(jnp.float32).tiny)  # The logarithm of zero would have no gradient.
    return Score(lambda x: jnp.log(jnp.maximum(function(x), least)))


@functools.lru_cache
def log_in_kernel(score: Score) -> Callable[[jax.Array], jax.Array]:
    if score.in_kernel:
        return score.in_kernel
    log = simplified("the score", score.log, 1)
    return lambda x: log(x)[0]


class _Unstated(int):
    """A default that acts as True, and that can still be told from a True that was given."""

    def __repr__(self) -> str:
        return "True"


_UNSTATED: Any = _Unstated(True)


@dataclasses.dataclass(frozen=True)
class RoutingRule:
    """A routing rule. The default is Mixtral's: softmax, top-k, then normalise.

    DeepSeek-V3's is `RoutingRule("sigmoid", num_groups=8, top_groups=4, scale=2.5)`, with a
    selection bias. Llama 4's is `RoutingRule("sigmoid", normalize=False, weight_input=True)`.

    Attributes:
      score: "softmax" over all experts; or of each logit, "sigmoid", "sqrtsoftplus" or your own
        element-wise function, which must be at least 0 and must not fall as the logit rises.
      normalize: Whether a token's k weights are rescaled to add up to one. With k = 1 it must be
        stated, as that makes every weight the same and leaves the router with no gradient.
      num_groups: How many equal groups of consecutive experts there are.
      top_groups: How many groups a token may choose from.
      scale: Multiplies the weights, after normalising.
      weight_input: Whether a weight multiplies the expert's input rather than its output.
      scores_per_group: A group is as good as the sum of this many of its best scores.
      bias_logits: Whether a selection bias is added to the logits rather than to the scores.
      margin: If set, each choice has a softmax of its own, over it and the experts not yet chosen
        whose logits differ from its logit by at most this share. This is SparseMixer without its
        sampling, and needs the score "softmax" and `normalize=False`.
    """

    score: ScoreLike = "softmax"
    normalize: bool = _UNSTATED
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    weight_input: bool = False
    scores_per_group: int = 2
    bias_logits: bool = False
    margin: float | None = None

    def __post_init__(self) -> None:
        resolve_score(self.score)
        if not isinstance(self.normalize, _Unstated):
            checks.flag("normalize", self.normalize)
        checks.count("num_groups", self.num_groups)
        checks.count("top_groups", self.top_groups, most=self.num_groups)
        checks.number("scale", self.scale)
        checks.flag("weight_input", self.weight_input)
        checks.count("scores_per_group", self.scores_per_group)
        checks.flag("bias_logits", self.bias_logits)
        if self.margin is not None:
            checks.number("margin", self.margin)
            if self.margin < 0 or self.score != "softmax" or self.normalize:
                raise ValueError(
                    "margin must be at least 0, with score='softmax' and normalize=False, but got "
                    f"{self.margin}, {self.score!r} and {self.normalize}."
                )


DEFAULT_RULE = RoutingRule()


def check_rule(rule: RoutingRule, num_experts: int, top_k: int) -> None:
    """Raises unless `rule` can choose `top_k` of `num_experts`."""
    checks.count("top_k", top_k, most=num_experts)
    group_size, remainder = divmod(num_experts, rule.num_groups)
    if remainder:
        raise ValueError(
            f"num_groups must divide the number of experts, {num_experts}, "
            f"but got {rule.num_groups}."
        )
    if top_k > rule.top_groups * group_size:
        raise ValueError(
            f"top_k is {top_k}, but top_groups={rule.top_groups} groups of {group_size} hold only "
            f"{rule.top_groups * group_size} experts. Lower top_k or raise top_groups."
        )
    if top_k == 1 and isinstance(rule.normalize, _Unstated):
        raise ValueError(
            "With top_k=1, state the routing rule's normalize. RoutingRule(normalize=False) weighs "
            "the expert by its score. RoutingRule(normalize=True) weighs it by a constant, so the "
            "router gets no gradient from the output."
        )


def log_scores(logits: jax.Array, rule: RoutingRule) -> jax.Array:
    score = resolve_score(rule.score)
    return jax.nn.log_softmax(score.log(logits)) if score.is_shared else score.log(logits)


def ranks_by_logit(rule: RoutingRule, has_bias: bool) -> bool:
    """Scores rank as their logits do, and logits do not saturate into ties."""
    return bool(rule.bias_logits) if has_bias else rule.top_groups == rule.num_groups


def weights_of(
    logits: jax.Array, ids: jax.Array, rule: RoutingRule, is_expert: jax.Array | None = None
) -> jax.Array:
    """Where `is_expert` is false, an id weighs nothing and is left out of the normalising."""
    if rule.margin is not None:
        chosen = _log_shares_among_rivals(logits, ids, rule.margin)
    else:
        chosen = pick(log_scores(logits, rule)[..., None, :], ids)
    weights = jax.nn.softmax(chosen, where=is_expert) if rule.normalize else jnp.exp(chosen)
    return rule.scale * (weights if is_expert is None else jnp.where(is_expert, weights, 0))


def _log_shares_among_rivals(logits: jax.Array, ids: jax.Array, margin: float) -> jax.Array:
    others, is_own = logits[..., None, :], ids[..., None] == jnp.arange(logits.shape[-1])
    own = pick(others, ids)[..., None]
    is_near = own - others <= margin * jnp.maximum(jnp.abs(others), own)
    counts = is_own | (is_near & (jnp.cumsum(is_own, -2) == 0))
    counts |= ~is_own.any(-1, keepdims=True)  # No expert: any finite value will do.
    return -jax.nn.logsumexp(others - own, axis=-1, where=counts)
