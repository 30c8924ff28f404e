"""How router logits become a choice of experts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from moe_jax._base import checks


@dataclasses.dataclass(frozen=True)
class Score:
    """How a logit becomes a score, which must rise with it.

    Attributes:
      log: The logarithm of each score, so that scores which underflow can still be normalised.
      is_shared: Whether a token's scores are then divided by their sum over all the experts.
      in_kernel: `log` in simple operations, for the gating kernel, if it has others.
    """

    log: Callable[[jax.Array], jax.Array]
    is_shared: bool = False
    in_kernel: Callable[[jax.Array], jax.Array] | None = None


SCORES = {
    "softmax": Score(lambda x: x, is_shared=True),
    "sigmoid": Score(
        jax.nn.log_sigmoid,
        in_kernel=lambda x: jnp.minimum(x, 0.0) - jnp.log(1.0 + jnp.exp(-jnp.abs(x))),
    ),
}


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
      score: "softmax" over all experts, or "sigmoid" of each logit.
      normalize: Whether a token's k weights are rescaled to add up to one. With k = 1 it must be
        stated, as that makes every weight the same and leaves the router with no gradient.
      num_groups: How many equal groups of consecutive experts there are.
      top_groups: How many groups a token may choose from. A group is as good as the sum of its
        two best scores.
      scale: Multiplies the weights, after normalising.
      weight_input: Whether a weight multiplies the expert's input rather than its output.
    """

    score: str = "softmax"
    normalize: bool = _UNSTATED
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    weight_input: bool = False

    def __post_init__(self) -> None:
        checks.choice("score", self.score, SCORES)
        if not isinstance(self.normalize, _Unstated):
            checks.flag("normalize", self.normalize)
        checks.count("num_groups", self.num_groups)
        checks.count("top_groups", self.top_groups, most=self.num_groups)
        checks.number("scale", self.scale)
        checks.flag("weight_input", self.weight_input)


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
    score = SCORES[rule.score]
    return jax.nn.log_softmax(score.log(logits)) if score.is_shared else score.log(logits)


def weights_of(logits: jax.Array, ids: jax.Array, rule: RoutingRule) -> jax.Array:
    # XLA would gather all devices' logits to look these up by index.
    is_chosen = ids[..., None] == jnp.arange(logits.shape[1])
    chosen = jnp.where(is_chosen, log_scores(logits, rule)[:, None], 0).sum(2)
    return rule.scale * (jax.nn.softmax(chosen) if rule.normalize else jnp.exp(chosen))
