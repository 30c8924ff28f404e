"""The table in the wheel must keep up with the kernels' tactics."""

from unittest import mock

import pytest

from benchmarks import tune
from benchmarks._problems.standard import STANDARD
from moe_jax._backends.choice import BACKENDS
from moe_jax._tuning.lookup import BUCKETS, SHIPPED
from moe_jax._tuning.table import Table
from tests.support.targets import assume_h100


def job_of(layer):
    workload = layer.entry("").workload
    with assume_h100():
        return BACKENDS["hopper"].job(
            workload.abstract_experts, workload.top_k, workload.dtype, workload.is_training
        )


@pytest.fixture(scope="module")
def counts():
    """For each standard layer, the buckets that have an entry whose tactics are still listed."""
    table, jobs = Table.read(SHIPPED), {name: job_of(layer) for name, layer in STANDARD.items()}
    return {name: {n for n in BUCKETS if table.has(job, n)} for name, job in jobs.items()}


@pytest.mark.parametrize("name", STANDARD)
def test_covers_each_standard_layer(counts, name):
    assert counts[name] >= ({2048, 4096, 8192} if name.endswith("-train") else set(BUCKETS))


def test_the_command_that_renews_it_tunes_the_same_counts(counts):
    with mock.patch.object(tune.tuning, "run") as run:
        tune.main(["--standard"])
    assert {entry.name: set(entry.tokens) for entry in run.call_args.args[1]} == counts


def test_has_no_entry_that_cannot_be_used(counts):
    assert sum(map(len, counts.values())) == len(Table.read(SHIPPED).entries)
