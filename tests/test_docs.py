"""The examples in the manual run."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/layer.md", "docs/quantization.md", "docs/training.md", "docs/parallel.md"],
)
def test_examples_run(page):
    text = (Path(__file__).parents[1] / page).read_text(encoding="utf-8")
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), namespace)
    assert namespace["y"].shape[-1] == namespace["x"].shape[-1]
