"""Users' text, made safe to show."""

from __future__ import annotations

from collections.abc import Iterable


def plain(text: object) -> str:
    """Text made safe for one line of a terminal or a page: control characters are spelt out."""
    line = str(text)
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    """A hint that names the choice closest to a mistyped word, if any is close."""
    import difflib  # slow to import, and needed only after a mistake

    closest = difflib.get_close_matches(word.lower()[:100], list(choices), 1)
    return f"did you mean {closest[0]}?" if closest else None
