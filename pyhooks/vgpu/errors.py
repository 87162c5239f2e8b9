"""The error that every expected failure derives from."""

from __future__ import annotations


class VgpuError(Exception):
    """What failed, with the offending value, and optionally how to fix it."""

    def __init__(self, problem: str, hint: str | None = None) -> None:
        super().__init__(f"{problem} ({hint})" if hint else problem)
        self.problem = problem
        self.hint = hint

    def __reduce__(self) -> tuple[object, ...]:
        # The default would call the class with the finished message, which subclasses do not take.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class NoRoomError(VgpuError):
    """A request does not fit. `waiting_helps` says whether it would once other slices end."""

    def __init__(self, problem: str, hint: str | None = None, waiting_helps: bool = False) -> None:
        super().__init__(problem, hint)
        self.waiting_helps = waiting_helps
