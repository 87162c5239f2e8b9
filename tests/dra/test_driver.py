"""The driver's life and its faults, which a real cluster is too slow to show."""

import shutil
import signal
import subprocess

import pytest

import vgpu_shim
from dra.manifests import DRIVER, opaque
from support import DEADLINE_SECONDS, wait_for
from support.bench import SCRIPTS
from vgpu.base.units import GIB
from vgpu.hardware.uevents import GpuEvent
from vgpu.kubernetes import claims
from vgpu.placement.place import place
from vgpu.registry.entry import find_entry
from vgpu.request.parse import parse_request
from vgpu.slices import book

WHOLE = (195584, 304)


def refusal(stage, claim):
    with pytest.raises(Exception, match=r"^vgpu: ") as caught:
        stage.prepare(claim)
    assert stage.cdi_spec(claim) is None
    assert claim["uid"] not in stage.driver.node.store.by_uid
    return str(caught.value)


def on_host(stage, name, **sizing):
    return book.book(stage.host, parse_request(gpu=0, **sizing), book.Description(name))


def test_a_claim_is_one_slice_and_both_calls_bear_repeating(stage):
    other = {"driver": "nic.example.com", "request": "nic"}
    results = [(1, "1Gi", 8, {"request": "gpu/big", "shareID": "s"}), (0, "2Gi", 76), (1, "1Gi", 9)]
    claim = stage.allocate("train", *results, ("eth0", None, None, other))
    answer = stage.prepare(claim)
    assert stage.prepare(claim) == answer

    assert stage.shares(claim) == [(1, 2048, "0-16"), (0, 2048, "0-75")]
    assert [(list(one.requests), one.share_id) for one in answer] == [
        (["gpu"], "s"),
        (["gpu"], ""),
        (["gpu"], ""),
    ]
    spec = stage.cdi_spec(claim)
    ids = [f"{spec['kind']}={device['name']}" for device in spec["devices"]]
    assert [one.cdi_ids[0] for one in answer] == ids
    assert len(set(ids)) == 3
    (record,) = stage.records()
    assert {"namespace": "team", "pod": "train", "container": "app"}.items() <= record.labels.items()

    stage.add_pod("heir", "train")
    with stage.api.changing():
        del stage.api.pods["train"]
    wait_for(lambda: stage.records()[0].labels["pod"] == "heir", "the slice to name its other pod")
    stage.unprepare(claim)
    stage.unprepare(claim)
    assert (stage.records(), stage.cdi_spec(claim)) == ([], None)


def test_parameters_set_the_terms_within_the_bounds(make_stage):
    stage = make_stage("mi300x").start(max_cores_percent=50, max_priority="high")
    config = [
        opaque({"apiVersion": "gpu.resource.amd.com/v1alpha1", "kind": "GpuConfig", "priority": "low"}),
        opaque(
            {"maxMemory": "8Gi", "max-cores": 100, "lend": ["cores"], "priority": "high"}, requests=["gpu"]
        ),
        opaque({"lend": "memory"}, requests=["gpu/unchosen"]),
        {"opaque": {"driver": "nic.example.com", "parameters": {"mtu": 9000}}},
    ]
    stage.run("web", (0, "1Gi", 76), config=config)
    (record,) = stage.records()
    (own,) = record.allocations
    assert (own.max_memory_bytes, own.max_cus, record.priority) == (8 * GIB, 152, "high")
    assert (record.lends_cores, record.lends_memory) == (True, False)
    message = stage.event_message("web", "GpuTermsNotMet")
    assert "this cluster allows at most 50; no agent is running" in message

    idle = stage.run("idle", (0, "1Gi", 8), config=[opaque({"best-effort": True})])
    assert stage.shares(idle) == [(0, 1024, "")]
    assert [one.allocations[0].is_best_effort for one in stage.records()] == [True, False]
    admin = stage.run("watch", (0, "16Mi", 8, {"adminAccess": True}))
    assert (stage.grant_path(admin), len(stage.records())) == (None, 2)
    assert (
        stage.cdi_spec(admin)["devices"][0]["containerEdits"]["deviceNodes"][0]["path"]
        == "/dev/dri/renderD128"
    )


def test_a_claim_that_cannot_be_served_is_refused_with_the_reason_and_leaves_nothing(stage):
    small = (0, "1Gi", 16)
    for results, parameters, reason in [
        ([small], {"max-core": 50}, "unknown key 'max-core' (did you mean max-cores?)"),
        ([small], {"max-memory": "lots"}, "max-memory"),
        ([small], ["lend"], "it must be a mapping"),
        ([small], {"best-effort": True}, 'request computeUnits: "0"'),
        ([small, (1, "1Gi", 8, {"adminAccess": True})], {}, "with and without adminAccess"),
        ([("gpu-0-128", "1Gi", 8)], {}, "its GPU gpu-0-128 is gone"),
        ([(0, "1Gi", 8, {"pool": "node2"})], {}, "no device of gpu.amd.com on node node1"),
        ([small, (1, "192Gi", 8)], {}, "191 GiB can be booked"),
    ]:
        assert reason in refusal(stage, stage.allocate("bad", *results, config=[opaque(parameters)]))
    claim = stage.allocate("good", small)
    assert "has been deleted" in refusal(stage, claim | {"uid": "its-predecessor"})
    stage.api.fault = lambda method, path: 503
    assert "503" in refusal(stage, claim)
    stage.api.fault = lambda method, path: None
    assert stage.records() == []

    second = stage.allocate("second", small, pod=False)
    stage.add_pod("greedy", "good", "second")
    assert "names the claims good and second" in refusal(stage, second)
    stage.prepare(claim)  # for the sake of its other pod
    stage.add_pod("modest", "second")
    stage.prepare(second)
    assert "only one slice" in stage.event_message("greedy", "GpuSliceRefused")


def test_the_capacity_is_what_the_host_leaves(stage):
    stage.run("first", (0, "4Gi", 76))
    fixed = on_host(stage, "fixed", memory="10G", cus=28)
    stage.wait_for_capacities((185344, 276), WHOLE)
    assert "held by first-" in refusal(stage, stage.allocate("late", (0, "1Gi", 228)))

    # A shared pool has all other CUs, and gives up all but a tenth of the GPU.
    pooled = on_host(stage, "pooled", memory="1G")
    stage.wait_for_capacities((184320, 246), WHOLE)
    second = stage.run("second", (0, "1Gi", 170))

    def pool_cus():
        return find_entry(stage.host.registry.live_entries(), "pooled").allocations[0].cus

    assert pool_cus() == 30
    stage.unprepare(second)
    assert pool_cus() == 200
    for lease in (fixed, pooled):
        lease.release(processes_may_remain=False)
    stage.wait_for_capacities(WHOLE, WHOLE)


def test_the_slice_of_a_device_plugins_pod_counts_until_that_pod_ends(stage):
    host = stage.host
    stage.add_pod("old")
    allocations = place(parse_request(gpu=0, memory="1G", cus=76), host.gpus(), [], host.policy())
    content = claims.new_pod_record("old", allocations, host.policy())
    with host.transaction() as change:
        change.add(content._replace(labels={claims.POD_UID: stage.api.pods["old"]["metadata"]["uid"]}))
    stage.driver.node.follow_pods()
    stage.wait_for_capacities((194560, 228), WHOLE)
    with stage.api.changing():
        stage.api.pods["old"]["status"] = {"phase": "Succeeded"}
    stage.wait_for_capacities(WHOLE, WHOLE)


def test_a_slice_whose_process_lingers_stays_booked_and_is_taken_up_again(stage):
    claim = stage.run("job", (0, "1Gi", 76))
    path = stage.grant_path(claim)
    with path.open("rb") as grant:
        vgpu_shim.hold(grant.fileno())
        stage.unprepare(claim)
        stage.wait_for_capacities((194560, 228), WHOLE)
        stage.prepare(claim)
        assert stage.grant_path(claim) == path
    stage.wait_for_capacities(WHOLE, WHOLE)


def test_claims_outlive_the_driver_and_a_reboot_and_end_with_their_objects(stage):
    kept, deleted, moved = (stage.run(name, (0, "1Gi", 16)) for name in ("kept", "deleted", "moved"))
    path = stage.grant_path(kept)
    stage.start()
    stage.prepare(kept)
    assert stage.grant_path(kept) == path

    stage.stop()
    shutil.rmtree(stage.host.registry.folder)
    shutil.rmtree(stage.folder / "cdi")
    (stage.folder / f"plugins/{DRIVER}/claims/damaged.json").write_text("{")
    stage.api.fault = lambda method, path: 503
    stage.start()
    wait_for(lambda: all(map(stage.grant_path, (kept, deleted, moved))), "the slices, with no API server")
    assert sorted(stage.shares(claim)[0][2] for claim in (kept, deleted, moved)) == ["0-15", "16-31", "32-47"]

    del stage.api.claims["deleted"]
    stage.allocate("moved", (1, "2Gi", 8))
    stage.api.fault = lambda method, path: None
    wait_for(lambda: stage.shares(moved) == [(1, 2048, "0-7")], "its slice to follow the claim")
    wait_for(lambda: len(stage.records()) == 2 and stage.cdi_spec(deleted) is None, "the release")

    stage.stop()
    path = stage.grant_path(kept)
    shutil.rmtree(stage.folder / "plugins")
    del stage.api.claims["moved"]["status"]
    stage.start()
    wait_for(lambda: len(stage.records()) == 1, "the slice of a claim that is no longer allocated to end")
    stage.wait_for_capacities(WHOLE, WHOLE)
    assert stage.grant_path(kept) == path


def test_the_resource_slice_and_the_sockets_come_back(make_stage):
    stage = make_stage()
    for name, pool in (("amds", "node1"), ("extra", "other")):
        spec = {"pool": {"name": pool, "generation": 7}, "devices": []}
        stage.api.slices[name] = {"metadata": {"name": name, "resourceVersion": "0"}, "spec": spec}
    stage.start().wait_for_capacities(WHOLE, WHOLE)
    assert [one["spec"]["pool"]["generation"] for one in stage.api.slices.values()] == [8]
    wait_for((stage.folder / "ready").exists, "the driver to be ready")

    with stage.api.changing():
        stage.api.slices.clear()
    stage.wait_for_capacities(WHOLE, WHOLE)
    (published,) = stage.api.slices.values()
    assert published["metadata"]["ownerReferences"][0]["uid"] == "the-node"
    (stage.folder / f"plugins_registry/{DRIVER}-reg.sock").unlink()
    stage.register()
    assert stage.shares(stage.run("job", (0, "1Gi", 8))) == [(0, 1024, "0-7")]


def test_without_the_gate_it_says_so_and_offers_only_whole_gpus(make_stage, caplog):
    stage = make_stage()
    stage.api.has_gate = False
    lease = on_host(stage, "host", memory="1G", cus=8)
    stage.start().wait_for_capacities(WHOLE)
    assert caplog.text.count("switch on the feature gate DRAConsumableCapacity") == 1
    assert stage.shares(stage.run("job", (0,))) == [(1, 195584, "")]
    assert "DRAConsumableCapacity" in stage.event_message("job", "GpuNotShared")

    stage.api.has_gate = True
    stage.wait_for_capacities((194560, 296), WHOLE)
    assert all(device["allowMultipleAllocations"] for device in stage.devices().values())
    lease.release(processes_may_remain=False)


def test_for_the_scheduler_of_1_34_each_gpu_with_the_most_of_something_comes_first(make_stage, monkeypatch):
    monkeypatch.setattr("vgpu.kubernetes.dra.publisher.TURN_SECONDS", 0.07)
    stage = make_stage("mi300x:3")
    stage.api.release = "v1.34.3-eks-1"
    full, memory, cus = wait_for(stage.start().devices)
    stage.run("job", (full, "100Gi", 200), (memory, "1Gi", 200))
    wait_for(lambda: list(stage.devices()) == [cus, memory, full], "the idle GPU to lead")
    stage.run("other", (cus, "100Gi", 8))
    for order in ([memory, cus, full], [cus, memory, full]):
        wait_for(lambda: list(stage.devices()) == order, "the other's turn")  # noqa: B023


def test_after_a_switch_of_modes_no_claim_lands_on_a_partition_of_the_same_id(make_stage):
    stage = make_stage("mi300x:2")
    stage.host.machine.switch_partition(1, "DPX")
    card, half, _ = wait_for(stage.start().devices)
    old, late = stage.run("old", (half, "1Gi", 16)), stage.allocate("late", (half, "1Gi", 16))
    other = stage.run("other", (card, "1Gi", 16))
    stage.host.machine.switch_partition(1, "CPX")

    stage.wait_for_capacities(WHOLE, *[(23808, 38)] * 8)
    wait_for(lambda: stage.cdi_spec(old) is None, "its spec to be withdrawn")
    assert stage.health()[half] is False
    assert "other partitions now" in stage.event_message("old", "GpuSliceRefused")
    assert "is gone" in refusal(stage, late)
    new = stage.run("new", (1, "23808Mi", 38))
    assert stage.shares(new) == [(1, 23808, "")]

    stage.unprepare(new)
    stage.host.machine.switch_partition(1, "DPX")
    wait_for(lambda: stage.shares(old) == [(1, 1024, "0-15")], "the claim to have its partition again")
    assert stage.shares(other) == [(0, 1024, "0-15")]


def test_a_gpu_that_was_reset_takes_no_new_claim(make_stage):
    stage = make_stage("w7900:2").start()
    running, late = stage.run("running", (0, "1Gi", 8)), stage.allocate("late", (0, "1Gi", 8))
    sick, well = stage.devices()
    stage.driver.note_gpu_event(GpuEvent("change", f"/pci/{stage.host.gpus()[0].pci_address}/drm", "none"))
    wait_for(lambda: list(stage.devices()) == [well], "the GPU to be withdrawn")
    assert stage.health() == {sick: False, well: True}
    assert "was just reset" in refusal(stage, late)
    stage.prepare(running)


@pytest.mark.slow
def test_the_command_serves_until_sigterm_and_explains_a_wrong_folder(make_stage):
    stage = make_stage()
    command = [SCRIPTS / "vgpu", "dra", "--simulate", stage.spec, "--kubeconfig", stage.kubeconfig]
    command += ["--node-name=node1", "--cdi-dir", stage.folder / "cdi", "--kubelet-dir"]
    options = {"env": stage.environ, "stderr": subprocess.PIPE, "text": True}
    failed = subprocess.run([*command, stage.folder / "state"], **options)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "there is no kubelet at" in failed.stderr
    with subprocess.Popen([*command, stage.folder], **options) as process:
        try:
            stage.register()
            stage.run("job", (0, "1Gi", 8))
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(DEADLINE_SECONDS) == 0
    assert len(stage.records()) == 1
    assert not list((stage.folder / "plugins_registry").iterdir())
