"""Real pods on a real kubelet, judged by the simulated driver's books. One cluster serves all the tests."""

from __future__ import annotations

import json
import os
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from cluster.one_node import eventually
from cluster.rig import CHART, NAMESPACE
from kubernetes_plugin.hami_model import CUS, LOCK, PHASE, REGISTER, container
from support import need_prefix
from support.client import GIB, MIB, Out
from support.images import USER_ID

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster")]

QUARTER, SMALL = "amd.com/gpu-quarter", "amd.com/gpu-small"
LAYOUTS = {
    "resources": {"gpu-quarter": {"cores": 25, "memory": "4G"}, "gpu-small": {"cus": 32, "memory": "1G"}},
    "layouts": [{"gpus": [0], "slices": {"gpu-quarter": 4}}, {"slices": {"gpu-small": 2}}],
}


def cus(first, last):
    return frozenset(range(first, last + 1))


def slots(resource, count=1, name="app"):
    return {"name": name, "resources": {"limits": {resource: str(count)}}}


def installed(rig, resource, **values):
    try:
        rig.install(resource, **values)
        yield rig
    finally:
        print(rig.logs())
    rig.clear()


@pytest.fixture
def hami(cluster):
    yield from installed(cluster, "amd.com/gpu", scheduler="hami")


@pytest.fixture
def stock(cluster):
    yield from installed(cluster, QUARTER, scheduler="stock", stock=LAYOUTS)


def sample(rig, name, **labels):
    samples = (each for family in text_string_to_metric_families(rig.metrics()) for each in family.samples)
    return next((s.value for s in samples if s.name == name and labels.items() <= s.labels.items()), None)


def may(rig, verb, resource):
    account = f"--as=system:serviceaccount:{NAMESPACE}:vgpu-device-plugin"
    return rig.sandbox.run("kubectl", "auth", "can-i", verb, resource, "-A", account).stdout.strip() == "yes"


def test_pods_on_one_gpu_have_disjoint_cus_in_either_order_of_gpus(hami):
    hami.create("one", container(memory_mib=2048, cores=25), gpus=[0])
    one = hami.client("one")
    hami.create("forward", container(gpus=2, memory_mib=3072, cores=25), gpus=[0, 1])
    forward = hami.client("forward")
    hami.create("reverse", container(gpus=2, memory_mib=4000, cores=33), gpus=[1, 0])
    reverse = hami.client("reverse")

    assert hami.cus_used(one) == {0: cus(0, 75)}
    assert hami.cus_used(forward) == {0: cus(76, 151), 1: cus(0, 75)}
    assert hami.cus_used(reverse) == {0: cus(152, 251), 1: cus(76, 175)}
    hami.assert_limit(one, 2 * GIB)
    hami.assert_limit(forward, 3 * GIB, device=0, gpu=0)
    hami.assert_limit(reverse, 4000 * MIB, device=0, gpu=1)
    hami.assert_limit(reverse, 4000 * MIB, device=1, gpu=0)
    annotations = hami.pod("reverse")["metadata"]["annotations"]
    assert json.loads(annotations[CUS]) == dict(zip(hami.gpu_ids, ["152-251", "76-175"], strict=True))
    assert annotations[PHASE] == "success"
    assert LOCK not in hami.node_annotations()


def test_each_container_has_its_own_limit_which_it_cannot_change(hami):
    greed = {
        "HIP_DEVICE_MEMORY_LIMIT": "99999m",
        "HIP_DEVICE_MEMORY_LIMIT_0": "99999m",
        "HIP_DEVICE_MEMORY_SHARED_CACHE": "/tmp/mine",
        "HSA_CU_MASK": "0:0-303",
        "LD_AUDIT": "",
    }
    env = [{"name": name, "value": value} for name, value in greed.items()]
    confined = {"runAsUser": USER_ID, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    hami.create(
        "three",
        container("log", gpus=0, command=["sleep", "600"]),
        container("greedy", memory_mib=1024, cores=10, env=env),
        container("modest", memory_mib=2048, cores=1, securityContext=confined),
        gpus=[1],
    )
    greedy, modest = hami.client("three", "greedy"), hami.client("three", "modest")

    for flags in (os.O_WRONLY, os.O_RDWR):
        assert greedy.call("open", "/.vgpu/grant", flags).status == -1
    assert greedy.call("open", "/.vgpu/grant", os.O_RDONLY).status >= 0
    assert greedy.call("unlink", "/.vgpu/slice/grant").status == -1
    assert hami.cus_used(greedy) == {1: cus(0, 29)}
    assert hami.cus_used(modest) == {1: cus(30, 37)}
    hami.assert_limit(greedy, GIB, gpu=1)
    hami.assert_limit(modest, 2 * GIB, gpu=1)

    modest.allocate(GIB)
    labels = {"namespace": "default", "pod": "three", "container": "modest", "device_uuid": hami.gpu_ids[1]}
    (books,) = [process for process in hami.bench.machine.books().processes if process.pid == modest.pid]
    eventually(lambda: sample(hami, "hami_vgpu_memory_used_bytes", **labels) == books.vram_bytes[1], "use")
    assert sample(hami, "hami_vgpu_memory_limit_bytes", **labels) == 2 * GIB
    vgpud = hami.chart_pod("vgpud").rpartition("/")[2]
    assert "three.modest" in hami.run("kubectl", "exec", "-n", NAMESPACE, vgpud, "--", "vgpu", "ps")
    assert [gpu["id"] for gpu in json.loads(hami.node_annotations()[REGISTER])] == hami.gpu_ids


def test_an_init_container_lends_its_cus_and_a_sidecar_keeps_its_own(hami):
    early = [
        container("side", memory_mib=1024, cores=10, restartPolicy="Always"),
        container("warm", memory_mib=4096, cores=80),
    ]
    hami.create("staged", container(memory_mib=2048, cores=60), init=early, labels={"padded": "true"})
    side, warm = hami.client("staged", "side"), hami.client("staged", "warm")
    side_cus, warm_cus = hami.cus_used(side)[0], hami.cus_used(warm)[0]
    hami.assert_limit(warm, 4 * GIB)
    warm.finish()
    app = hami.client("staged")
    app_cus = hami.cus_used(app)[0]
    hami.assert_limit(app, 2 * GIB)
    assert (len(side_cus), len(warm_cus), len(app_cus)) == (30, 243, 182)
    assert app_cus < warm_cus
    assert not side_cus & warm_cus

    hami.create("next", container(memory_mib=1024, cores=30), gpus=[0])
    next_cus = hami.cus_used(hami.client("next"))[0]
    assert len(next_cus) == 91
    assert not next_cus & (side_cus | app_cus)


def test_a_pod_that_skipped_the_scheduler_fails_and_gets_no_gpu(hami):
    hami.create("stray", container(), nodeName="node1")
    status = hami.wait_for_phase("stray", "Failed")["status"]
    assert "has no hami.io/amd-devices-allocated (schedule it with HAMi" in status["message"]
    assert not hami.slices()


def test_grants_survive_restarts_and_end_with_their_pods(hami):
    hami.create("old", container(memory_mib=1024, cores=25), gpus=[0], restartPolicy="OnFailure")
    old = hami.client("old")
    hami.wait_for_phase("old", "Running")
    plugin = hami.chart_pod("device-plugin")
    hami.api.call(plugin, "DELETE")
    old.kill()
    old = hami.client("old")
    eventually(lambda: "registered amd.com/gpu" in hami.plugin_log(), "the new plugin")
    assert hami.chart_pod("device-plugin") != plugin

    hami.restart_kubelet()
    eventually(lambda: hami.api.answers(f"{hami.chart_pod('device-plugin')}/log"), "the kubelet")
    eventually(lambda: hami.plugin_log().count("registered amd.com/gpu") > 1, "a second registration")
    eventually(lambda: hami.allocatable("amd.com/gpu"), "the GPUs")
    hami.create("new", container(memory_mib=2048, cores=25), gpus=[0])
    assert hami.cus_used(hami.client("new")) == {0: cus(76, 151)}
    assert hami.cus_used(old) == {0: cus(0, 75)}
    hami.assert_limit(old, GIB)

    old.finish()
    hami.wait_for_phase("old", "Succeeded")
    eventually(lambda: [entry.record.labels["pod"] for entry in hami.slices()] == ["new"], "the release")


def test_a_pod_that_starts_over_gets_its_slices_again(hami):
    early = [container("warm", memory_mib=2048, cores=50)]
    hami.create("again", container(memory_mib=1024, cores=25), init=early, gpus=[0], restartPolicy="Always")
    hami.client("again", "warm").finish()
    hami.client("again")
    eventually(lambda: len(hami.slices()) == 1, "the init container's slice to end")
    hami.lose_sandbox("again")

    warm = hami.client("again", "warm")
    if warm.call("hipInit", 0).status:  # it started before the plugin heard of it
        warm.kill()
        warm = hami.client("again", "warm")
    assert hami.cus_used(warm) == {0: cus(0, 151)}
    hami.assert_limit(warm, 2 * GIB)
    warm.finish()
    app = hami.client("again")
    assert hami.cus_used(app) == {0: cus(0, 75)}
    hami.assert_limit(app, GIB)


def test_the_plugin_has_few_rights(hami):
    assert may(hami, "patch", "nodes")
    for verb, resource in [("get", "secrets"), ("create", "pods"), ("delete", "pods"), ("list", "nodes")]:
        assert not may(hami, verb, resource)


def test_the_stock_scheduler_deals_out_a_layout(stock):
    eventually(lambda: (stock.allocatable(QUARTER), stock.allocatable(SMALL)) == (4, 2), "the slots")
    assert not may(stock, "patch", "nodes")
    assert not may(stock, "patch", "pods")
    stock.create("pair", slots(QUARTER, name="a"), slots(SMALL, name="b"), launcher=["env", "-u", "LD_AUDIT"])
    a, b = stock.client("pair", "a"), stock.client("pair", "b")
    stock.create("triple", slots(QUARTER, 3), init=[slots(QUARTER, name="warm")])
    warm = stock.client("triple", "warm")
    assert stock.cus_used(warm) == {0: cus(76, 151)}
    warm.finish()
    triple = stock.client("triple")
    stock.create("late", slots(QUARTER))

    assert stock.cus_used(a) == {0: cus(0, 75)}
    assert stock.cus_used(b) == {1: cus(0, 31)}
    assert stock.cus_used(triple) == {0: cus(76, 303)}
    stock.assert_limit(a, 4 * GIB)
    stock.assert_limit(b, GIB, gpu=1)
    stock.assert_limit(triple, 12 * GIB)
    labels = {"namespace": "default", "pod": "triple", "container": "app"}
    eventually(lambda: sample(stock, "hami_vgpu_memory_limit_bytes", **labels) == 12 * GIB, "the labels")
    assert "nodeName" not in stock.pod("late")["spec"]

    a.finish()
    b.finish()
    late = stock.client("late")
    assert stock.cus_used(late) == {0: cus(0, 75)}
    assert late.check("hipGetDeviceCount", Out(4)).value == 1
    owners = {"triple", "late"}
    eventually(lambda: {entry.record.labels.get("pod") for entry in stock.slices()} == owners, "the release")


def test_a_reset_or_lost_gpu_leaves_the_nodes_allocatable(stock):
    render_node = stock.bench.sysroot / f"dev/dri/renderD{stock.bench.gpus[1].render_minor}"
    hidden = render_node.rename(stock.folder / "render-node")
    eventually(lambda: stock.allocatable(SMALL) == 0, "the lost GPU to turn unhealthy")
    hidden.rename(render_node)
    eventually(lambda: stock.allocatable(SMALL) == 2, "it to come back")

    stock.send_uevent(f"/devices/pci0000:00/{stock.bench.gpus[0].pci_address}/drm/card0", "WEDGED=none")
    eventually(lambda: stock.allocatable(QUARTER) == 0, "the reset GPU to turn unhealthy")
    eventually(lambda: stock.allocatable(SMALL) == 0, "the rest of its hive to turn unhealthy")
    stock.api.call(stock.chart_pod("device-plugin"), "DELETE")
    eventually(lambda: (stock.allocatable(QUARTER), stock.allocatable(SMALL)) == (4, 2), "a new plugin")


def helm(*words):
    program = need_prefix("kubernetes") / "bin/helm"
    return subprocess.run([program, *words, CHART], capture_output=True, text=True)


def test_the_service_monitor_is_optional_and_keeps_the_pods_labels():
    assert helm("lint", "--strict").returncode == 0
    assert "ServiceMonitor" not in helm("template").stdout
    rendered = helm("template", "--set=serviceMonitor.enabled=true,serviceMonitor.labels.release=prom").stdout
    by_kind = {document["kind"]: document for document in yaml.safe_load_all(rendered)}
    monitor, service = by_kind["ServiceMonitor"], by_kind["Service"]
    assert monitor["metadata"]["labels"]["release"] == "prom"
    assert monitor["spec"]["selector"]["matchLabels"] == service["spec"]["selector"]
    (endpoint,) = monitor["spec"]["endpoints"]
    assert (endpoint["port"], endpoint["honorLabels"]) == (service["spec"]["ports"][0]["name"], True)


@pytest.mark.parametrize("setting", ["scheduler=volcano", "sheduler=hami", "hami.slicesPerGpu=0"])
def test_the_chart_refuses_a_mistyped_value(setting):
    assert "schema" in helm("template", f"--set={setting}").stderr
