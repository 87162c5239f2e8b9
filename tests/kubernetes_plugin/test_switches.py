"""The plugin follows a partition switch and a failed reset, of which no event tells it."""

from __future__ import annotations

import pytest

from kubernetes_plugin.hami_model import container
from support import wait_for
from vgpu.errors import VgpuError
from vgpu.hardware.topology import read_gpus
from vgpu.slices import partition

GPU, HALF = "amd.com/gpu", "amd.com/gpu-half"
HALVES = "resources: {gpu-half: {cores: 50, memory: 1G}}\nlayouts: [{slices: {gpu-half: 2}}]"
APP = container(gpus=0)


def switch(stage, gpu, mode):
    stage.host.machine.switch_partition(gpu, mode)
    stage.gpus = read_gpus(stage.host.sysroot)


def test_layouts_are_cut_anew_and_a_checkpoint_waits_for_its_mode(make_stage, caplog):
    stage = make_stage("mi300x-dpx+mi300x").start(HALVES)
    old_ids = stage.kubelet.healthy(HALF)
    old = stage.allocate(stage.add_pod("old", APP), resource=HALF, ids=[old_ids[2]])
    assert old.shares == [(1, 1024, "0-75")]
    stage.wait_for_owners("team/old/app")
    with pytest.raises(VgpuError, match=r"held by slice \S+ \(pod team/old\)"):
        partition.switch(stage.host, "0", "qpx")

    switch(stage, 0, "QPX")
    # The kubelet may ask before it has heard of the switch.
    assert "create the pod again" in stage.refusal(
        stage.add_pod("late", APP), resource=HALF, ids=[old_ids[0]]
    )
    wait_for(lambda: len(stage.kubelet.healthy(HALF)) == len(stage.kubelet.devices[HALF]) == 10)
    assert set(old_ids) & set(stage.kubelet.devices[HALF]) == set(old_ids[4:])
    same_id = [name for name in stage.kubelet.healthy(HALF) if name.startswith(stage.gpus[2].id)]
    new = stage.allocate(stage.add_pod("new", APP), resource=HALF, ids=same_id[:1])
    assert (new.shares, new.devices) == ([(2, 1024, "0-37")], old.devices)
    other = stage.allocate(stage.add_pod("other", APP), resource=HALF, ids=[old_ids[4]])
    assert other.shares == [(0, 1024, "0-151")]

    stage.reboot()
    stage.start(HALVES)
    assert "whose card is now in another partition mode" in caplog.text
    assert (old.grant_path.exists(), stage.shares_in(new.grant_path)) == (False, new.shares)

    switch(stage, 1, "DPX")
    wait_for(old.grant_path.exists, "the old grant to come back")
    assert stage.shares_in(old.grant_path) == [(2, 1024, "0-75")]
    wait_for(lambda: set(stage.kubelet.healthy(HALF)) == set(old_ids))


def test_hami_is_told_the_new_gpus_and_then_the_dead_ones(make_stage, monkeypatch):
    monkeypatch.setattr("vgpu.kubernetes.health.FRESH_SECONDS", 0.2)
    stage = make_stage("mi300x+mi210").start()

    def registered():
        return sorted((gpu["devcore"], gpu["health"]) for gpu in stage.registered())

    stage.run("old", container(memory_mib=1024, cores=100), gpus=[0])
    switch(stage, 0, "DPX")
    wait_for(lambda: registered() == [(104, True), (152, True), (152, True)])
    assert stage.run("new", container(memory_mib=1024, cores=50), gpus=[1]).shares == [(1, 1024, "0-75")]
    stage.host.machine.hang(2, locks_kfd=False)
    wait_for(lambda: registered() == [(104, True), (152, False), (152, False)])
    wait_for(lambda: len(stage.kubelet.healthy(GPU)) == 13)
