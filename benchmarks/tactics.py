"""Tactics as a user picks them: by index, "auto" or "all"."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import sweep
from benchmarks.result import NotSupportedError
from moe_jax._tuning.lookup import plan_for
from moe_jax._tuning.plan import Job, Plan
from moe_jax._tuning.tactics import Choices, Tactic

type Pick = int | str
AUTO: tuple[Pick, ...] = ("auto",)


def parse_picks(name: str, text: str) -> tuple[Pick, ...]:
    picks: list[Pick] = []
    for item in text.lower().replace(" ", "").split(","):
        word = "auto" if item == "-1" else item
        picks += [word] if word in ("auto", "all") else sweep.integers(name, word, least=0)
        sweep.require_size(len(picks))
    return tuple(dict.fromkeys(picks))


def describe(choices: Choices, tactic: Tactic) -> str:
    listed = choices.tactics
    return f"#{listed.index(tactic)} {tactic.label}" if tactic in listed else tactic.label


def describe_plan(job: Job, plan: Plan) -> str:
    return ", ".join(f"{n} {describe(job.matmuls[n], t)}" for n, t in plan.tactics.items())


def picked(choices: Choices, picks: Sequence[Pick]) -> list[Tactic | NotSupportedError | None]:
    """None stands for "auto"."""
    listed, found = choices.tactics, list[Tactic | NotSupportedError | None]()
    for pick in picks:
        if isinstance(pick, str):
            found += listed if pick == "all" else [None]
        else:
            missing = NotSupportedError(f"there is no tactic {pick}: the last is {len(listed) - 1}")
            found.append(listed[pick] if pick < len(listed) else missing)
    return list(dict.fromkeys(found))


def plans(
    job: Job, rows: int, picks: Mapping[str, Sequence[Pick]]
) -> Iterator[Plan | NotSupportedError]:
    """The cross product of each matmul's picks. "all" means all that go with the others."""
    options = [picked(job.matmuls[name], each) for name, each in picks.items()]
    sweep.require_size(math.prod(map(len, options)))
    automatic, has_all = plan_for(job, rows), any("all" in each for each in picks.values())
    for combination in itertools.product(*options):
        named = zip(picks, combination, strict=True)
        tactics = {n: t for n, t in named if not isinstance(t, NotSupportedError | None)}
        forms = {tactic.form for tactic in tactics.values()} or {automatic.form}
        if errors := [item for item in combination if isinstance(item, NotSupportedError)]:
            yield errors[0]
        elif len(forms) == 1:
            (form,) = forms
            yield (automatic if form == automatic.form else job.heuristic(rows, form)).replace(
                tactics
            )
        elif not has_all:
            labels = " and ".join(tactic.label for tactic in tactics.values())
            yield NotSupportedError(f"the matmuls share a sort, but {labels} differ in form")
