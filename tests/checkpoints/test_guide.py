"""The guide's examples run, and its tables are those of the code."""

import shutil

import pytest

from moe_jax._checkpoints.encodings.methods import METHODS
from moe_jax._checkpoints.families.table import FAMILIES, REFUSED
from tests.support.docs import run_examples

from .tables import PAGE, current_page
from .tiny import TINY, differing_tensors


def test_the_tables_are_current():
    text = PAGE.read_text(encoding="utf-8")
    assert text == current_page(), "Run `python -m tests.checkpoints.tables`."
    assert [name for name in (*FAMILIES, *REFUSED, *METHODS) if f"`{name}`" not in text] == []


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A tiny model, in a folder that has the name of the real one."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(TINY / "sharded", tmp_path / "ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.mark.slow
def test_fine_tuning_changes_only_the_experts_of_its_layer(source, tmp_path):
    run_examples("docs/finetuning.md")
    assert differing_tensors(tmp_path / "granite-merged", source) == [
        f"model.layers.1.block_sparse_moe.{side}_linear.weight" for side in ("input", "output")
    ]


@pytest.mark.slow
def test_the_examples_run(source, tmp_path):
    names = run_examples("docs/checkpoints.md")
    assert names["y"].shape == names["x"].shape
    assert differing_tensors(tmp_path / "granite-tuned", source) == [
        "model.layers.1.block_sparse_moe.output_linear.weight"
    ]
