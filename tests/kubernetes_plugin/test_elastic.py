"""Pods' annotations for loans, and the events that pods get. tests/cluster has the loans themselves."""

from __future__ import annotations

import pytest

from kubernetes_plugin.hami_model import container
from support import wait_for
from vgpu.base.units import GIB, Share
from vgpu.kubernetes import events
from vgpu.registry import folder as slice_folder
from vgpu.registry import loans

SLOT = "amd.com/gpu-quarter"
LAYOUTS = "resources: {gpu-quarter: {cores: 25, memory: 1G}}\nlayouts: [{slices: {gpu-quarter: 4}}]"
QUARTER = container(memory_mib=1024, cores=25)


@pytest.fixture(params=[None, LAYOUTS], ids=["hami", "stock"])
def layouts(request):
    return request.param


def start_pod(stage, layouts, name, **asked):
    terms = {f"vgpu/{key.replace('_', '-')}": value for key, value in asked.items()}
    if layouts:
        slot = list(stage.kubelet.devices[SLOT])[len(stage.api.pods)]
        pod = stage.add_pod(name, container(gpus=0), annotations=terms)
        stage.allocate(pod, resource=SLOT, ids=[slot])
    else:
        stage.admit(pod := stage.schedule(name, QUARTER, terms=terms))
    return pod


def terms_of(stage, name):
    """By the grant: CUs, the ceiling of memory, and priority. By the record: that of CUs, and the offers."""
    wait_for(lambda: stage.slice_of(name), "the slice to get its name")
    with stage.plugin.node.lock:
        entry = stage.slice_of(name)
    (granted,), (one,), content = entry.grant.gpus, entry.allocations, entry.record
    lends = content.lends_cores, content.lends_memory
    return len(granted.cus), granted.loans.max_bytes, entry.grant.priority, one.max_cus, lends


def test_annotations_set_the_terms_which_outlast_a_reboot(make_stage, layouts):
    stage = make_stage("mi300x").start(layouts)
    start_pod(stage, layouts, "web", lend="cores,memory")
    start_pod(stage, layouts, "batch", max_cores="75", max_memory="8Gi", priority="low")
    idler = start_pod(stage, layouts, "idler", best_effort="true")
    start_pod(stage, layouts, "plain")
    expected = {
        "web": (76, 0, None, 0, (True, True)),
        "batch": (76, 8 * GIB, "low", 228, (False, False)),
        "idler": (0, 0, None, 304, (False, False)),
        "plain": (76, 0, None, 0, (False, False)),
    }
    assert {name: terms_of(stage, name) for name in expected} == expected
    assert "no agent is running" in stage.wait_for_event(idler, "GpuTermsNotMet")["message"]
    stage.reboot()
    stage.start(layouts)
    assert {name: terms_of(stage, name) for name in expected} == expected
    assert "plain" not in {event["involvedObject"]["name"] for event in stage.api.events.values()}


def test_what_is_mistaken_or_past_the_bounds_is_left_out_and_reported(make_stage, layouts):
    bounds = {"max_memory": Share(5), "max_cores_percent": 50, "best_effort": False}
    stage = make_stage("mi300x@100G").start(layouts, **bounds)
    asked = {"max_cores": "100", "max_memory": "50%", "best_effort": "yes", "priority": "high"}
    pod = start_pod(stage, layouts, "greedy", **asked, lend="cpu\n", maxcores="3")
    cus, max_bytes, *rest = terms_of(stage, "greedy")
    assert (cus, max_bytes >> 30, *rest) == (76, 4, None, 152, (False, False))
    message = stage.wait_for_event(pod, "GpuTermsNotMet")["message"]
    for words in ("bad vgpu/lend 'cpu\\n'", "did you mean vgpu/max-cores?", "at most 50;", "no best-effort"):
        assert words in message


def test_a_ceiling_that_does_not_confine_a_shared_slice_is_reported(make_stage, caplog):
    layouts = LAYOUTS.replace("{cores: 25", "{max_cores: 50")
    stage = make_stage("mi300x").start(layouts)
    assert caplog.text.count("max_cores bounds only loans") == 1
    pod = start_pod(stage, layouts, "notebook", max_cores="25")
    assert "runs on 304 shared CUs" in stage.wait_for_event(pod, "GpuTermsNotMet")["message"]


def test_a_best_effort_pod_needs_no_free_cus(make_stage):
    stage = make_stage("mi300x").start()
    stage.run("big", container(memory_mib=1024, cores=99))
    idler = container(memory_mib=1024, cores=1)
    assert stage.run("idler", idler, terms={"vgpu/best-effort": "true"}).shares == [(0, 1024, "")]


def recall(stage, name):
    with stage.host.transaction() as change:
        loans.set_recalled(change, stage.slice_of(name), True)


def test_a_recall_is_reported_though_the_pod_ends_at_once(stage):
    pod = start_pod(stage, None, "batch")
    with stage.plugin.node.lock:
        recall(stage, "batch")
        stage.set_status(pod, phase="Failed")
    event = stage.wait_for_event(pod, "GpuMemoryRecalled")
    assert event["message"].startswith("container app: ending its GPU processes")
    assert (event["type"], event["metadata"]["namespace"], event["source"]["host"]) == (
        "Warning",
        "team",
        "node1",
    )


def test_recalls_of_cus_make_one_event_which_is_seldom_updated(stage, monkeypatch):
    monkeypatch.setattr(events, "REPEAT_SECONDS", 0)
    pod = start_pod(stage, None, "batch")
    with stage.host.registry.opened(stage.slice_of("batch").id) as folder:
        slice_folder.note_cu_recall(folder)
        event = stage.wait_for_event(pod, "GpuCusRecalled")
        slice_folder.note_cu_recall(folder)
        slice_folder.note_cu_recall(folder)
    recall(stage, "batch")
    stage.wait_for_event(pod, "GpuMemoryRecalled")
    assert (event["type"], event["count"]) == ("Normal", 1)
    monkeypatch.setattr(events, "ROUTINE_REPEAT_SECONDS", 0)
    wait_for(lambda: event["count"] == 3, "the update")
    assert event["message"].startswith("container app: gave back borrowed CUs 3 times")


def test_an_event_outlasts_an_outage_and_is_updated_instead_of_repeated(stage, monkeypatch, caplog):
    pod = start_pod(stage, None, "batch")
    stage.api.fault = lambda _, path: 503 if "/events" in path else None
    recall(stage, "batch")
    wait_for(lambda: "events on pods may be missing" in caplog.text)
    stage.api.fault = lambda *_: None
    event = stage.wait_for_event(pod, "GpuMemoryRecalled")
    message, event["message"] = event["message"], "stale"
    stage.start()
    wait_for(lambda: event["message"] == message, "the new plugin to update it")

    subject, warn = events.Subject("team", "other", "1"), stage.plugin.node.events.warn
    warn(subject, "Often", "first")
    often = stage.wait_for_event({"metadata": {"uid": "1"}}, "Often")
    warn(subject, "Often", "second", 2)
    warn(subject, "Later", "sent after it")
    stage.wait_for_event({"metadata": {"uid": "1"}}, "Later")
    assert (often["message"], len(stage.api.events)) == ("first", 3)
    monkeypatch.setattr(events, "REPEAT_SECONDS", 0)
    wait_for(lambda: (often["message"], often["count"]) == ("second", 2), "the update")
