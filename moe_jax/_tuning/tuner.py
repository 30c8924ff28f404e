"""Tunes a layer bucket by bucket, and stores each as it ends."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax._backends.choice import choose_tunable_backend
from moe_jax._backends.problem import experts_problem
from moe_jax._base import checks
from moe_jax._base.context import with_standard_promotion
from moe_jax._experts.activations import ActivationLike, resolve_activation
from moe_jax._experts.weights import Experts, checked_experts
from moe_jax._quant.array import QuantizedArray
from moe_jax._tuning import lookup
from moe_jax._tuning.bench import Bench, OutOfTimeError
from moe_jax._tuning.bucket import Bucket, Outcome
from moe_jax._tuning.table import entry_for, merge

# Powers of two go first, in case the budget runs out.
DEFAULT_TOKENS = tuple(sorted(lookup.BUCKETS, key=lambda tokens: tokens.bit_count() > 1))


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@with_standard_promotion
def tune(
    experts: Experts,
    top_k: int,
    *,
    activation: ActivationLike = "swiglu",
    dtype: DTypeLike | None = None,
    tokens: Iterable[int] = DEFAULT_TOKENS,
    train: bool = False,
    backend: str = "auto",
    table: str | os.PathLike[str] | None = None,
    budget_seconds: float = 300.0,
    progress: Callable[[str], None] = _to_stderr,
    on_outcome: Callable[[Outcome], None] | None = None,
    while_timing: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> list[Outcome]:
    """Finds the fastest tactics for these experts on this GPU, stores them, and starts using them.

    Counts that the table already has are left alone, so a second call goes on where one stopped.

    Args:
      experts: As one device holds them, such as `layer.experts`.
      top_k: Experts per token.
      activation: As in `apply_experts`.
      dtype: Of the tokens. By default the weights', or bfloat16 if those are quantised.
      tokens: The token counts. By default, every bucket.
      train: Whether to tune the forward and backward passes of training, rather than inference.
      backend: "hopper" or "triton". By default, the one that a call would take.
      table: The file to add to. By default, the one that is read automatically.
      budget_seconds: After this long, nothing more starts, and the bucket in hand is dropped.
      progress: Is given a line of text for each count.
      on_outcome: Is given each outcome as soon as it is stored, in place of its line of progress.
      while_timing: Makes a context for each round of timing, which can pause other work.

    Returns:
      The outcomes of the counts that this call finished.
    """
    checks.number("budget_seconds", budget_seconds, allow_infinite=True)
    deadline = time.monotonic() + budget_seconds
    if not isinstance(tokens, Iterable):
        raise TypeError(f"tokens must be a list of counts, such as [32], but got {tokens!r}.")
    experts, counts = checked_experts(experts, activation), list(dict.fromkeys(tokens))
    is_quantized = isinstance(experts.w_up, QuantizedArray)
    if dtype is None:
        dtype = jnp.bfloat16 if is_quantized else jnp.result_type(experts.w_up)
    checks.float_dtype("dtype", dtype)
    checks.count("top_k", top_k)
    checks.flag("train", train)
    for count in counts:
        checks.count("Each of tokens", count)
        checks.rows("tokens × top_k", count * top_k)
    chosen = choose_tunable_backend(backend, experts_problem(dtype, experts))
    if jax.process_count() > 1 or any(len(a.devices()) > 1 for a in jax.tree.leaves(experts)):
        raise ValueError("Tune in one process, with one device's share of the experts.")

    job = chosen.job(experts, int(top_k), dtype, bool(train))
    bench = Bench(
        job, experts, resolve_activation(activation), jnp.dtype(dtype), deadline, while_timing
    )
    path = lookup.default_path() if table is None else Path(table).expanduser()
    stored, outcomes = merge(path), list[Outcome]()  # A file that cannot be written is refused now.
    for index, count in enumerate(map(int, counts)):
        heading = f"[{index + 1}/{len(counts)}] {count} tokens:"
        if stored.has(job, count):
            progress(f"{heading} already in {path}")
            continue
        try:
            plan, outcome = Bucket(bench, count).tune()
        except OutOfTimeError:
            advice = "to go on from here" if outcomes else "with a larger budget"
            progress(f"{heading} out of time. Tune again {advice}.")
            break
        before = outcome.heuristic_microseconds
        notes = {
            "microseconds": round(outcome.microseconds, 2),
            "heuristic_microseconds": round(before, 2) if math.isfinite(before) else None,
        }
        stored = merge(path, entry_for(job, count, plan, **notes))
        outcomes.append(outcome)
        if on_outcome is None:
            progress(
                f"{heading} {before:,.1f} to {outcome.microseconds:,.1f} µs, {outcome.tactics}"
            )
        else:
            on_outcome(outcome)
    lookup.use_table(path)
    return outcomes
