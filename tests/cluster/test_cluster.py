"""Real pods on a real kubelet, judged by the simulated driver's books. One cluster serves all the tests."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from agent.programs import ALL, Program
from cluster.extender import SCHEDULER_NAME
from cluster.hami import Hami
from cluster.one_node import eventually
from cluster.proxy import NODE, PODS, Api, RefusedError
from cluster.released import build_released
from cluster.rig import NAMESPACE
from kubernetes_plugin.hami_model import CUS, LOCK, PHASE, POLICY, REGISTER, container, lock_for
from support.client import GIB, MIB, OUT_OF_MEMORY, Out
from support.images import USER_ID

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("cluster")]

QUARTER, SMALL = "amd.com/gpu-quarter", "amd.com/gpu-small"
LAYOUTS = {
    "resources": {"gpu-quarter": {"cores": 25, "memory": "4G"}, "gpu-small": {"cus": 32, "memory": "1G"}},
    "layouts": [{"gpus": [0], "slices": {"gpu-quarter": 4}}, {"slices": {"gpu-small": 2}}],
}
# The cluster's network enforces no policy, so the API server only validates those.
HAMI_VALUES = {
    "scheduler": "hami",
    "agent": {"grace": "1s"},
    "elastic": {"maxMemory": "128G"},
    "networkPolicy": {"enabled": True},
    "podLabels": {"tier": 1},
}
ACCOUNT = f"system:serviceaccount:{NAMESPACE}:vgpu-device-plugin"


def cus(first, last):
    return frozenset(range(first, last + 1))


def slots(resource, count=1, name="app"):
    return {"name": name, "resources": {"limits": {resource: str(count)}}}


@pytest.fixture(scope="module")
def scheduler(cluster, pytestconfig):
    # A copy, since the cluster cannot see every folder.
    given = pytestconfig.getoption("--hami-scheduler")
    scheduler = Hami(cluster, given and shutil.copy(given, cluster.folder / "hami-binary"))
    yield scheduler
    scheduler.close()


@pytest.fixture
def rig(cluster):
    yield cluster
    print(cluster.logs())
    cluster.clear()


@pytest.fixture
def hami(rig, scheduler):
    rig.install("amd.com/gpu", **HAMI_VALUES)
    scheduler.start()
    yield rig
    assert not scheduler.disagreements()


@pytest.fixture
def stock(rig):
    rig.install(QUARTER, scheduler="stock", stock=LAYOUTS)
    return rig


def program(rig, pod):
    client = rig.client(pod)
    return Program(SimpleNamespace(bench=rig.bench, run_client=lambda *_: client), "")


def event(rig, pod, reason):
    """Found as `kubectl describe pod` finds it."""
    about = f"involvedObject.name={pod},involvedObject.uid={rig.pod(pod)['metadata']['uid']},reason={reason}"
    path = f"/api/v1/namespaces/default/events?fieldSelector={about}"
    return eventually(lambda: rig.api.call(path)["items"], f"the event {reason} on {pod}")[0]["message"]


def sample(rig, name, **labels):
    samples = (each for family in text_string_to_metric_families(rig.metrics()) for each in family.samples)
    return next((s.value for s in samples if s.name == name and labels.items() <= s.labels.items()), None)


def may(rig, verb, resource):
    account = f"--as={ACCOUNT}"
    return rig.sandbox.run("kubectl", "auth", "can-i", verb, resource, "-A", account).stdout.strip() == "yes"


@pytest.mark.driver_only
def test_helm_upgrade_from_the_released_commit_disturbs_no_pod(rig, scheduler):
    """It comes first, so that the chart is installed only once more."""

    def assert_released_limit(client):
        """That shim keeps 128 MiB for the runtime, and overlooks queues' save areas: so before any work."""
        assert client.fill().error == OUT_OF_MEMORY
        (books,) = [process for process in rig.bench.machine.books().processes if process.pid == client.pid]
        assert 2 * GIB - 160 * MIB <= books.vram_bytes[0] <= 2 * GIB
        client.release()

    rig.install("amd.com/gpu", *build_released(rig.bench.folder), scheduler="hami")
    scheduler.start()
    rig.create("old", container(memory_mib=2048, cores=25), gpus=[0], restartPolicy="OnFailure")
    old = rig.client("old")
    block = old.allocate(GIB)
    assert rig.slices()[0].record.overdraft_bytes is None, "the released plugin made it"

    rig.install("amd.com/gpu", **HAMI_VALUES)
    rig.create("new", container(memory_mib=1024, cores=25), gpus=[0], notes={"vgpu/max-cores": "100"})
    program(rig, "new").work().wait_for_cus(ALL - cus(0, 75))
    old.free(block)
    assert_released_limit(old)
    assert rig.cus_used(old) == {0: cus(0, 75)}
    assert sample(rig, "hami_vgpu_memory_limit_bytes", pod="old") == 2 * GIB
    assert rig.pod("old")["status"]["containerStatuses"][0]["restartCount"] == 0
    old.kill()
    assert_released_limit(rig.client("old"))


def test_pods_on_one_gpu_have_disjoint_cus_in_either_order_of_gpus(hami):
    hami.create("one", container(memory_mib=2048, cores=25), gpus=[0])
    one = hami.client("one")
    hami.create("forward", container(gpus=2, memory_mib=3072, cores=25), notes={POLICY: "binpack"})
    forward = hami.client("forward")
    hami.create("reverse", container(gpus=2, memory_mib=4000, cores=33), notes={POLICY: "spread"})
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
    assert hami.pod("reverse")["spec"]["schedulerName"] == SCHEDULER_NAME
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


@pytest.mark.driver_only
def test_an_init_container_lends_its_cus_and_a_sidecar_keeps_its_own(hami):
    early = [
        container("side", memory_mib=1024, cores=10, restartPolicy="Always"),
        container("warm", memory_mib=4096, cores=80),
    ]
    hami.create("staged", container(memory_mib=2048, cores=60), init=early, gpus=[0])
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

    # HAMi counts the init container for as long as a sidecar runs, which leaves 61 CUs. Only 31 were free.
    hami.create("next", container(memory_mib=1024, cores=20), gpus=[0])
    next_cus = hami.cus_used(hami.client("next"))[0]
    assert len(next_cus) == 60
    assert not next_cus & (side_cus | app_cus)


@pytest.mark.driver_only
def test_hami_goes_on_counting_a_pod_whose_init_container_had_no_gpu(hami):
    """By the entry that it wrote itself, HAMi 2.10 would forget the pod once init is over."""
    fetch = container("fetch", gpus=0, command=["true"])
    hami.create("first", container(memory_mib=1024, cores=60), init=[fetch], gpus=[0])
    first = hami.client("first")
    hami.wait_for_phase("first", "Running")
    hami.create("second", container(memory_mib=1024, cores=60), gpus=[0])
    event(hami, "second", "FailedScheduling")
    assert "nodeName" not in hami.pod("second")["spec"]
    assert hami.cus_used(first) == {0: cus(0, 181)}


@pytest.mark.driver_only
def test_pods_that_wait_together_all_start_with_their_own_limits(hami):
    def bind(name, *containers, **options):
        hami.create(name, *containers, gpus=[0], **options)
        eventually(lambda: hami.pod(name)["spec"].get("nodeName"), f"{name} to be bound")

    hami.signal_kubelet(signal.SIGSTOP)
    try:
        bind("early", container(memory_mib=1536, cores=10))
        hami.api.annotate(NODE, {LOCK: lock_for(hami.pod("early"), age_seconds=320)})
        bind("late", container(memory_mib=2048, cores=10))
        for name, memory_mib in (("lockless", 2560), ("lockless-too", 3072)):
            bind(name, container("log", gpus=0, command=["true"]), init=[container("app", 1, memory_mib, 10)])
        assert hami.node_annotations()[LOCK].endswith(",late")
        # Now only the kubelet knows its order.
        hami.api.annotate(f"{PODS}/early", {"hami.io/bind-time": "9999999999"})
    finally:
        hami.signal_kubelet(signal.SIGCONT)
    for name, memory_mib in (("early", 1536), ("late", 2048), ("lockless", 2560), ("lockless-too", 3072)):
        hami.assert_limit(hami.client(name), memory_mib * MIB)
    assert LOCK not in hami.node_annotations()


@pytest.mark.driver_only
def test_a_pod_that_skipped_the_scheduler_fails_and_gets_no_gpu(hami):
    with pytest.raises(RefusedError, match="pod has node assigned"):
        hami.create("denied", container(), nodeName="node1")
    hami.create("stray", container(), nodeName="node1", labels={"hami.io/webhook": "ignore"})
    words = "has no hami.io/amd-devices-allocated (schedule it with HAMi"
    assert words in hami.wait_for_phase("stray", "Failed")["status"]["message"]
    assert words in event(hami, "stray", "UnexpectedAdmissionError")
    assert not hami.slices()


def test_a_batch_pod_borrows_from_an_idle_server_and_events_tell_what_went_wrong(hami):
    # No preload list and no LD_AUDIT: to the shim, that is an image that cannot load it.
    (hami.bench.folder / "sockets/empty").touch()
    mounts = [
        {"name": "sockets", "mountPath": "/sockets"},
        {"name": "sockets", "mountPath": "/etc/ld.so.preload", "subPath": "empty"},
        {"name": "tmp", "mountPath": "/tmp"},
    ]
    hami.create(
        "loose", container("app", 1, 1024, 10, volumeMounts=mounts), gpus=[1], launcher=["env", "-uLD_AUDIT"]
    )
    hami.client("loose").allocate(2 * GIB)
    hami.create(
        "server", container(memory_mib=180_000, cores=75), gpus=[0], notes={"vgpu/lend": "cores,memory"}
    )
    server = program(hami, "server")
    ceilings = {"vgpu/max-cores": "100", "vgpu/max-memory": "100%"}
    hami.create("batch", container(memory_mib=2048, cores=25), gpus=[0], notes=ceilings)
    batch = program(hami, "batch")

    server.work_once()
    batch.work().wait_for_cus(ALL)
    server.work()
    batch.wait_for_cus(cus(228, 303))
    server.rest()
    batch.wait_for_cus(ALL)
    batch.rest()
    assert server.cus_ever_given() == cus(0, 227)

    batch.client.allocate(100 * GIB)
    assert batch.client.try_allocate(30 * GIB) == OUT_OF_MEMORY
    server.client.allocate(150 * GIB)
    batch.client.wait_until_dead()
    assert 150 * GIB <= hami.bench.used_bytes(0) < 151 * GIB
    assert "container app: refused 30 GiB of GPU memory" in event(hami, "batch", "GpuMemoryRefused")
    assert "gave back borrowed CUs" in event(hami, "batch", "GpuCusRecalled")
    assert "only 2 GiB is guaranteed" in event(hami, "batch", "GpuMemoryRecalled")
    assert "this cluster allows at most 128 GiB" in event(hami, "batch", "GpuTermsNotMet")
    assert f"memory of {hami.gpu_ids[1]} without vgpu's shim" in event(hami, "loose", "GpuLimitUnenforced")
    ours = hami.api.call("/api/v1/namespaces/default/events?fieldSelector=source=vgpu")["items"]
    assert "server" not in {one["involvedObject"]["name"] for one in ours}


@pytest.mark.driver_only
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


@pytest.mark.driver_only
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


@pytest.mark.driver_only
def test_the_charts_pods_have_few_rights(hami):
    assert may(hami, "patch", "nodes")
    for verb, resource in [("get", "secrets"), ("create", "pods"), ("delete", "pods"), ("list", "nodes")]:
        assert not may(hami, verb, resource)

    def plugin_on(node):
        extra = "Impersonate-Extra-authentication.kubernetes.io%2Fnode-name"
        return Api(hami.folder / "api.sock", {"Impersonate-User": ACCOUNT, extra: node})

    pod = hami.chart_pod("vgpud")
    for path in (NODE, pod):
        plugin_on("node1").annotate(path, {"note": "own"})
        with pytest.raises(RefusedError, match="only its own node"):
            plugin_on("node2").annotate(path, {"note": "foreign"})
    with pytest.raises(RefusedError, match="no spec and no label"):
        plugin_on("node1").call(pod, "PATCH", {"spec": {"activeDeadlineSeconds": 9999}})

    capabilities = {}
    for process in hami.sandbox.path("/proc").glob("[0-9]*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if command := re.search(
                r"/vgpu\0(agent|device-plugin)|/(vgpud)\0", (process / "cmdline").read_text()
            ):
                status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
                assert int(status["NoNewPrivs"]) == 1
                capabilities[command[1] or command[2]] = int(status["CapPrm"], 16).bit_count()
    assert capabilities == {"device-plugin": 4, "agent": 5, "vgpud": 2}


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


def test_a_best_effort_pod_of_a_layout_owns_no_cus_and_runs_on_idle_ones(stock):
    stock.create("server", slots(QUARTER, 3), notes={"vgpu/lend": "cores"})
    stock.create("idler", slots(QUARTER), notes={"vgpu/best-effort": "true"})
    server, idler = program(stock, "server").work_once(), program(stock, "idler").work()
    idler.wait_for_cus(ALL)
    server.work()
    idler.wait_for_cus(ALL - server.cus_ever_given())
    assert len(server.cus_ever_given()) == 228
    server.rest()
    idler.rest()
    assert sorted(entry.allocations[0].cus for entry in stock.slices()) == [0, 228]


@pytest.mark.driver_only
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
