"""Allocation under HAMi's scheduler."""

from __future__ import annotations

import json

import pytest

from kubernetes_plugin.hami_model import ALLOCATED, CUS, LOCK, PHASE, TO_ALLOCATE, container
from support import wait_for

QUARTER = container(memory_mib=1024, cores=25)


def annotations(pod):
    return pod["metadata"]["annotations"]


def test_it_registers_what_can_be_booked(stage):
    first, second = stage.registered()
    gpu = stage.gpus[0]
    assert first == {
        "id": gpu.id,
        "index": 0,
        "count": 13,
        "devmem": first["devmem"],
        "devcore": 304,
        "type": "AMD Instinct MI300X",
        "numa": gpu.numa_node,
        "health": True,
        "devicevendor": "amd",
        "custominfo": {"pciBDF": gpu.pci_address, "cuPerWGP": 1, "xgmiPeers": [stage.gpus[1].pci_address]},
    }
    assert len(stage.kubelet.healthy("amd.com/gpu")) == 26
    assert second["devmem"] < gpu.memory_bytes >> 20
    assert stage.run("whole", container(), gpus=[1]).shares == [(1, second["devmem"], "")]
    full = stage.schedule("more", container(memory_mib=1024, cores=1), gpus=[1])
    assert "0 bytes is free; held by whole.app" in stage.refusal(full)


def test_a_pod_that_the_scheduler_placed_is_not_refused_for_memory_outside(stage):
    stage.host.machine.hold_for_graphics(0, stage.gpus[0].memory_bytes)
    stage.host.machine.refresh_sysfs()
    assert stage.run("placed", QUARTER, gpus=[0]).shares == [(0, 1024, "0-75")]


def test_masks_follow_the_order_of_allocation(stage):
    stage.run("first", QUARTER, gpus=[0])
    pod = stage.schedule("both", container(gpus=2, memory_mib=16000, cores=33), gpus=[1, 0])
    pod["spec"]["containers"][0]["resources"]["limits"]["amd.com/gpumem"] = "16k"
    given = stage.admit(pod)["app"]
    assert given.shares == [(1, 16000, "0-99"), (0, 16000, "76-175")]
    assert given.variables["ROCR_VISIBLE_DEVICES"] == f"{stage.gpus[1].id},{stage.gpus[0].id}"
    assert given.variables["HSA_CU_MASK"] == "0:0-99;1:76-175"
    assert given.variables["HIP_DEVICE_MEMORY_LIMIT"] == "16000m"
    assert given.variables["HIP_VISIBLE_DEVICES"] == "0,1"
    assert json.loads(annotations(pod)[CUS]) == {stage.gpus[0].id: "76-175", stage.gpus[1].id: "0-99"}


@pytest.mark.parametrize("is_padded", [False, True])
def test_each_container_gets_its_own_entry_and_the_lock_goes_after_the_last(stage, is_padded):
    containers = [container("log", gpus=0), container("a", 1, 1024, 10), container("b", 1, 2048, 20)]
    pod = stage.schedule("pod", *containers, init=[container("fetch", gpus=0)], is_padded=is_padded)
    a, b = (f"{stage.gpus[0].id},AMD Instinct MI300X,{amounts}:" for amounts in ("1024,30", "2048,60"))

    assert stage.allocate(pod, "a").shares == [(0, 1024, "0-29")]
    assert (annotations(pod)[TO_ALLOCATE], annotations(pod)[PHASE]) == (f";;;{b};", "allocating")
    assert stage.lock
    stage.start()
    assert stage.allocate(pod, "b").shares == [(0, 2048, "30-89")]
    assert (annotations(pod)[TO_ALLOCATE], annotations(pod)[PHASE]) == (";;;;", "success")
    assert annotations(pod)[ALLOCATED] == f";;{a};{b};"
    assert stage.lock is None
    assert stage.owners() == ["team/pod/a", "team/pod/b"]


def test_spare_pieces_and_fields_are_ignored(stage):
    pod = stage.schedule("pod", QUARTER)
    loose = ";;" + annotations(pod)[ALLOCATED].replace(":", ",extra::") + ";"
    stage.api.annotate(pod, {ALLOCATED: loose})
    assert stage.allocate(pod).shares == [(0, 1024, "0-75")]


def test_init_containers_overlap_their_pod_and_give_back_the_excess(stage):
    early = [container("side", 1, 1024, 10, restartPolicy="Always"), container("warm", 1, 150_000, 80)]
    pod = stage.schedule("pod", container(memory_mib=100_000, cores=60), init=early)
    given = stage.admit(pod)
    assert [given[name].shares[0][2] for name in ("side", "warm", "app")] == ["0-29", "30-272", "30-211"]
    early_bird = stage.schedule("early", container(memory_mib=1024, cores=30))
    assert "31 are free" in stage.refusal(early_bird)

    stage.finish_init(pod, "warm")
    assert stage.run("next", container(memory_mib=90_000, cores=30)).shares == [(0, 90_000, "212-302")]
    wait_for(lambda: json.loads(annotations(pod)[CUS]) == {stage.gpus[0].id: "0-211"})


def test_gpus_of_different_types_get_their_own_amounts(make_stage):
    stage = make_stage("mi210+w7900").start()
    sizes = [gpu["devmem"] for gpu in stage.registered()]
    given = stage.run("pod", container(gpus=2, cores=50), gpus=[1, 0])
    assert given.shares == [(1, sizes[1], "0-47"), (0, sizes[0], "0-51")]
    assert [given.variables[f"HIP_DEVICE_MEMORY_LIMIT_{n}"] for n in (1, 0)] == [f"{mib}m" for mib in sizes]


@pytest.mark.parametrize(
    ("spec", "cores", "is_padded", "expected", "booked"),
    [
        ("w7900", 10, False, "0-7", 9),
        ("w7900", 10, True, "0-9", 10),
        ("w7900", 1, False, "0-1", 2),
        ("mi300x", 1, False, "0-7", 8),
    ],
)
def test_counts_are_made_valid_and_the_annotation_shows_a_rise(
    make_stage, spec, cores, is_padded, expected, booked
):
    stage = make_stage(spec).start()
    pod = stage.schedule("pod", container(memory_mib=1024, cores=cores), is_padded=is_padded)
    assert stage.allocate(pod).shares == [(0, 1024, expected)]
    assert annotations(pod)[ALLOCATED].endswith(f",1024,{booked}:;")


def test_partitions_are_named_by_their_index_in_the_container(make_stage):
    stage = make_stage("mi300x-cpx").start()
    assert len({gpu["id"] for gpu in stage.registered()}) == 8
    assert len(stage.kubelet.healthy("amd.com/gpu")) == 8 * 6
    given = stage.run("pod", container(gpus=2, memory_mib=1024, cores=50), gpus=[6, 2])
    assert given.shares == [(6, 1024, "0-18"), (2, 1024, "0-18")]
    assert given.variables["ROCR_VISIBLE_DEVICES"] == "1,0"
    assert given.devices == ["/dev/kfd", *(f"/dev/dri/renderD{stage.gpus[n].render_minor}" for n in (6, 2))]


def test_a_bad_annotation_fails_the_pod_frees_the_lock_and_books_nothing(stage):
    good = f"{stage.gpus[0].id},AMD,1024,76:"

    def both(text):
        return {ALLOCATED: text, TO_ALLOCATE: text}

    cases = [
        ({ALLOCATED: None}, f"has no {ALLOCATED} (schedule it with HAMi"),
        ({TO_ALLOCATE: None}, f"has no {TO_ALLOCATE}"),
        ({TO_ALLOCATE: ";"}, "is not the rest of"),
        ({TO_ALLOCATE: good.replace("1024", "2048")}, "is not the rest of"),
        ({PHASE: None}, "lacks hami.io/bind-phase=allocating"),
        ({"hami.io/vgpu-node": "node2"}, "hami.io/vgpu-node=node1"),
        (both(""), "lists 0 containers"),
        (both(f"{good};{good};"), "lists 2 containers"),
        (both(f"{good}{good};"), "the kubelet asks for 1 GPU"),
        (both("nonsense;"), "'nonsense', which is not ID,TYPE,MIB,CUS"),
        (both(good.replace("1024", "-1")), "not ID,TYPE,MIB,CUS"),
        (both("GPU-gone,AMD,1024,76:;"), "'GPU-gone', which is no GPU of this node"),
        (both(good.replace("1024", "9000")), "9000 MiB and 76 CUs"),
        (both(good.replace("1024", "0")), "its limits mean 1024 MiB and 76"),
        (both(good.replace(",76", ",304")), "its limits mean 1024 MiB and 76"),
        (both(good.replace(",76", ",0")), "its limits mean"),
    ]
    for number, (changes, message) in enumerate(cases):
        pod = stage.schedule(f"pod{number}", QUARTER)
        stage.api.annotate(pod, changes)
        assert message in stage.refusal(pod)
        assert (annotations(pod)[PHASE], stage.lock, stage.owners()) == ("failed", None, [])


def test_a_pod_gets_all_its_slices_or_none(stage):
    pod = stage.schedule("pod", container("a", 1, 1024, 60), container("b", 1, 1024, 60))
    assert "cannot reserve 182 CUs" in stage.refusal(pod, container="a")
    assert (stage.lock, stage.owners()) == (None, [])


@pytest.mark.parametrize("lock", [None, "2026-08-21T08:20:39Z", "2026-08-21T08:20:39.5+02:00,team,elsewhere"])
def test_pods_that_wait_without_a_lock_are_served_in_the_kubelets_order(stage, lock):
    stage.api.annotate(stage.api.node, {LOCK: lock})
    pods = {
        mib: stage.schedule(f"pod{mib}", container(gpus=0), init=[container("warm", 1, mib, 10)])
        for mib in (1024, 2048, 3072, 4096)
    }
    stage.kubelet.taken_up.append(pods[1024])  # and turned down, which the API server has yet to hear
    for mib in (4096, 2048, 3072):
        assert stage.admit(pods[mib])["warm"].shares[0][1] == mib
    stage.set_status(pods[1024], phase="Failed")
    assert "no pod that HAMi's scheduler sent" in stage.refusal(pods[1024])
    assert stage.owners() == [f"team/pod{mib}/warm" for mib in (2048, 3072, 4096)]
    assert stage.lock == lock


@pytest.mark.parametrize("kubelet_tells", [True, False])
def test_a_pod_whose_lock_has_passed_to_the_next_keeps_its_own_limit(stage, kubelet_tells):
    stage.kubelet.taken_up = [] if kubelet_tells else None
    early = stage.schedule("z-early", container("a", 1, 1024, 10), container("b", 1, 2048, 10))
    late = stage.schedule("a-late", container(memory_mib=4096, cores=25))
    stage.api.annotate(late, {"hami.io/bind-time": annotations(early)["hami.io/bind-time"]})
    with stage.api.changing():
        stage.api.pods = {"a-late": late, "z-early": early}
    assert [given.shares[0][1] for given in stage.admit(early).values()] == [1024, 2048]
    assert stage.lock.endswith("a-late")
    assert stage.admit(late)["app"].shares == [(0, 4096, "60-135")]
    assert (stage.start().owners(), stage.lock) == (
        ["team/a-late/app", "team/z-early/a", "team/z-early/b"],
        None,
    )


def test_a_pod_that_skipped_hami_is_refused_and_the_lock_holder_served(stage):
    holder = stage.schedule("holder", QUARTER)
    for name, count in (("big", 2), ("stray", 1)):
        pod = stage.add_pod(name, container(gpus=count))
        assert f"team/{name} has no {ALLOCATED}" in stage.refusal(pod, count=count)
    assert (annotations(holder)[PHASE], stage.lock.endswith("holder")) == ("allocating", True)
    assert stage.allocate(holder).shares == [(0, 1024, "0-75")]


def test_a_slice_that_went_to_the_wrong_pod_is_ended_and_both_are_told(stage):
    stage.kubelet.taken_up = None
    holder, stray = stage.schedule("holder", QUARTER), stage.add_pod("stray", QUARTER)
    answer = stage.kubelet.allocate("amd.com/gpu", ["any"], stray, "app")
    assert "LD_AUDIT" in answer.variables
    stage.set_status(stray, phase="Running")
    stage.wait_for_owners()
    for pod in (holder, stray):
        assert "gave one pod's slice to another" in stage.wait_for_event(pod, "GpuSliceRefused")["message"]
    stage.delete("holder")
    assert stage.run("next", QUARTER).shares == [(0, 1024, "0-75")]
