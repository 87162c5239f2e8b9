"""The DRA driver follows a partition switch and a reset, of which no event tells it."""

from __future__ import annotations

import pytest

from dra.stage import RefusedError
from support import wait_for
from support.partitions import assert_gets_no_gpu, container_of, where_it_runs
from vgpu.errors import VgpuError
from vgpu.slices import partition


def container(bench, stage, claim):
    edits = wait_for(lambda: stage.cdi_spec(claim), "the claim's spec")["containerEdits"]
    return container_of(bench, edits)


def test_a_claim_waits_for_its_mode_and_new_claims_get_the_new_devices(make_bench, make_stage):
    bench, stage = make_bench("mi300x-dpx+mi300x"), make_stage("mi300x-dpx+mi300x")
    stage.environ["VGPU_STATE_DIR"] = str(bench.state)
    old_gpu, other_gpu, first_cus = bench.gpus[1], bench.gpus[2], {frozenset(range(16))}
    old_names = list(wait_for(stage.start().devices, "the devices"))
    old, other = stage.run("old", (1, "1Gi", 16)), stage.run("other", (2, "1Gi", 16))
    late = stage.allocate("late", (0, "1Gi", 16))
    running, neighbour = container(bench, stage, old), container(bench, stage, other)
    with pytest.raises(VgpuError, match=r"held by slice \S+ \(pod team/old\)"):
        partition.switch(stage.host, "0", "qpx")

    bench.machine.switch_partition(0, "QPX")
    assert_gets_no_gpu(bench, running.client())
    with pytest.raises(RefusedError, match="is gone"):
        stage.prepare(late)
    stage.wait_for_capacities((191 << 10, 304), *[(47 << 10, 76)] * 4)
    assert set(stage.devices()) & set(old_names) == {old_names[2]}
    assert stage.cdi_spec(old) is None
    assert stage.health()[old_names[1]] is False
    assert where_it_runs(bench, neighbour.client()) == (other_gpu.id, 304, first_cus)
    new = stage.run("new", (2, "1Gi", 16))
    assert where_it_runs(bench, container(bench, stage, new).client()) == (old_gpu.id, 76, first_cus)

    stage.stop()
    bench.machine.switch_partition(1, "DPX")
    stage.start()
    wait_for(lambda: set(stage.devices()) == set(old_names), "the old devices")
    assert (stage.cdi_spec(new), stage.shares(old)) == (None, [(2, 1024, "0-15")])
    assert where_it_runs(bench, running.client()) == (old_gpu.id, 152, first_cus)


def test_a_reset_withdraws_the_hive_and_leaves_its_claims_their_slices(make_stage, monkeypatch):
    monkeypatch.setattr("vgpu.kubernetes.health.FRESH_SECONDS", 0)
    monkeypatch.setattr("vgpu.kubernetes.health.RECOVERY_SECONDS", 0)
    stage = make_stage("mi300x-dpx+mi300x+w7900").start()
    claim = stage.run("pod", (1, "1Gi", 16))
    names, grant_path = list(stage.devices()), stage.grant_path(claim)
    grant_inode = grant_path.stat().st_ino

    stage.host.machine.hang(2, locks_kfd=False)
    wait_for(lambda: list(stage.devices()) == names[3:], "only the Radeon to be offered")
    assert [stage.health()[name] for name in names] == [False, False, False, True]
    stage.host.machine.recover(2)
    wait_for(lambda: list(stage.devices()) == names, "the hive to come back")
    assert (stage.grant_path(claim), grant_path.stat().st_ino) == (grant_path, grant_inode)
