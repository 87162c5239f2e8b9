"""Fixed layouts under the stock scheduler."""

from __future__ import annotations

import pytest

import vgpu_shim
from kubernetes_plugin.hami_model import container
from support import wait_for
from vgpu.errors import VgpuError
from vgpu.request.parse import parse_request
from vgpu.slices import book, standing, update

QUARTER, HALF = "amd.com/gpu-quarter", "amd.com/gpu-half"
SIZES = "resources: {gpu-quarter: {cores: 25, memory: 4G}, gpu-half: {cores: 50, memory: 8G}}\n"
FOUR = "layouts: [{slices: {gpu-quarter: 4}}]"
QUARTERS = SIZES + FOUR
APP = container(gpus=0)


@pytest.fixture
def stage(make_stage):
    return make_stage().start(QUARTERS)


def take(stage, pod, *positions, name="app"):
    ids = list(stage.kubelet.devices[QUARTER])
    return stage.allocate(pod, name, resource=QUARTER, ids=[ids[position] for position in positions])


def test_slots_of_one_gpu_merge_and_others_add_a_gpu(stage):
    assert list(stage.kubelet.devices) == [QUARTER]
    given = take(stage, stage.add_pod("pod", APP), 5, 2, 0)
    assert given.shares == [(0, 8192, "0-75,152-227"), (1, 4096, "76-151")]
    assert given.variables["HSA_CU_MASK"] == "0:0-75,152-227;1:76-151"
    assert stage.api.node["metadata"]["annotations"] == {}


def test_it_prefers_one_gpu_and_the_fullest(stage):
    ids = stage.kubelet.healthy(QUARTER)
    available = [*ids[:4], *ids[6:]]
    assert stage.kubelet.prefer(QUARTER, available, 2) == ids[6:]
    assert stage.kubelet.prefer(QUARTER, available, 3) == ids[:3]
    assert stage.kubelet.prefer(QUARTER, available, 2, required=[ids[3]]) == [ids[3], ids[0]]
    assert stage.kubelet.prefer(QUARTER, available, 5) == [*ids[:4], ids[6]]


def test_slices_get_their_containers_names_and_end_with_them(stage):
    pod = stage.add_pod("pod", APP, init=[container("warm", gpus=0)])
    assert take(stage, pod, 0, name="warm").shares == take(stage, pod, 0).shares
    stage.set_status(pod, startTime="2026-01-01T00:00:00Z")
    stage.wait_for_owners("team/pod/app", "team/pod/warm")
    stage.finish_init(pod, "warm")
    stage.start(QUARTERS)
    stage.wait_for_owners("team/pod/app")
    stage.delete("pod")
    stage.wait_for_owners()


def test_slices_are_back_after_a_reboot_and_still_count_as_their_slots(stage):
    given = take(stage, stage.add_pod("pod", APP), 1, 2)
    stage.reboot()
    stage.start(QUARTERS)
    assert stage.shares_in(given.grant_path) == given.shares
    assert (stage.owners(), len(stage.kubelet.healthy(QUARTER))) == (["team/pod/app"], 8)


def test_it_allocates_during_an_outage(stage):
    stage.api.fault = lambda *_: 503
    assert take(stage, stage.add_pod("pod", APP), 1).shares == [(0, 4096, "76-151")]
    stage.api.fault = lambda *_: None
    stage.wait_for_owners("team/pod/app")


def test_a_slice_that_no_pod_claims_is_freed(stage, monkeypatch):
    take(stage, {"metadata": {"uid": "never listed"}}, 0)
    stage.start(QUARTERS)
    assert stage.owners() == ["?/?/?"]
    monkeypatch.setattr("vgpu.kubernetes.deviceplugin.deliveries.UNCLAIMED_SECONDS", 0)
    stage.wait_for_owners()


def test_a_slot_is_not_given_again_while_a_process_holds_it(stage):
    with take(stage, stage.add_pod("old", APP), 0).grant_path.open("rb") as grant:
        vgpu_shim.hold(grant.fileno())
        stage.delete("old")
        assert "is still held by gpu-quarter-" in stage.refusal(stage.add_pod("new", APP), resource=QUARTER)
    assert take(stage, stage.add_pod("newer", APP), 0).shares == [(0, 4096, "0-75")]


def test_a_new_layout_waits_for_the_pods_of_the_old(stage):
    take(stage, stage.add_pod("old", APP), 1)
    stage.start(SIZES + "layouts: [{slices: {gpu-half: 2}}]")
    assert list(stage.kubelet.devices[HALF].values()) == ["Unhealthy", "Healthy", "Healthy", "Healthy"]
    assert "held by gpu-quarter-" in stage.refusal(stage.add_pod("new", APP), resource=HALF)
    assert "no slot" in stage.refusal(stage.add_pod("stale", APP), resource=HALF, ids=["GPU-0#1"])
    stage.delete("old")
    wait_for(lambda: len(stage.kubelet.healthy(HALF)) == 4)


def test_a_gpu_that_its_layout_does_not_fit_is_left_out(make_stage, caplog):
    stage = make_stage("mi300x+mi300x@8G")
    with pytest.raises(VgpuError, match="does not fit its layout"):
        stage.start(QUARTERS.replace("4}", "5}"))
    assert len(stage.start(QUARTERS).kubelet.healthy(QUARTER)) == 4
    assert f"{stage.gpus[1].id} is not offered" in caplog.text


def test_a_static_pod_is_known_by_its_mirror(stage):
    stage.add_pod("static", APP, annotations={"kubernetes.io/config.mirror": "0123abcd"})
    take(stage, {"metadata": {"uid": "0123abcd"}}, 0)
    stage.start(QUARTERS).wait_for_owners("team/static/app")


def test_a_slice_made_on_the_node_displaces_slots(stage):
    request = parse_request(
        gpu=0, cores=25, memory=f"{stage.host.policy().bookable_bytes(stage.gpus[0]) - (9 << 30)}"
    )
    standing.create(stage.host, request, book.Description("local"))
    ids = list(stage.kubelet.devices[QUARTER])
    wait_for(lambda: stage.kubelet.healthy(QUARTER) == [*ids[1:3], *ids[4:]])


def test_memory_that_a_resize_adds_to_a_pod_is_not_given_to_another(make_stage):
    stage = make_stage("mi300x").start("resources: {gpu-quarter: {cores: 25, memory: 40G}}\n" + FOUR)
    ids = list(stage.kubelet.devices[QUARTER])
    take(stage, pod := stage.add_pod("grown", APP), 0)
    stage.set_status(pod, startTime="2026-01-01T00:00:00Z")
    stage.wait_for_owners("team/grown/app")
    (entry,) = stage.host.registry.live_entries()
    update.resize(stage.host, entry.name, parse_request(memory="140G"))
    wait_for(lambda: stage.kubelet.healthy(QUARTER) == ids[:2])
    take(stage, stage.add_pod("second", APP), 1)
    assert "is free" in stage.refusal(stage.add_pod("third", APP), resource=QUARTER, ids=[ids[2]])
    live = stage.host.registry.live_entries()
    assert sum(one.memory_bytes for entry in live for one in entry.allocations) == 180 << 30


def test_a_layout_gives_its_slices_ceilings_and_makes_them_lend(make_stage):
    size = "{cores: 25, memory: 2G, max_cores: 60, max_memory: 8G, lend: [cores]}"
    stage = make_stage("mi300x").start(f"resources: {{gpu-quarter: {size}}}\n{FOUR}")
    take(stage, stage.add_pod("pod", APP), 0, 1)
    (entry,) = stage.host.registry.live_entries()
    assert (entry.allocations[0].max_cus, entry.grant.gpus[0].loans.max_bytes) == (304, 16 << 30)
    assert (entry.record.lends_cores, entry.record.lends_memory, entry.grant.is_elastic) == (
        True,
        False,
        True,
    )
    with pytest.raises(VgpuError, match="Kubernetes counts them"):
        update.resize(stage.host, entry.name, parse_request(cores=75))
