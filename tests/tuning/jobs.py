"""A job on an H100, and plans for it that the heuristic would not choose."""

from moe_jax._backends.plans import Job
from moe_jax._tuning.table import entry_for
from pallas_kernels.contract import DENSE
from pallas_kernels.hopper import HopperChoices
from tests.support.targets import H100

_KEY = "hopper", "NVIDIA H100 80GB HBM3", "bfloat16", 64, 8, 2048, 1024, 2, False
JOB = Job(*_KEY, H100, DENSE, HopperChoices)


def plan_with(form_index, job=JOB):
    plan = job.heuristic(1, job.matmuls["up"].forms[form_index])
    variants = job.matmuls["up"].variants(plan.form, plan.up.tile_columns)
    return plan.replace({"up": next(t for t in variants if t.stages != plan.up.stages)})


def entry(tokens, form_index=2, job=JOB):
    return entry_for(job, tokens, plan_with(form_index, job))
