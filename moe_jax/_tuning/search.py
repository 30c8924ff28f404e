"""A greedy walk from the heuristic's plan: the form, then the widths, then the other fields."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from moe_jax._tuning.plan import Job, Plan
from pallas_kernels import Choices, Tactic

# Gives each plan's time, or infinity if it is wrong or cannot run. It is asked for a whole round
# at once, so that it can compile them side by side.
type Measure = Callable[[Sequence[Plan]], Iterable[float]]


def search(job: Job, rows: int, measure: Measure) -> dict[Plan, float]:
    """The time of each plan that was tried, starting with the heuristic's."""
    times: dict[Plan, float] = {}

    def fastest(plans: Sequence[Plan]) -> Plan:
        untried = [plan for plan in dict.fromkeys(plans) if plan not in times]
        times.update(zip(untried, measure(untried), strict=True))
        return min(plans, key=times.__getitem__)

    def improve(plan: Plan, options: Callable[[Choices, Tactic], Iterable[Tactic]]) -> Plan:
        """Changes one matmul at a time, and then all at once to what was best for each."""
        changes: Mapping[str, list[Plan]] = {
            name: [plan.replace({name: t}) for t in options(choices, plan.tactics[name])]
            for name, choices in job.matmuls.items()
        }
        best_single = fastest([plan, *(each for plans in changes.values() for each in plans)])
        winners = {name: fastest([plan, *plans]).tactics[name] for name, plans in changes.items()}
        return fastest([best_single, plan.replace(winners)])

    plan, forms = job.heuristic(rows), job.matmuls["up"].forms
    place = forms.index(plan.form)
    plan = fastest([plan, *(job.heuristic(rows, f) for f in forms[max(0, place - 1) : place + 2])])
    plan = improve(plan, lambda choices, t: (choices.tactic(t.form, w) for w in choices.widths))
    improve(plan, lambda choices, t: choices.variants(t.form, t.tile_columns))
    return times
