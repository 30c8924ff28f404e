"""A tuning table that every release must follow, with each kind of key and of tactic."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import moe_jax
from moe_jax import WeightFormat
from moe_jax._backends.choice import BACKENDS
from moe_jax._tuning.lookup import VARIABLE, plan_for
from tests.support.compiler import spec
from tests.support.targets import assume_h100, needs_triton

TABLE = Path(__file__).with_name("tuning.json")
TOP_K = 2


class Tuned(NamedTuple):
    backend: str
    tokens: int
    weight_format: WeightFormat | None = None
    dtype: str = "bfloat16"
    is_training: bool = False
    is_gated: bool = True

    @property
    def job(self):
        up, down = (spec(8, *sizes, dtype=self.dtype) for sizes in [(4096, 2048), (2048, 4096)])
        experts = moe_jax.Experts(up if self.is_gated else None, up, down)
        if self.weight_format:
            experts = jax.eval_shape(lambda e: moe_jax.quantize(e, self.weight_format), experts)
        job_of = BACKENDS[self.backend].job
        return job_of(experts, TOP_K, jnp.dtype(self.dtype), self.is_training)


LAYERS = [  # In the order of the entries.
    Tuned("hopper", 1),
    Tuned("hopper", 100, dtype="float16", is_gated=False),
    Tuned("hopper", 8192, is_training=True),
    Tuned("hopper", 512, WeightFormat("fp8_block")),
    Tuned("hopper", 32, WeightFormat("int4")),
    Tuned("hopper", 32, WeightFormat("int4", None, zero_point=True)),
    Tuned("triton", 32),
    Tuned("triton", 32, WeightFormat("mxfp4"), "float32"),
    Tuned("triton", 8192, dtype="float32", is_training=True),
]
CASES = [
    pytest.param(layer, entry, marks=[needs_triton] * (layer.backend == "triton"))
    for layer, entry in zip(LAYERS, json.loads(TABLE.read_text())["entries"], strict=True)
]


@pytest.mark.parametrize(("layer", "entry"), CASES)
def test_a_layer_gets_its_stored_tactics(layer, entry, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(TABLE))
    with assume_h100():
        plan = plan_for(layer.job, layer.tokens * TOP_K)
    assert plan.tactics.keys() == entry["tactics"].keys()
    for name, fields in entry["tactics"].items():
        assert fields.items() <= dataclasses.asdict(plan.tactics[name]).items()
