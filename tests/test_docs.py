"""The examples in the manual run. Those that need a checkpoint or a tuner are tested with these."""

import re

import pytest

from tests.support.docs import ROOT, run_examples


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/layer.md", "docs/quantization.md", "docs/training.md", "docs/parallel.md"],
)
def test_examples_run(page):
    names = run_examples(page)
    assert names["y"].shape[-1] == names["x"].shape[-1]


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)
