"""Users' text, made safe to show."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def plain(text: object) -> str:
    """Text made safe for one line of a terminal or a page: control characters are spelt out."""
    line = str(text)
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def list_names(names: Sequence[object], most: int = 10) -> str:
    return ", ".join(map(str, names[:most])) + ", ..." * (len(names) > most)


def closest(word: str, choices: Iterable[str], likeness: float = 0.6) -> str | None:
    """The choice that a mistyped word is most like, if any is like enough."""
    import difflib  # slow to import, and needed only after a mistake

    return next(iter(difflib.get_close_matches(word.lower()[:100], list(choices), 1, likeness)), None)


def did_you_mean(word: str, choices: Iterable[str], likeness: float = 0.6) -> str | None:
    choice = closest(word, choices, likeness)
    return f"did you mean {choice}?" if choice else None
