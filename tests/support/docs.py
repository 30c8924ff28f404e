import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_examples(page, **names):
    """Runs a page's Python blocks one after another, and returns the names that they leave."""
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), names)
    return names
