"""Names an option in a message as its reader wrote it: a keyword in Python, a flag on a command line."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_AS_FLAGS = ContextVar("as_flags", default=False)
_SINGULAR_FLAGS = {"limits": "limit"}


@contextlib.contextmanager
def named_as_flags() -> Iterator[None]:
    """Every command runs in this."""
    token = _AS_FLAGS.set(True)
    try:
        yield
    finally:
        _AS_FLAGS.reset(token)


def option(keyword: str, example: object = None) -> str:
    """`cu_mask` or `--cu-mask`; with an example, `cus=64` or `--cus 64`."""
    if not _AS_FLAGS.get():
        return keyword if example is None else f"{keyword}={example!r}"
    flag = "--" + _SINGULAR_FLAGS.get(keyword, keyword).replace("_", "-")
    return flag if example is None else f"{flag} {example}"
