"""Errors of the binding, and the crossing of strings and results between C and Python."""

from __future__ import annotations

import os

from ._core import ffi, lib
from .tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any


class ShimError(Exception):
    """What is wrong, with the offending value, and optionally how to fix it."""

    def __init__(self, problem: str, hint: str | None = None) -> None:
        super().__init__(f"{problem} ({hint})" if hint else problem)
        self.problem = problem
        self.hint = hint

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.problem, self.hint), self.__dict__


class ParseError(ShimError, ValueError):
    """A size or a CU mask that does not parse."""


class RegionError(ShimError):
    """A grant or a ledger that is damaged, foreign or locked."""


class NewerRegionError(RegionError):
    """A grant or a ledger in the format of a later release."""


def to_c(text: str) -> bytes:
    """C would stop at a NUL and accept what came before it; no grammar here takes the stand-in."""
    return text.replace("\0", "?").encode(errors="replace")


def from_c(string: Any) -> str:
    raw: bytes = ffi.string(string)
    return raw.decode(errors="replace")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:80]}...")


def checked(result: int, action: str) -> int:
    """Raises OSError for an errno, and RegionError for a code of csrc/core."""
    if result >= 0:
        return result
    if result > lib.VGPU_ERROR_FOREIGN:
        raise OSError(-result, os.strerror(-result))
    kind = NewerRegionError if result == lib.VGPU_ERROR_NEWER else RegionError
    raise kind(f"cannot {action}: {from_c(lib.vgpu_error_text(result))}")
