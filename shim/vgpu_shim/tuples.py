"""typing.NamedTuple for the modules that `vgpu-run` loads, which define forty of them at every start.

typing compiles a constructor for each class, and that took a sixth of the start. These share one constructor.
Type checkers see typing's class, so tests/core/test_tuples.py holds the two to the same behaviour.
"""

from __future__ import annotations

from operator import itemgetter

TYPE_CHECKING = False
"""Type checkers take this name for true wherever it comes from, and importing typing is slow too."""

if TYPE_CHECKING:
    from typing import NamedTuple as NamedTuple
else:

    class _Signature:
        """For help() and inspect, which would show the shared constructor's."""

        def __get__(self, instance, owner):
            from inspect import Parameter, Signature

            kind, defaults = Parameter.POSITIONAL_OR_KEYWORD, owner._field_defaults
            return Signature(
                [Parameter(name, kind, default=defaults.get(name, Parameter.empty)) for name in owner._fields]
            )

    class NamedTuple(tuple):
        __signature__ = _Signature()

        def __init_subclass__(cls):
            if NamedTuple in cls.__bases__:
                cls._fields = cls.__match_args__ = tuple(cls.__annotations__)
                cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
                for position, name in enumerate(cls._fields):
                    setattr(cls, name, property(itemgetter(position)))

        def __new__(cls, /, *values, **named):
            if named or len(values) != len(cls._fields):
                rest, defaults = cls._fields[len(values) :], cls._field_defaults
                try:
                    values += tuple([named.pop(name) if name in named else defaults[name] for name in rest])
                except KeyError as error:
                    raise TypeError(f"{cls.__name__}() lacks the argument {error}") from None
                if named or len(values) != len(cls._fields):
                    raise TypeError(f"{cls.__name__}() takes only {', '.join(cls._fields)}, each once")
            return tuple.__new__(cls, values)

        @classmethod
        def _make(cls, values):
            return cls(*values)

        def _replace(self, /, **changes):
            changed = tuple.__new__(type(self), map(changes.pop, self._fields, self))
            if changes:
                raise TypeError(f"{type(self).__name__} has no field {', '.join(changes)}")
            return changed

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
            return f"{type(self).__name__}({fields})"
