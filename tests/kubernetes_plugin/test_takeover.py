"""A node whose running pods were started by HAMi's own AMD plugin."""

from __future__ import annotations

import json

import pytest

from kubernetes_plugin.hami_model import ALLOCATED, CUS, PHASE, REGISTER, container
from support import wait_for

QUARTER = container(memory_mib=1024, cores=25)


def add_running(stage, device_id, cu_list, memory_mib=1024):
    annotations = {PHASE: "success", ALLOCATED: f"{device_id},AMD Instinct MI300X,{memory_mib},76:;"}
    if cu_list:
        annotations[CUS] = json.dumps({device_id: cu_list})
    return stage.add_pod("old", QUARTER, annotations=annotations, phase="Running")


def smi_uuid(gpu):
    serial = f"{gpu.unique_id:016x}"
    return f"{serial[:2]}ff74a1-0000-1000-80{serial[2:4]}-{serial[4:]}"


@pytest.mark.parametrize("known_by", ["registration", "uuid"])
def test_running_pods_keep_their_cus_and_their_place_in_the_schedulers_books(make_stage, known_by):
    stage = make_stage()
    gpu = stage.gpus[1]
    name = smi_uuid(gpu) if known_by == "uuid" else "opaque"
    if known_by == "registration":
        theirs = [{"id": name, "custominfo": {"pciBDF": gpu.pci_address}}]
        stage.api.annotate(stage.api.node, {REGISTER: json.dumps(theirs)})
    old = add_running(stage, name, "0-71,100-103", memory_mib=100_000)
    stage.start()
    assert old["metadata"]["annotations"][ALLOCATED] == f"{gpu.id},AMD Instinct MI300X,100000,76:;"
    stage.start()
    assert stage.run("new", QUARTER, gpus=[1]).shares == [(1, 1024, "104-179")]
    large = stage.schedule("large", container(memory_mib=100_000, cores=25), gpus=[1])
    assert "held by team/old/app" in stage.refusal(large)
    stage.set_status(old, phase="Succeeded")
    assert stage.run("newer", QUARTER, gpus=[1]).shares == [(1, 1024, "0-75")]


def test_a_pod_with_no_recorded_mask_holds_every_cu(make_stage):
    stage = make_stage()
    add_running(stage, stage.gpus[0].id, None)
    assert "0 are free" in stage.start().refusal(stage.schedule("new", QUARTER, gpus=[0]))


@pytest.mark.parametrize(("device_id", "cu_list"), [("unknown", "0-75"), (None, "zero to ten")])
def test_no_gpu_is_offered_while_a_pods_share_is_unclear(make_stage, caplog, device_id, cu_list):
    stage = make_stage()
    add_running(stage, device_id or stage.gpus[0].id, cu_list)
    stage.start()
    assert [gpu["health"] for gpu in stage.registered()] == [False, False]
    assert not stage.kubelet.healthy("amd.com/gpu")
    wait_for(lambda: "may be in use by pod team/old" in caplog.text)
    stage.delete("old")
    wait_for(lambda: [gpu["health"] for gpu in stage.registered()] == [True, True])


def test_a_gpu_that_was_given_whole_with_no_annotation_is_withheld(make_stage):
    stage = make_stage()
    old = stage.add_pod("old", container(), phase="Running")
    stage.kubelet.record("amd.com/gpu", [f"{stage.gpus[1].pci_address}#3"], old, "app")
    assert [gpu["health"] for gpu in stage.start().registered()] == [True, False]
