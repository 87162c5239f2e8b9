"""`vgpu plan` on ResourceClaims and their templates."""

import json
import re

import pytest
import yaml

from dra.manifests import DRIVER, claim, opaque, own, request, shared, template, user
from placement.machines import Machine
from support import CHECKOUT
from vgpu.base.units import format_cu_list
from vgpu.cli.main import main
from vgpu.errors import VgpuError
from vgpu.kubernetes.plan.manifests import read_manifest
from vgpu.kubernetes.plan.plan import make_plan

APART = [{"distinctAttribute": f"{DRIVER}/uuid"}]


@pytest.fixture
def plan(tmp_path):
    """Each object is in a file of its own."""

    def plan(*objects, models=("mi300x", "mi300x")):
        files = [tmp_path / f"{number}.json" for number in range(len(objects))]
        for file, content in zip(files, objects, strict=True):
            file.write_text(json.dumps(content))
        manifest, machine = read_manifest(*map(str, files)), Machine(*models)
        outcomes = make_plan(manifest.workloads, machine.gpus, [], machine.policy).outcomes
        return outcomes, "\n".join(manifest.notes)

    return plan


def pods(*containers, claims, replicas=1, name="w"):
    pod = {"spec": {"containers": containers, "resourceClaims": claims}}
    return {"kind": "Deployment", "metadata": {"name": name}, "spec": {"replicas": replicas, "template": pod}}


def one_user(source):
    return pods(user("app", "c"), claims=own(c=source["metadata"]["name"])), source


def shares(outcome):
    return [
        (one.gpu.index, one.memory_bytes >> 20, format_cu_list(one.cu_mask)) for one in outcome.allocations
    ]


def test_each_pod_has_a_claim_of_a_template_and_all_share_a_named_one(plan):
    outcomes, notes = plan(
        pods(user("a", "team"), user("b", "team"), claims=shared("team"), replicas=2, name="team"),
        pods(user("app", "gpu"), claims=own(gpu="quarter"), replicas=9),
        template("quarter", request(memory="47.75Gi", cus=76)),
        claim("team", request(memory="0.1Gi", cus=76)),
    )
    assert [shares(outcome) for outcome in outcomes[:4]] == [[(0, 103, "0-75")]] * 4
    assert outcomes[3].notes == ["it shares this slice with Deployment/team#1/a"]
    assert [shares(outcome)[0][0] for outcome in outcomes[4:11]] == [0, 0, 0, 1, 1, 1, 1]
    assert (outcomes[11].status, outcomes[11].replicas, notes) == ("no-room", range(8, 10), "")
    assert "asks for 47.75 GiB with 76 CUs: GPU 0 has 47.64 GiB and 0 CUs free" in outcomes[11].problem


def alternatives(*requests):
    return {"name": "gpu", "firstAvailable": [{"name": one["name"], **one["exactly"]} for one in requests]}


SMALL = {"memory": "1Gi", "cus": 8}
ALLOCATED = {
    "no amounts": (template("t", request()), [(0, 195584, "0-303")]),
    "memory alone": (template("t", request(memory="1Gi")), [(0, 1024, "0-303")]),
    "two shares merge": (template("t", request(**SMALL, count=2)), [(0, 2048, "0-15")]),
    "kept apart": (
        template("t", request(**SMALL, count=2), constraints=APART),
        [(0, 1024, "0-7"), (1, 1024, "0-7")],
    ),
    "all": (template("t", request(**SMALL, allocationMode="All")), [(0, 1024, "0-7"), (1, 1024, "0-7")]),
    "second choice": (
        template("t", alternatives(request("big", "500Gi"), request("small", **SMALL))),
        [(0, 1024, "0-7")],
    ),
    "best effort": (
        template("t", request(memory="1Gi", cus=0), parameters={"bestEffort": True}),
        [(0, 1024, "")],
    ),
    "beside a NIC": (
        template("t", request("n", deviceClassName="nic"), request(**SMALL)),
        [(0, 1024, "0-7")],
    ),
    "v1beta1": (
        template("t", {"name": "gpu", "deviceClassName": DRIVER}) | {"apiVersion": "resource.k8s.io/v1beta1"},
        [(0, 195584, "0-303")],
    ),
}


@pytest.mark.parametrize(("source", "expected"), ALLOCATED.values(), ids=ALLOCATED)
def test_a_claim_is_allocated_as_the_scheduler_would(plan, source, expected):
    (outcome,), notes = plan(*one_user(source))
    assert (shares(outcome), notes) == (expected, "")


def test_constraints_classes_and_requests_choose_the_gpus(plan):
    selectors = [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]
    burst = {"selectors": selectors, "config": [opaque({"max-cores": 100})]}
    requests = [request(name, **SMALL, deviceClassName="burst") for name in "xy"]
    rules = [*APART, {"matchAttribute": f"{DRIVER}/architecture"}]
    (x, both), _ = plan(
        pods(user("x", "c/y"), user("both", "c"), claims=own(c="pair")),
        template("pair", *requests, constraints=rules),
        {"kind": "DeviceClass", "metadata": {"name": "burst"}, "spec": burst},
        models=("mi210", "mi300x", "mi300x"),
    )
    assert [one.gpu.index for one in x.allocations] == [2]
    assert [(one.gpu.index, one.max_cus) for one in both.allocations] == [(1, 304), (2, 304)]


def test_a_hopeless_search_ends_soon(plan):
    source = template("t", request(**SMALL, count=31), request("last", "500Gi"))
    (outcome,), _ = plan(*one_user(source), models=["mi300x"] * 8)
    assert (outcome.status, outcome.problem[:13]) == ("no-room", "gave up after")


MISTAKES = {
    "write it like 16Gi": request(memory="16GB"),
    "did you mean computeUnits?": request(capacity={"requests": {"computeunits": "8"}}),
    "unknown key 'memory' in capacity": request(capacity={"memory": "1Gi"}),
    "unknown key 'capacity' in request gpu": request() | {"capacity": {}},
    "put its deviceClassName under exactly": {"name": "gpu", "deviceClassName": DRIVER},
    "has no deviceClassName": request(deviceClassName=None),
    "Kubernetes allows 1 to 32": request(count=99),
}


@pytest.mark.parametrize(("words", "wrong"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_in_a_claim_is_its_containers(plan, words, wrong):
    (outcome,), notes = plan(*one_user(template("t", wrong)))
    assert (outcome.status, notes) == ("mistake", "")
    assert words in outcome.problem


def test_mistakes_in_the_use_of_claims(plan):
    small = template("t", request(**SMALL))
    limited = user("app", "a")
    limited["resources"]["limits"] = {"amd.com/gpu": 1}
    outcomes, _ = plan(
        pods(user("app", "a", "b"), claims=own(a="t", b="t")),
        pods(user("app", "gpus"), claims=own(gpu="t")),
        pods(limited, claims=own(a="t")),
        *one_user(template("u", request(**SMALL), parameters={"lent": "cores"})),
        pods(user("app", "a/gpus"), claims=own(a="t")),
        *one_user(template("v", request(**SMALL, count=2), constraint=APART)),
        small,
    )
    wanted = [
        "only one slice",
        "did you mean gpu?",
        "both in its limits and with a claim",
        "did you mean lend?",
        "has no request 'gpus' (choose from gpu)",
        "did you mean constraints?",
    ]
    for outcome, words in zip(outcomes, wanted, strict=True):
        assert (outcome.status, words in outcome.problem) == ("mistake", True)


def test_a_pod_with_no_namespace_finds_a_template_that_has_one(plan):
    source = template("t", request(**SMALL)) | {"metadata": {"name": "t", "namespace": "ml"}}
    (outcome,), notes = plan(*one_user(source))
    assert (shares(outcome), notes) == ([(0, 1024, "0-7")], "")


def test_the_command_shows_a_claims_ceilings(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VGPU_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("VGPU_ADMIN_FILE", "/dev/null")
    objects = [
        *one_user(template("t", request(memory="1Gi", cus=0), parameters={"bestEffort": True})),
        *one_user(template("u", request(memory="1Gi", cus=76), parameters={"maxMemory": "2Gi"})),
    ]
    (tmp_path / "claims.json").write_text(json.dumps(objects))
    assert main(["plan", "--simulate=mi300x", f"{tmp_path}/claims.json"]) == 0
    assert capsys.readouterr().out.splitlines()[1:4:2] == [
        "  GPU 0: 1 GiB, best effort; with loans, up to 304 CUs",
        "  GPU 0: 1 GiB, 76 CUs (0-75); with loans, up to 2 GiB",
    ]


def test_what_is_in_doubt_is_noted(plan):
    (outcome,), notes = plan(
        pods({"name": "app"}, claims=[*own(forgotten="t"), *shared("elsewhere")]),
        template("t", request(memory=16384, cus=8, on="GPU-1")),
        claim("other", request(deviceClassName="gpu.nvidia.com"), request("watch", adminAccess=True)),
    )
    assert shares(outcome) == [(0, 16, "0-7")]
    for words in (
        "ResourceClaim/elsewhere is passed over: it is not in these files",
        "no container names the claim forgotten",
        "does not evaluate selectors",
        "memory counts bytes",
        "that gpu.nvidia.com is gpu.amd.com",
        "with adminAccess it books nothing",
    ):
        assert words in notes


def test_the_manuals_examples_fit_together(plan):
    first, *additions = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / "docs/dra.md").read_text(), re.DOTALL)
    source, pod = yaml.safe_load_all(first)
    for text in additions:
        source["spec"]["spec"]["devices"] |= yaml.safe_load(text)
    (outcome,), notes = plan(source, pod)
    assert (shares(outcome), outcome.allocations[0].max_cus, notes) == ([(0, 48896, "0-75")], 304, "")


def damaged(value):
    """Each copy in which one value, at any depth, is of a wrong kind."""
    yield from (None, "text", -1, [], [[1]], {"x": {}})
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in damaged(value[key]))
    elif isinstance(value, list):
        yield from (
            [*value[:at], other, *value[at + 1 :]] for at in range(len(value)) for other in damaged(value[at])
        )


def test_any_damage_gives_a_plan_or_an_error(plan):
    config = [opaque({"lend": ["cores"], "max-cores": 50}, requests=["gpu"])]
    rules = [{"matchAttribute": f"{DRIVER}/type", "requests": ["gpu"]}]
    choices = alternatives(request(**SMALL, count=1, allocationMode="ExactCount"))
    objects = [
        pods(user("app", "c/gpu"), claims=own(c="t")),
        template("t", request("first", **SMALL), choices, config=config, constraints=rules),
        {
            "kind": "DeviceClass",
            "metadata": {"name": DRIVER},
            "spec": {"selectors": [DRIVER], "config": config},
        },
    ]
    statuses = set()
    for content in damaged(json.loads(json.dumps(objects))):
        try:
            statuses.update(outcome.status for outcome in plan(content)[0])
        except VgpuError:
            statuses.add("error")
    assert statuses == {"placed", "mistake", "error"}
