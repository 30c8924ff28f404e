"""Writes the tables in docs/checkpoints.md from the code.

JAX_PLATFORMS=cpu python -m tests.checkpoints.tables
"""

import collections
import re

from moe_jax._checkpoints.encodings.methods import METHODS
from moe_jax._checkpoints.families.table import FAMILIES, REFUSED
from tests.support.docs import ROOT

PAGE = ROOT / "docs/checkpoints.md"


def _table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _by_text(texts):
    """Model types with the same text share a row."""
    names = collections.defaultdict(list)
    for name, text in texts.items():
        names[text].append(f"`{name}`")
    return [(", ".join(own), text) for text, own in names.items()]


def _summary(family):
    return ", ".join(filter(None, (t.summary for t in (*family.traits, family.activation))))


def current_page():
    summaries = {name: _summary(family) for name, family in FAMILIES.items()}
    encodings = [
        (f"`{name}`", what, f"`{weight_format}`")
        for name, method in METHODS.items()
        for what, weight_format in method.takes.items()
    ]
    tables = {
        "families": _table(["`model_type`", "Its block"], _by_text(summaries)),
        "refused": _table(["`model_type`", "Why it is refused"], _by_text(REFUSED)),
        "encodings": _table(["`quant_method`", "What it holds", "Loads as"], encodings),
    }
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n{tables[match[2]]}\n{match[3]}",
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
