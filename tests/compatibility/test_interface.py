"""All that any release offered is still there. Additions pass; a removal or a change fails."""

import inspect
from pathlib import Path

import pytest

import vgpu
import vgpu_shim
from compatibility.install import RELEASED, Install
from compatibility.interface import TOPICS, helm_facts, python_facts, variable_facts
from support import CHECKOUT
from support.client import GIB
from vgpu.simulator import open_machine

pytestmark = pytest.mark.driver_only


def released(topic):
    return (RELEASED / f"{topic}.txt").read_text().splitlines()


def assert_kept(topic, facts):
    lost = sorted(set(released(topic)) - set(facts))
    assert not lost, "\n".join(["no longer true:", *lost])


def parameters(fact):
    return list(inspect.signature(eval(f"lambda {fact.partition('(')[2][:-1]}: None")).parameters.values())


def serves_old_callers(old_fact, new_fact):
    old, new = parameters(old_fact), {parameter.name: parameter for parameter in parameters(new_fact)}
    for position, before in enumerate(old):
        after = new.get(before.name)
        if after is None or before.default not in (before.empty, after.default):
            return False
        if before.kind in (before.KEYWORD_ONLY, before.VAR_KEYWORD):
            if after.kind != before.kind and after.kind != after.POSITIONAL_OR_KEYWORD:
                return False
        elif after.kind != before.kind or list(new).index(before.name) != position:
            return False
    added = [after for name, after in new.items() if name not in {before.name for before in old}]
    return all(p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in added)


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("f(a, b=1, *, c=None)", True),
        ("f(a=0, b=1, d=2, *, e=3, c=None, **more)", True),
        ("f(a, b=1)", False),
        ("f(a, b=2, *, c=None)", False),
        ("f(a, b, *, c=None)", False),
        ("f(a, d=2, b=1, *, c=None)", False),
        ("f(a, *, b=1, c=None)", False),
        ("f(a, /, b=1, *, c=None)", False),
        ("f(a, b=1, *, c=None, d)", False),
    ],
)
def test_a_signature_may_only_grow(new, is_compatible):
    assert serves_old_callers("f(a, b=1, *, c=None)", new) == is_compatible


def test_python_names_signatures_and_field_order(bench):
    facts = python_facts(Install(bench))
    signatures = {fact.partition("(")[0]: fact for fact in facts if fact.endswith(")")}
    for old in released("python"):
        new = signatures.get(old.partition("(")[0])
        # Only vgpu makes the simulator's books, so a new field of theirs needs no default.
        has_grown = new and old.startswith("vgpu.simulator.books.") and new.startswith(f"{old[:-1]}, ")
        if new and (has_grown or serves_old_callers(old, new)):
            facts.append(old)
    assert_kept("python", facts)


def test_attributes_that_only_an_instance_has(tmp_path):
    error = vgpu.NoRoomError("no room", "wait", True)
    assert (error.problem, error.hint, error.waiting_helps) == ("no room", "wait", True)
    assert str(error) == "no room (wait)"
    machine = open_machine("mi300x@16G", tmp_path)
    assert machine.sysroot.parent == machine.folder == tmp_path / machine.name
    assert open_machine(machine.spec, tmp_path).books().gpus[0].total_bytes == 16 * GIB


@pytest.mark.parametrize("topic", TOPICS)
@pytest.mark.slow
def test_commands(make_bench, topic):
    spec, facts = TOPICS[topic]
    assert_kept(topic, facts(Install(make_bench(spec))))


def test_variables():
    assert_kept("variables", variable_facts(*(Path(module.__file__).parent for module in (vgpu, vgpu_shim))))


def test_helm_chart():
    assert_kept("helm", helm_facts(CHECKOUT / "deploy/helm/vgpu"))
