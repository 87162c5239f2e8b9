"""The manual's pages, and their Markdown."""

from markdown_it import MarkdownIt

from support import CHECKOUT

GUIDES = CHECKOUT / "docs/guides"
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]


def tokens_of(text):
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def blocks_of(text):
    return [token for token in tokens_of(text) if token.type in ("fence", "code_block")]
