"""examples/text, at a size that a CPU can train."""

import gzip

import numpy as np
import pytest

from tests.support.docs import ROOT
from tests.support.processes import launch, outputs_of

# In a process of its own, since other examples define flags with the same names.
SMALL_RUN = """
from absl import app
from examples.text import train
train.WIDTH, train.LAYERS, train.LENGTH = 128, 1, 32
app.run(train.main)
"""


@pytest.mark.slow
def test_it_learns_in_fp8_and_the_runs_can_be_compared(tmp_path):
    text, losses, higher, plot = (tmp_path / name for name in ("t.gz", "a.csv", "b.csv", "p.png"))
    text.write_bytes(gzip.compress((ROOT / "examples/granite/opticks.txt").read_bytes()))
    options = (
        f"--text={text}",
        f"--output={losses}",
        "--format=fp8_block",
        "--steps=12",
        "--batch=2",
    )
    outputs_of([launch("-c", SMALL_RUN, *options)])
    table = np.loadtxt(losses, delimiter=",", skiprows=1)
    assert table[0, 1] == pytest.approx(np.log(256), abs=1e-4)
    assert table[-1, 1] < table[0, 1] - 0.2

    np.savetxt(higher, table * [1, 1.01], delimiter=",", header="step,loss")
    command = launch("-m", "examples.text.compare", str(losses), str(higher), f"--plot={plot}")
    ((output, _),) = outputs_of([command])
    assert output.split()[-3::2] == ["b", "+1.00%"]
    assert plot.read_bytes().startswith(b"\x89PNG")
