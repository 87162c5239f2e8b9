"""Prints the public Python names of the vgpu that this interpreter has, one fact a line."""

import inspect
import os

import vgpu
import vgpu.simulator
import vgpu.simulator.books
import vgpu_shim

# Only vgpu makes these, so their constructors are private.
HANDLES = ("Slice", "Machine")
BOOKS = ("Allocation", "Books", "GpuBooks", "ProcessBooks", "Queue")


def signature(function):
    """Without annotations, and with defaults that can be evaluated."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace(repr(os.environ), "'os.environ'")


def class_facts(name, kind):
    for base in kind.__mro__[1:-1]:
        if not base.__name__.startswith(("_", "NamedTuple")):
            yield f"{name} is a {base.__name__}"
    if kind.__name__ not in HANDLES:
        yield f"{name}{signature(kind if issubclass(kind, tuple) else kind.__init__)}"
    for member in dir(kind):
        value = getattr(kind, member)
        if member.startswith("_") and member not in ("__enter__", "__exit__"):
            continue
        if inspect.isfunction(value):
            yield f"{name}.{member}{signature(value)}"
        elif isinstance(value, property) and member not in getattr(kind, "_fields", ()):
            yield f"{name}.{member} is a property"


def facts():
    exports = [(module, module.__all__) for module in (vgpu, vgpu.simulator, vgpu_shim)]
    for module, members in [*exports, (vgpu.simulator.books, BOOKS)]:
        for member in members:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            if inspect.isclass(value):
                yield from class_facts(name, value)
            elif inspect.isfunction(value):
                yield f"{name}{signature(value)}"
            elif isinstance(value, str):
                yield f"{name} is {value!r}"
            else:
                yield f"{name} exists"


if __name__ == "__main__":
    print(*facts(), sep="\n")
