"""Claims of real pods, placed by the real scheduler and judged by the simulated driver's books."""

from __future__ import annotations

import json
import os
import time

import pytest

from cluster.one_node import eventually
from cluster.proxy import PODS
from cluster.rig import NAMESPACE
from dra.manifests import API_VERSION, DRIVER, claim, own, request, shared, template, user
from support.client import GIB, MIB, OUT_OF_MEMORY, Out
from support.images import USER_ID
from vgpu.request.resources import parse_quantity

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster")]

OBJECTS = f"/apis/{API_VERSION}/namespaces/default"
SLICES = f"/apis/{API_VERSION}/resourceslices"
WHOLE = (191 * GIB, 304)
QUARTERS = [frozenset(range(first, first + 76)) for first in range(0, 304, 76)]


@pytest.fixture
def dra(cluster):
    try:
        cluster.install(None, scheduler="dra", vgpud={"enabled": False})
        eventually(lambda: capacities(cluster) == [WHOLE, WHOLE], "both GPUs to be offered")
        yield cluster
    finally:
        print(cluster.logs(), cluster.run("kubectl", "get", "pods,resourceclaims,events"))
    cluster.clear()
    for kind in ("resourceclaims", "resourceclaimtemplates"):
        cluster.api.call(f"{OBJECTS}/{kind}", "DELETE")
    eventually(lambda: not cluster.api.call(f"{OBJECTS}/resourceclaims")["items"], "the claims to go")
    eventually(lambda: not list(cluster.sandbox.path("/run/cdi").glob("*.json")), "their specs to go")


def add(rig, *objects):
    for one in objects:
        rig.api.call(f"{OBJECTS}/{one['kind'].lower()}s", "POST", one)


def capacities(rig):
    devices = [device for one in rig.api.call(SLICES)["items"] for device in one["spec"].get("devices") or ()]
    return [
        tuple(parse_quantity(device["capacity"][name]["value"]) for name in ("memory", "computeUnits"))
        for device in sorted(devices, key=lambda device: device["name"])
    ]


def wait_for_event(rig, pod, reason, text):
    def messages():
        events = rig.api.call(f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={pod}")
        return [event["message"] for event in events["items"] if event["reason"] == reason]

    eventually(lambda: any(text in message for message in messages()), f"{reason} with {text!r} on {pod}")


def driver_bytes(rig, *clients, gpu=0):
    pids = {client.pid for client in clients}
    return sum(one.vram_bytes[gpu] for one in rig.bench.machine.books().processes if one.pid in pids)


def test_four_quarters_fill_a_gpu_and_a_fifth_waits_as_planned(dra):
    quarter = template("quarter", request(memory="47.75Gi", cus=76, on=dra.gpu_ids[0]))
    add(dra, quarter, template("odd", request(memory="1G", cus=1, on=dra.gpu_ids[0])))
    greed = [{"name": "LD_AUDIT", "value": ""}, {"name": "HIP_DEVICE_MEMORY_LIMIT", "value": "99999m"}]
    confined = {"runAsUser": USER_ID, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    containers = [user("a", "a", env=greed), user("b", "b", securityContext=confined), user("c", "c")]
    dra.create("three", *containers, resourceClaims=own(a="quarter", b="quarter", c="quarter"))
    clients = [dra.client("three", name) for name in "abc"]
    dra.create("fourth", user("app", "gpu"), resourceClaims=own(gpu="quarter"))
    fourth = dra.client("fourth")
    dra.create("fifth", user("app", "gpu"), resourceClaims=own(gpu="odd"))

    assert [dra.cus_used(client) for client in (*clients, fourth)] == [{0: cus} for cus in QUARTERS]
    for client in clients[:2]:
        dra.assert_limit(client, 48896 * MIB)
    wait_for_event(dra, "fifth", "FailedScheduling", "cannot allocate all claims")
    assert capacities(dra) == [WHOLE, WHOLE]
    add(dra, claim("anywhere", request(memory="1Gi", cus=16)))
    dra.create("sixth", user("app", "anywhere"), resourceClaims=shared("anywhere"))
    assert dra.cus_used(dra.client("sixth")) == {1: frozenset(range(16))}

    fourth.finish()
    fifth = dra.client("fifth")
    assert dra.cus_used(fifth) == {0: frozenset(range(228, 236))}
    dra.assert_limit(fifth, 954 * MIB)
    listing = dra.run("kubectl", "get", "resourceclaimtemplate/odd", "pod/fifth", "--output=json")
    (dra.folder / "listing.json").write_text(listing)
    (planned,) = json.loads(dra.bench.vgpu("plan", "--json", dra.folder / "listing.json").stdout)[0]["gpus"]
    assert (planned["memory_bytes"], planned["cus"]) == (954 * MIB, 8)


def test_those_who_share_a_claim_share_its_limit_and_nobody_gets_two(dra):
    first, second = dra.gpu_ids
    pair = claim("pair", request("x", "2Gi", 16, on=second), request("y", "3Gi", 24, on=first))
    add(dra, claim("team", request(memory="4Gi", cus=32, on=first)), pair)
    dra.create("one", user("a", "team"), user("b", "team"), resourceClaims=shared("team"))
    a, b = dra.client("one", "a"), dra.client("one", "b")
    # The simulated driver hides a GPU by this variable, where the real one goes by the render nodes.
    as_kernel = ["env", f"VGPU_SIM_HIDDEN={dra.bench.gpus[1].render_minor}"]
    dra.create("part", user("app", "pair/y"), resourceClaims=shared("pair"), launcher=as_kernel)
    part = dra.client("part")
    dra.create("two", user("c", "team"), user("both", "pair"), resourceClaims=shared("team", "pair"))
    c, both = dra.client("two", "c"), dra.client("two", "both")

    assert dra.cus_used(a) == {0: frozenset(range(32))}
    a.allocate(GIB)
    b.allocate(GIB)
    assert c.call("hipMalloc", Out(8), 2 * GIB).status == OUT_OF_MEMORY
    c.fill(most_blocks=128)
    assert 3.5 * GIB < driver_bytes(dra, a, b, c) <= 4 * GIB
    assert dra.cus_used(part) == {0: frozenset(range(32, 56))}
    assert os.listdir(f"/proc/{part.pid}/root/dev/dri") == [f"renderD{dra.bench.gpus[0].render_minor}"]
    dra.assert_limit(part, 3 * GIB)
    assert dra.cus_used(both) == {1: frozenset(range(16)), 0: frozenset(range(32, 56))}
    dra.assert_limit(both, 2 * GIB, device=0, gpu=1)

    # The driver hears nothing of the first pod, since both its claims are prepared already.
    dra.create("greedy", user("app", "team", "pair"), resourceClaims=shared("team", "pair"))
    add(dra, template("small", request(memory="1Gi", cus=8)))
    dra.create("double", user("app", "x", "y"), resourceClaims=own(x="small", y="small"))
    (status,) = dra.wait_for_phase("greedy", "Failed")["status"]["containerStatuses"]
    assert "vgpu-allows-one-claim-per-container" in status["state"]["terminated"]["message"]
    wait_for_event(dra, "double", "FailedPrepareDynamicResources", "but can be in only one slice")
    wait_for_event(dra, "two", "GpuMemoryRefused", "of the limit of")
    assert sorted(entry.record.labels["claim"] for entry in dra.slices()) == ["pair", "team"]


@pytest.mark.driver_only
def test_parameters_let_a_claim_borrow_an_idle_ones_cus(dra):
    here = {"memory": "2Gi", "cus": 152, "on": dra.gpu_ids[0]}
    add(dra, claim("server", request(**here), parameters={"lend": "cores"}))
    add(dra, claim("batch", request(**here), parameters={"maxCores": 100, "max-memory": "4Gi"}))
    containers = user("server", "server"), user("batch", "batch")
    dra.create("both", *containers, resourceClaims=shared("server", "batch"))
    server, batch = dra.client("both", "server"), dra.client("both", "batch")

    assert dra.cus_used(server) == {0: QUARTERS[0] | QUARTERS[1]}
    eventually(lambda: len(dra.cus_used(batch)[0]) == 304, "the loan of CUs")
    batch.allocate(3 * GIB)
    assert batch.call("hipMalloc", Out(8), 2 * GIB).status == OUT_OF_MEMORY
    assert 3 * GIB <= driver_bytes(dra, batch) <= 4 * GIB
    assert capacities(dra) == [WHOLE, WHOLE]


@pytest.mark.driver_only
def test_claims_survive_restarts_of_the_driver_the_kubelet_and_the_node(dra):
    add(dra, template("quarter", request(memory="1Gi", cus=76, on=dra.gpu_ids[0])))
    quarter = {"resourceClaims": own(gpu="quarter")}
    dra.create("old", user("app", "gpu"), **quarter, restartPolicy="Always")
    old = dra.client("old")
    dra.wait_for_phase("old", "Running")
    (published,) = dra.api.call(SLICES)["items"]
    dra.restart_kubelet(lambda: dra.api.call(dra.chart_pod("dra"), "DELETE"))

    def is_published_anew():
        return any(
            one["metadata"]["uid"] != published["metadata"]["uid"] for one in dra.api.call(SLICES)["items"]
        )

    def start(pod):
        """After a failure to prepare, a kubelet waits a minute unless the pod changes."""

        def runs():
            dra.api.annotate(f"{PODS}/{pod}", {"poked": str(int(time.time()))})
            return dra.is_calling(pod)

        eventually(runs, f"pod {pod} to start")
        return dra.client(pod)

    eventually(is_published_anew, "the ResourceSlice that the kubelet deleted")
    dra.create("new", user("app", "gpu"), **quarter)
    assert dra.cus_used(start("new")) == {0: QUARTERS[1]}
    assert dra.cus_used(old) == {0: QUARTERS[0]}
    dra.assert_limit(old, GIB)

    dra.reboot()
    old = start("old")
    assert dra.cus_used(old)[0] in QUARTERS[:2]
    dra.assert_limit(old, GIB)
    eventually(lambda: [entry.record.labels.get("pod") for entry in dra.slices()] == ["old"], "the release")


@pytest.mark.driver_only
def test_host_slices_and_sick_gpus_leave_the_published_capacity(dra):
    dra.bench.vgpu("create", "host", "--gpu=0", "--memory=100G", "--cus=296")
    try:
        eventually(lambda: capacities(dra) == [(91 * GIB, 8), WHOLE], "the host's slice to count")
        add(dra, claim("whole", request()))
        dra.create("whole", user("app", "whole"), resourceClaims=shared("whole"))
        assert dra.cus_used(dra.client("whole")) == {1: frozenset(range(304))}
    finally:
        dra.bench.vgpu("remove", "host")

    def health():
        (status,) = dra.pod("whole")["status"]["containerStatuses"]
        return [
            one["health"]
            for entry in status.get("allocatedResourcesStatus", ())
            for one in entry["resources"]
        ]

    eventually(lambda: health() == ["Healthy"], "the GPU's health")
    render_node = dra.bench.sysroot / f"dev/dri/renderD{dra.bench.gpus[1].render_minor}"
    hidden = render_node.rename(dra.folder / "render-node")
    try:
        eventually(lambda: (capacities(dra), health()) == ([WHOLE], ["Unhealthy"]), "the loss to show")
    finally:
        hidden.rename(render_node)


@pytest.mark.driver_only
def test_the_driver_has_few_rights_and_none_on_other_nodes(dra):
    account = f"--as=system:serviceaccount:{NAMESPACE}:vgpu-dra"
    for verb, resource in [
        ("get", "secrets"),
        ("patch", "pods"),
        ("patch", "nodes"),
        ("update", "resourceclaims"),
    ]:
        assert dra.sandbox.run("kubectl", "auth", "can-i", verb, resource, "-A", account).stdout == "no\n"
    token = dra.run(
        *("kubectl", "create", "token", "vgpu-dra", "-n", NAMESPACE, "--bound-object-kind=Pod"),
        f"--bound-object-name={dra.chart_pod('dra').rpartition('/')[2]}",
    )

    def complaint(node):
        pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool}
        content = {
            "apiVersion": API_VERSION,
            "kind": "ResourceSlice",
            "metadata": {"name": "s"},
            "spec": spec,
        }
        command = (
            "kubectl",
            "create",
            "--dry-run=server",
            "--validate=false",
            "-f-",
            f"--token={token.strip()}",
        )
        return dra.sandbox.run(*command, input=json.dumps(content)).stderr

    assert complaint("node1") == ""
    assert "only the ResourceSlices of gpu.amd.com on its own node" in complaint("node2")
