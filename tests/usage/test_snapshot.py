"""The snapshot's figures, held against the simulated driver's books."""

import json
import os
import shutil
import sys

import psutil
import pytest

import vgpu_shim
from cli.commands import ALICE, VGPU_RUN, become, host_of
from support import need_root, unshare
from support.client import GIB, MIB, Out
from usage.scenes import give_occupancy, holder, in_container, make_slice, named, snapshot_of
from vgpu.base.users import user_name
from vgpu.host import open_host
from vgpu.usage import observer
from vgpu.usage.observer import Observer
from vgpu.views import metrics


def test_a_real_program_is_accounted_to_the_byte_and_gone_at_the_first_read_after_a_kill(bench):
    client = make_slice(bench, "web", {"team": "vision"}, memory="4G", cores=25).client()
    client.allocate(GIB)
    client.check("hipMallocManaged", Out(), 64 * MIB, 1)
    client.check("hipStreamCreate", Out())
    assert client.try_allocate(8 * GIB)
    watcher = Observer(host_of(bench))

    snapshot = watcher.take()
    (gpu,), web = snapshot.gpus, named(snapshot, "web")
    (share,), (process,), (refusal,) = web.gpus, web.processes, web.recent_refusals
    assert share.used_bytes - share.managed_bytes == bench.used_bytes() == gpu.used_bytes == gpu.slices_bytes
    assert (share.application_bytes, share.managed_bytes, share.overdraft_bytes) == (GIB, 64 * MIB, 0)
    assert share.runtime_bytes == bench.used_bytes() - GIB
    assert (share.limit_bytes, share.refusals, share.cu_mask) == (4 * GIB, 1, (1 << gpu.cus // 4) - 1)
    assert (gpu.booked_bytes, gpu.booked_cus, gpu.outside_bytes) == (4 * GIB, gpu.cus // 4, 0)
    assert (gpu.temperature_celsius, gpu.power_watts) == (40, 100)
    assert (web.owner, web.labels) == (user_name(os.geteuid()), {"team": "vision"})
    assert process[:4] == (client.pid, None, psutil.Process(client.pid).name(), web.owner)
    assert (refusal.pid, refusal.request_bytes) == (client.pid, 8 * GIB)

    client.kill()
    after = watcher.take()
    assert (after.gpus[0].used_bytes, after.gpus[0].slices_bytes, after.slices[0].processes) == (0, 0, ())
    assert (after.slices[0].gpus[0].used_bytes, after.slices[0].gpus[0].refusals) == (0, 1)
    assert after.slices[0].gpus[0].peak_bytes >= share.used_bytes


@pytest.mark.parametrize("spec", ["mi210:2", "mi300x-cpx"])
def test_an_escape_shows_on_its_gpu_with_its_process(make_bench, spec):
    bench = make_bench(spec)
    holder(make_slice(bench, "web", gpu="1"), gpu=1)
    escape, _ = holder(bench, 256 * MIB, gpu=1)
    bench.light_client()  # has the driver open, and holds nothing
    snapshot = snapshot_of(bench)
    figures = [(gpu.used_bytes, gpu.slices_bytes, gpu.outside_bytes) for gpu in snapshot.gpus[:2]]
    assert figures == [(0, 0, 0), (bench.used_bytes(1), 64 * MIB, 256 * MIB)]
    (process,) = snapshot.outside_processes
    assert (process.pid, process.gpus[0][:2]) == (escape.pid, (bench.gpus[1].id, 256 * MIB))


def test_a_container_that_does_not_load_the_shim_is_named(bench):
    launcher = make_slice(bench, "web", {"pod": "alpine"})
    container = in_container(bench, "web")
    holder(launcher, launcher=container)
    outsider, _ = holder(bench, 16 * MIB)
    assert snapshot_of(bench).slices[0].gpus[0].unenforced_bytes is None

    static, _ = holder(bench, 32 * MIB, launcher=container)
    snapshot = snapshot_of(bench)
    assert {p.pid: p.unenforced_in for p in snapshot.outside_processes} == {
        outsider.pid: None,
        static.pid: "web",
    }
    assert "slice web: unenforced: its container holds 32 MiB" in bench.vgpu("ps").stderr
    text = metrics.render(
        Observer(host_of(bench)).take(False), metrics.Settings("node", False), True
    ).decode()
    (line,) = (line for line in text.splitlines() if line.startswith("vgpu_slice_memory_unenforced_bytes"))
    assert ('pod="alpine"' in line, float(line.split()[-1])) == (True, 32 * MIB)


def test_a_desktops_memory_is_outside_too(bench):
    bench.machine.hold_for_graphics(0, 300 * MIB)
    snapshot = snapshot_of(bench)
    assert (snapshot.gpus[0].outside_bytes, snapshot.outside_processes) == (300 * MIB, ())


def test_nested_slices_count_once(bench):
    inner = [VGPU_RUN, "--name", "inner", "--memory", "1G", "--"]
    client, _ = holder(make_slice(bench, "outer", memory="4G"), launcher=inner)
    holder(bench, 32 * MIB)
    snapshot = snapshot_of(bench)
    assert [(s.name, s.parent, s.gpus[0].used_bytes) for s in snapshot.slices] == [
        ("inner", "outer", 64 * MIB),
        ("outer", None, 64 * MIB),
    ]
    gpu = snapshot.gpus[0]
    assert (gpu.booked_bytes, gpu.slices_bytes, gpu.outside_bytes) == (4 * GIB, 64 * MIB, 32 * MIB)
    assert bench.vgpu("ps").stdout.count(f"{client.pid}  ") == 1


def test_a_slice_inside_a_bare_environment_counts_once(bench):
    holder(bench.hami(HIP_DEVICE_MEMORY_LIMIT="4g"), launcher=[VGPU_RUN, "--name", "inner", "--memory", "1G"])
    snapshot = snapshot_of(bench)
    outer, inner = snapshot.slices
    assert (outer.kind, inner.parent) == ("environment", outer.name)
    assert (snapshot.gpus[0].booked_bytes, snapshot.gpus[0].slices_bytes) == (4 * GIB, 64 * MIB)


def test_containers_with_bare_environments_are_found_and_their_first_processes_told_apart(make_bench):
    bench = make_bench(count=2)
    private_shm = ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$0"']
    container = [*unshare("--pid", "--fork", "--kill-child", "--mount-proc"), *private_shm]
    launcher = bench.hami(HIP_DEVICE_MEMORY_SHARED_CACHE=None, HIP_DEVICE_MEMORY_LIMIT="2g")
    web, _ = holder(
        launcher,
        gpu=1,
        launcher=container,
        HOSTNAME="web",
        ROCR_VISIBLE_DEVICES="1,0",
        HIP_DEVICE_MEMORY_LIMIT_0="1g",
        HSA_CU_MASK="0:0-15",
    )
    pod, _ = holder(launcher, 32 * MIB, launcher=container, HOSTNAME="pod-1", KUBERNETES_SERVICE_HOST="x")

    snapshot = snapshot_of(bench)
    by_pid = {found.processes[0].pid: found for found in snapshot.slices}
    assert [found.processes[0].namespace_pid for found in snapshot.slices] == [1, 1]
    assert [(s.gpu, s.limit_bytes, s.cu_mask, s.used_bytes) for s in by_pid[web.pid].gpus] == [
        (bench.gpus[1].id, GIB, 0xFFFF, bench.used_bytes(1)),
        (bench.gpus[0].id, 2 * GIB, bench.gpus[0].all_cus_mask, 0),
    ]
    assert (by_pid[web.pid].labels["hostname"], by_pid[pod.pid].labels["pod"]) == ("web", "pod-1")
    assert by_pid[pod.pid].gpus[0].used_bytes == bench.used_bytes(0)
    assert ([gpu.outside_bytes for gpu in snapshot.gpus], snapshot.outside_processes) == ([0, 0], ())
    web.kill()
    assert [found.processes[0].pid for found in snapshot_of(bench).slices] == [pod.pid]


def test_a_bare_ledger_that_a_fifo_has_replaced_is_still_read(bench):
    launcher = bench.hami()
    holder(launcher)
    watcher = Observer(host_of(bench))
    (before,) = watcher.take().slices
    launcher.ledger_path.unlink()
    os.mkfifo(launcher.ledger_path)
    assert watcher.take().slices == snapshot_of(bench).slices == (before,)
    assert (before.gpus[0].limit_bytes, before.gpus[0].used_bytes) == (None, bench.used_bytes())


def test_a_process_in_another_pid_namespace_has_its_host_pid_and_its_occupancy(bench):
    launcher = make_slice(bench, "web")
    inside, _ = holder(launcher, launcher=unshare("--pid", "--fork", "--kill-child", "--mount-proc"))
    beside, _ = holder(launcher)
    assert snapshot_of(bench).slices[0].gpus[0].occupied_cus is None
    give_occupancy(bench, inside, 30)
    give_occupancy(bench, beside, 4)
    (web,) = snapshot_of(bench).slices
    assert [(p.pid, p.namespace_pid, p.gpus[0].occupied_cus) for p in web.processes] == [
        (inside.pid, 1, 30),
        (beside.pid, None, 4),
    ]
    assert web.gpus[0].occupied_cus == 34


def copied_tree(bench):
    """The driver's files as they are now, and a host that reads only that copy."""
    bench.machine.refresh_sysfs()
    sysroot = shutil.copytree(bench.sysroot, bench.folder / "copy", symlinks=True)
    host = open_host(None, {"VGPU_SYSROOT": str(sysroot)})
    host.registry = host_of(bench).registry
    return sysroot, host


def test_what_sysfs_lacks_is_absent_and_not_zero(make_bench):
    bench = make_bench(count=2)
    holder(make_slice(bench, "web", gpu="0"))
    escape, _ = holder(bench, 32 * MIB)
    sysroot, host = copied_tree(bench)
    (sysroot / f"sys/class/kfd/kfd/proc/{escape.pid}/vram_{bench.gpus[1].gpu_id}").unlink()
    for card in (sysroot / "sys/bus/pci/devices").iterdir():
        shutil.rmtree(card / "hwmon")
        (card / "mem_info_vram_used").unlink()
        (card / "gpu_busy_percent").write_text("garbage")
    gpu = Observer(host).take().to_json()["gpus"][0]
    assert (gpu["used_bytes"], gpu["outside_bytes"]) == (96 * MIB, 32 * MIB)
    assert not gpu.keys() & {"busy_percent", "temperature_celsius", "power_watts", "resets"}

    shutil.rmtree(sysroot / "sys/class/kfd/kfd/proc")
    snapshot = Observer(host).take().to_json()
    assert not snapshot["gpus"][0].keys() & {"used_bytes", "outside_bytes"}
    assert "outside_processes" not in snapshot
    assert snapshot["slices"][0]["gpus"][0]["used_bytes"] == 64 * MIB


def test_a_reader_inside_a_container_takes_the_hosts_pids_for_no_escape(bench):
    client, _ = holder(make_slice(bench, "web"))
    sysroot, host = copied_tree(bench)
    processes = sysroot / "sys/class/kfd/kfd/proc"
    (processes / str(client.pid)).rename(processes / "4194000")
    snapshot = Observer(host).take()
    assert (snapshot.gpus[0].outside_bytes, snapshot.outside_processes) == (0, ())


def test_the_topology_is_read_again_after_a_while(make_bench, monkeypatch):
    bench = make_bench(count=2)
    make_slice(bench, "web", gpu="1")
    sysroot, host = copied_tree(bench)
    monkeypatch.setattr(observer, "RESCAN_SECONDS", 0)
    watcher = Observer(host)
    assert len(watcher.take().gpus) == 2
    (sysroot / f"dev/dri/renderD{bench.gpus[1].render_minor}").unlink()
    snapshot = watcher.take()
    assert (len(snapshot.gpus), snapshot.slices[0].gpus[0].used_bytes) == (1, None)


def test_an_unprivileged_reader_sees_roots_limits_and_invents_no_use(bench):
    need_root()
    holder(make_slice(bench, "web"))
    # The checkout may be root's alone, so the modules are loaded first.
    script = (
        "import json, os; from vgpu.host import open_host; from vgpu.usage.observer import Observer;"
        f"observer = Observer(open_host()); observer.take(); os.setresuid(*[{ALICE}] * 3);"
        "print(json.dumps(observer.take().to_json()))"
    )
    done = bench.run(sys.executable, "-c", script, LD_PRELOAD=None)
    snapshot = json.loads(done.stdout or pytest.fail(done.stderr))
    assert [problem["reason"] for problem in snapshot["errors"]] == ["denied"]
    assert snapshot["slices"][0]["gpus"][0].keys() == {"gpu", "limit_bytes", "shares_cus", "cus", "cu_list"}
    assert (snapshot["gpus"][0]["used_bytes"], "outside_bytes" in snapshot["gpus"][0]) == (64 * MIB, False)


def test_a_reader_that_may_not_see_namespaces_still_finds_the_host_pid(bench):
    client, _ = holder(make_slice(bench, "web"), launcher=unshare("--pid", "--fork", "--kill-child"))
    done = bench.run(*become(ALICE), "vgpu", "ps", "--json", LD_PRELOAD=None)
    snapshot = json.loads(done.stdout or pytest.fail(done.stderr))
    assert (snapshot["slices"][0]["processes"][0]["pid"], snapshot["outside_processes"]) == (client.pid, [])


def test_a_folders_ledger_has_no_grant_of_its_own(bench):
    launcher = bench.make_slice(GIB)
    with launcher.ledger_path.open("rb") as ledger:
        assert vgpu_shim.read_environment_grant(ledger.fileno()) is None
        holder(launcher)
        assert vgpu_shim.read_environment_grant(ledger.fileno()) is None
