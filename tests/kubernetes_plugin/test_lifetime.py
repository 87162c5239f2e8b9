"""Restarts, outages, lost GPUs and the end of pods."""

from __future__ import annotations

import itertools
import signal
import subprocess

import pytest

import vgpu_shim
from kubernetes_plugin.api_server import HANG_UP
from kubernetes_plugin.hami_model import LOCK, PHASE, REGISTER, container
from support import DEADLINE_SECONDS, wait_for
from support.bench import SCRIPTS
from vgpu.hardware.uevents import GpuEvent
from vgpu.usage.accounts import read_accounts

GPU = "amd.com/gpu"
QUARTER = container(memory_mib=1024, cores=25)


def health(stage):
    return [gpu["health"] for gpu in stage.registered()], len(stage.kubelet.healthy(GPU))


def test_grants_outlast_the_plugin_and_the_kubelet(stage):
    first = stage.run("first", QUARTER)
    stage.run("ends-unseen", QUARTER)
    stage.stop()
    stage.delete("ends-unseen")
    stage.start()
    stage.kubelet.stop()
    stage.kubelet.start()
    wait_for(lambda: stage.kubelet.healthy(GPU), "a new registration")
    stage.kubelet.hang_up()
    wait_for(lambda: stage.kubelet.healthy(GPU), "another registration")
    assert stage.run("second", QUARTER).shares == [(0, 1024, "76-151")]
    assert first.grant_path.exists()


def test_slices_are_back_after_a_reboot_before_anything_is_offered(stage):
    stage.run("ends-unseen", QUARTER)
    given = stage.run("pod", container(gpus=2, memory_mib=2048, cores=25), gpus=[1, 0])
    stage.reboot()
    stage.delete("ends-unseen")
    given.grant_path.with_name("ledger").mkdir(parents=True)  # as containerd does with a missing mount
    stage.start()
    assert stage.shares_in(given.grant_path) == given.shares == [(1, 2048, "0-75"), (0, 2048, "76-151")]
    assert given.grant_path.with_name("ledger").is_file()
    assert stage.owners() == ["team/pod/app"]
    assert stage.run("new", container(memory_mib=1024, cores=50)).shares == [(0, 1024, "152-303")]


@pytest.mark.parametrize(
    "sign",
    [
        {"conditions": [{"type": "PodReadyToStartContainers", "status": "False"}]},
        {"initContainerStatuses": [{"name": "warm", "state": {"terminated": {"exitCode": 1}}}]},
    ],
)
def test_an_init_container_that_runs_again_gets_its_slice_back_once_it_is_free(stage, caplog, sign):
    pod = stage.schedule("pod", QUARTER, init=[container("warm", 1, 4096, 50)])
    warm = stage.admit(pod)["warm"]
    stage.finish_init(pod, "warm")
    assert stage.run("other", QUARTER).shares == [(0, 1024, "76-151")]
    stage.set_status(pod, **sign)
    wait_for(lambda: "pod team/pod is refused its GPU" in caplog.text)
    assert "container warm: refused its GPU" in stage.wait_for_event(pod, "GpuSliceRefused")["message"]
    assert not warm.grant_path.exists()

    stage.delete("other")
    wait_for(warm.grant_path.exists, "the grant to come back")
    assert stage.shares_in(warm.grant_path) == warm.shares
    stage.set_status(pod, conditions=[])
    stage.finish_init(pod, "warm")
    wait_for(lambda: len(read_accounts(stage.host.registry.state).slices) == 3, "a record of each run")
    assert stage.owners() == ["team/pod/app"]


@pytest.mark.parametrize("end", ["Succeeded", "Failed", "deleted", "replaced"])
def test_a_slice_ends_with_its_pod(stage, end):
    given = stage.run("pod", QUARTER)
    if end == "deleted":
        stage.delete("pod")
    elif end == "replaced":
        stage.add_pod("pod", QUARTER)
    else:
        stage.set_status(stage.api.pods["pod"], phase=end)
    wait_for(lambda: not given.grant_path.exists(), "the grant to go")
    stage.wait_for_owners()


def test_a_deleted_pods_process_keeps_its_cus_until_it_ends(stage):
    with stage.run("old", QUARTER).grant_path.open("rb") as grant:
        vgpu_shim.hold(grant.fileno())
        stage.delete("old")
        assert stage.run("new", QUARTER).shares == [(0, 1024, "76-151")]
    assert stage.run("newer", QUARTER).shares == [(0, 1024, "0-75")]


def test_the_lock_of_a_pod_that_the_kubelet_refused_is_cleared(stage):
    pod = stage.schedule("pod", QUARTER)
    stage.start()
    assert stage.lock
    stage.set_status(pod, phase="Failed")
    wait_for(lambda: stage.lock is None, "the lock to go")


def test_a_lock_that_changes_hands_during_its_release_stays(stage):
    pod, successor = stage.schedule("pod", QUARTER), "2026-08-21T08:20:39Z,team,next"

    def take_over(method, path):
        if method == "PATCH" and "/nodes/" in path:
            stage.api.annotate(stage.api.node, {LOCK: successor})

    stage.api.fault = take_over
    stage.allocate(pod)
    assert stage.lock == successor


@pytest.mark.parametrize(
    ("method", "status"), [("GET", 503), ("GET", HANG_UP), ("PATCH", 409), ("PATCH", 429)]
)
def test_outages_and_conflicts_are_retried(stage, method, status):
    pod, turns = stage.schedule("pod", QUARTER), itertools.cycle([status, None])
    stage.api.fault = lambda asked, _: next(turns) if asked == method else None
    assert stage.allocate(pod).shares == [(0, 1024, "0-75")]
    stage.api.fault = lambda *_: None
    assert pod["metadata"]["annotations"][PHASE] == "success"
    wait_for(lambda: stage.lock is None, "the lock to go")


def test_an_outage_frees_nothing_and_missing_rights_are_named(stage, caplog):
    stage.run("running", QUARTER)
    pod = stage.schedule("pod", QUARTER)
    stage.api.fault = lambda *_: 403
    assert "answered 403 Forbidden (see the RBAC rules" in stage.refusal(pod)
    wait_for(lambda: "will try again" in caplog.text)
    assert stage.owners() == ["team/running/app"]
    stage.api.fault = lambda *_: None
    wait_for(lambda: stage.lock is None, "the lock to go")


def test_a_deleted_registration_comes_back_and_the_node_changes_once_more(stage, monkeypatch):
    monkeypatch.setattr("vgpu.kubernetes.deviceplugin.hami.mode.REMINDER_SECONDS", 0)
    before = stage.registered()
    stage.api.annotate(stage.api.node, {REGISTER: None})
    wait_for(lambda: stage.registered() == before)
    wait_for(lambda: "vgpu/registered-at" in stage.api.node["metadata"]["annotations"])


def test_a_lost_gpu_is_unhealthy_and_given_to_nobody(stage):
    pod = stage.schedule("pod", QUARTER, gpus=[0])
    nodes = [stage.host.sysroot / f"dev/dri/renderD{gpu.render_minor}" for gpu in stage.gpus]
    nodes[0].unlink()
    wait_for(lambda: health(stage) == ([False, True], 13))
    assert f"{stage.gpus[0].id} is lost" in stage.refusal(pod)
    assert stage.run("other", QUARTER).shares == [(1, 1024, "0-75")]
    stage.stop()
    nodes[1].unlink()
    stage.start()
    assert health(stage) == ([False, False], 0)
    for node in nodes:
        node.touch()
    wait_for(lambda: health(stage) == ([True, True], 26))


def test_a_reset_gpu_is_unhealthy_for_a_while_and_a_hung_one_until_it_is_bound_again(make_stage, monkeypatch):
    stage = make_stage("mi300x+mi210").start()  # not one hive
    first, second = (f"/devices/pci0000:00/{gpu.pci_address}/drm/card0" for gpu in stage.gpus)
    stage.plugin.note_gpu_event(GpuEvent("change", first, "none"))
    wait_for(lambda: health(stage) == ([False, True], 13))
    monkeypatch.setattr("vgpu.kubernetes.health.RECOVERY_SECONDS", 0)
    stage.plugin.note_gpu_event(GpuEvent("change", second, "rebind"))
    stage.plugin.note_gpu_event(GpuEvent("change", first, "none"))
    wait_for(lambda: health(stage) == ([True, False], 13))
    stage.plugin.note_gpu_event(GpuEvent("bind", second))
    wait_for(lambda: health(stage) == ([True, True], 26))


def test_the_admin_file_shapes_the_offer(make_stage):
    stage = make_stage()
    (stage.folder / "admin.toml").write_text('held_back_memory = "10G"\nexcluded_gpus = [0]')
    (offered,) = stage.start().registered()
    assert (offered["id"], offered["devmem"]) == (
        stage.gpus[1].id,
        (stage.gpus[1].memory_bytes >> 20) - 10240,
    )


def test_the_command_serves_until_it_is_told_to_stop(make_stage):
    stage = make_stage()
    options = [f"--kubeconfig={stage.kubeconfig}", f"--kubelet-dir={stage.folder}", "--node-name=node1"]
    command = [SCRIPTS / "vgpu", "device-plugin", "--simulate=mi300x:2", "--slices-per-gpu=3", *options]
    command.append(f"--probe-dir={stage.folder}")
    with subprocess.Popen(command, env=stage.environ, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: len(stage.kubelet.healthy(GPU)) == 6, "the plugin to register")
            assert stage.run("pod", QUARTER).shares == [(0, 1024, "0-75")]
            wait_for((stage.folder / "ready").exists, "it to be ready")
            stage.kubelet.stop()
            wait_for(lambda: not (stage.folder / "ready").exists(), "it to miss the kubelet")
            assert (stage.folder / "alive").exists()
        finally:
            process.send_signal(signal.SIGTERM)
        assert "to container app of pod team/pod" in process.communicate(timeout=DEADLINE_SECONDS)[1]
    assert (process.returncode, stage.owners()) == (0, ["team/pod/app"])
