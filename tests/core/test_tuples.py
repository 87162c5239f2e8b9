"""Our NamedTuple behaves as typing's, which is the one that mypy checks the code against."""

import copy
import inspect
import pickle
import typing

import pytest

from vgpu_shim import tuples


class Ours(tuples.NamedTuple):
    index: int
    name: str = "none"
    parts: tuple = ()

    @property
    def twice(self):
        return 2 * self.index


class Theirs(typing.NamedTuple):
    index: int
    name: str = "none"
    parts: tuple = ()

    @property
    def twice(self):
        return 2 * self.index


@pytest.mark.parametrize(
    "use",
    [
        "T(1), T(1, 'a'), T(1, 'a', (2,)), T(1, parts=(2,)), T(name='a', index=1), T._make([1, 'a', ()])",
        "T(1).index, T(1).name, T(4).twice, T(1) == (1, 'none', ()), hash(T(1)), T(1) < T(2)",
        "T(1)._replace(name='b'), T(1)._replace(), T(1)._asdict()",
        "T._fields, T._field_defaults, T.__match_args__",
        "pickle.loads(pickle.dumps(T(1, 'a'))), copy.deepcopy(T(1, parts=([],)))",
        "[(one.name, one.default) for one in inspect.signature(T).parameters.values()]",
        "type('Child', (T,), {})(1)._replace(name='a')",
    ],
)
def test_both_give_the_same(use):
    names = {"pickle": pickle, "copy": copy, "inspect": inspect}
    ours, theirs = (repr(eval(use, {**names, "T": kind})) for kind in (Ours, Theirs))
    assert ours.replace("Ours", "Theirs") == theirs


@pytest.mark.parametrize("kind", [Ours, Theirs])
@pytest.mark.parametrize(
    "mistake",
    [
        "T()",
        "T(1, 2, 3, 4)",
        "T(1, index=1)",
        "T(1, size=2)",
        "T(1)._replace(size=2)",
        "setattr(T(1), 'name', 2)",
    ],
)
def test_both_refuse_the_same(kind, mistake):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        eval(mistake, {"T": kind})
