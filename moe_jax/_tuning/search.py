"""A greedy walk from the heuristic's plan: the form, then the widths, then the other fields."""

import math
from collections.abc import Callable, Iterable, Sequence

from moe_jax._backends.plans import Job, Plan
from moe_jax._tuning.timer import Timing
from pallas_kernels.contract import Choices, Tactic

FAILED = Timing(math.inf, {})  # Of a plan that is wrong or cannot run.
_WORTH_A_CHANGE = 0.99  # Of a kernel's time. Less would only chase noise.
_TALL_ROWS = 128

# It is asked for a whole round at once, so that it can compile the plans side by side.
type Measure = Callable[[Sequence[Plan]], Iterable[Timing]]


def search(job: Job, tokens: int, measure: Measure) -> dict[Plan, float]:
    """The time of each plan that was tried, starting with the heuristic's."""
    timings: dict[Plan, Timing] = {}

    def run(plans: Sequence[Plan]) -> None:
        untried = [plan for plan in dict.fromkeys(plans) if plan not in timings]
        timings.update(zip(untried, measure(untried), strict=True))

    def kernel_time(plan: Plan, name: str) -> float:
        return timings[plan].by_kernel.get(f"moe_{name}", timings[plan].microseconds)

    def improve(plan: Plan, options: Callable[[Choices, Tactic], Iterable[Tactic]]) -> Plan:
        """Each kernel is timed by itself, so one trial changes every matmul that has an option."""
        others = {
            name: [t for t in options(job.matmuls[name], tactic) if t != tactic]
            for name, tactic in plan.tactics.items()
        }
        trials = [
            plan.replace({name: each[i] for name, each in others.items() if i < len(each)})
            for i in range(max(map(len, others.values())))
        ]
        run([plan, *trials])
        winners = {}
        for name in others:
            best = min([plan, *trials], key=lambda trial: kernel_time(trial, name))
            if kernel_time(best, name) < _WORTH_A_CHANGE * kernel_time(plan, name):
                winners[name] = best.tactics[name]
        return plan.replace(winners)

    rows = tokens * job.top_k
    plan, forms = job.heuristic(rows), job.matmuls["up"].forms
    place = forms.index(plan.form)
    # A token gives an expert one row, unless a rank has fewer experts than it has choices.
    most_rows = tokens * math.ceil(job.top_k / job.experts)
    end = place + (1 if plan.form.tile_rows >= most_rows else 2)
    near = forms[max(0, place - 1) : end]
    if plan.form.tile_rows >= _TALL_ROWS:  # Which of those is best depends on how loads fill them.
        near += [form for form in forms if form.tile_rows >= _TALL_ROWS]
    run([plan, *(job.heuristic(rows, form) for form in near)])
    plan = min(timings, key=lambda each: timings[each].microseconds)
    plan = improve(plan, lambda choices, t: (choices.tactic(t.form, w) for w in choices.widths))
    run([improve(plan, lambda choices, t: choices.variants(t.form, t.tile_columns))])
    return {plan: timing.microseconds for plan, timing in timings.items()}
