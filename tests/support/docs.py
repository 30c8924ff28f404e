"""The manual's pages, and the code and links in them."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def code_blocks(page):
    """markdown-it's tokens: `info` is the language, `content` the code, and `map` the lines."""
    return [token for token in _tokens(page) if token.type in ("fence", "code_block")]


def blocks_in(page, language):
    return [block for block in code_blocks(page) if block.info == language]


def links_in(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]


def code_spans_in(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [child.content for child in inline if child.type == "code_inline"]


def anchors_in(page):
    tokens = _tokens(page)
    titles = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def run_examples(page, **names):
    """Runs a page's Python blocks one after another, and returns the names that they leave."""
    blocks = blocks_in(page, "python")
    assert blocks
    for block in blocks:
        padding = "\n" * (block.map[0] + 1)  # So that a traceback shows the page's own lines.
        exec(compile(padding + block.content, str(ROOT / page), "exec"), names)
    return names
