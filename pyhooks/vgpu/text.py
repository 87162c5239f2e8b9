"""Users' text, made safe to show."""

from __future__ import annotations


def plain(text: object) -> str:
    """Text made safe for one line of a terminal or a page: control characters are spelt out."""
    line = str(text)
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
