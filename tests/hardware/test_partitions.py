"""`vgpu partition`, and what becomes of slices when anyone switches a card."""

import errno
import json
import os
import shutil

import pytest

from cli.commands import assert_refused, host_of
from support.partitions import assert_gets_no_gpu, container_of, where_it_runs
from vgpu.diagnosis import doctor
from vgpu.errors import VgpuError
from vgpu.hardware import partitions
from vgpu.host import open_host
from vgpu.registry import record
from vgpu.request.parse import parse_request
from vgpu.slices import book, partition, standing, update
from vgpu.usage.observer import Observer

OTHER_MODE = "whose card is now in another partition mode"


def create(host, name, gpu, **sizing):
    standing.create(host, parse_request(gpu=gpu.id, **{"memory": "1G", **sizing}), book.Description(name))


def test_old_grants_stay_off_the_new_nodes_and_work_again_after_a_switch_back(make_bench):
    bench = make_bench("mi300x-dpx:2")
    host, (_, old, other, _) = host_of(bench), bench.gpus
    first_cus = {frozenset(range(16))}
    done = bench.vgpu("create", "web", "--gpu=1", "--memory=1G", "--cus=16", "--cdi-dir=cdi")
    assert done.returncode == 0, done.stderr
    edits = json.loads((bench.folder / "cdi/vgpu-web.json").read_text())["devices"][0]["containerEdits"]
    container = container_of(bench, edits)
    # Two shells in slices: neither has opened the driver, so neither keeps anyone from switching.
    shell, neighbour = (
        bench.run_client("--gpu", gpu.id, "--memory=1G", "--cu-mask=0:16-31") for gpu in (old, other)
    )
    observer = Observer(host)
    observer.take()

    bench.machine.switch_partition(0, "QPX")
    assert_gets_no_gpu(bench, shell)
    assert_gets_no_gpu(bench, container.client())
    assert_refused(bench.vgpu_run("--slice=web", "--", "true"), f"is on {old.id}, {OTHER_MODE}")
    # The other card's GPUs have new indices, by which its slice was exported.
    assert where_it_runs(bench, neighbour) == (other.id, 152, {frozenset(range(16, 32))})
    # The partition that has the old one's id is wholly free, also to those who looked before the switch.
    assert [gpu.cus for gpu in observer.take().gpus] == [152, 152, 76, 76, 76, 76]
    create(host, "new", old, cus=16)
    assert where_it_runs(bench, bench.run_client("--slice=new")) == (old.id, 76, first_cus)
    assert f"{old.id}-former" in bench.vgpu("ps", "--json").stdout

    assert_refused(bench.vgpu("partition", "2", "dpx"), "/new (see vgpu kill and vgpu remove)", status=1)
    standing.remove(host, "new")
    done = bench.vgpu("partition", old.pci_address, "dpx")
    assert (done.returncode, done.stderr) == (0, "")
    assert f"is now in DPX mode, as 2 GPUs:\n  GPU 2  {old.id[:-1]}0  152 CUs  96 GiB\n" in done.stdout
    assert where_it_runs(bench, container.client()) == (old.id, 152, first_cus)
    assert where_it_runs(bench, bench.run_client("--slice=web")) == (old.id, 152, first_cus)


@pytest.mark.driver_only
def test_a_stored_slice_keeps_its_mode_through_reboots_and_rewrites(make_bench):
    bench = make_bench("mi300x-dpx")
    host = host_of(bench)
    create(host, "web", bench.gpus[0], cus=16)
    (entry,) = host.registry.live_entries()
    stored = entry.record.encode()
    bench.machine.switch_partition(0, "QPX")
    shutil.rmtree(host.registry.folder / entry.id)  # a reboot
    with pytest.raises(VgpuError, match=OTHER_MODE):
        standing.join(host, "web")
    with pytest.raises(VgpuError, match=OTHER_MODE):
        update.resize(host, "web", parse_request(memory="2G"))
    assert OTHER_MODE in doctor._slices(host).detail
    assert record.decode(stored, host.gpus()).encode() == stored
    # An older release stored no size.
    sizeless = stored.replace(b', "xcds": 4', b"")
    assert sizeless != stored
    assert record.decode(sizeless, host.gpus()).allocations[0].gpu.id.endswith("-former")
    assert record.decode(sizeless, bench.gpus).allocations[0].gpu == bench.gpus[0]

    partition.switch(host, "0", "DPX")
    standing.join(host, "web").release(processes_may_remain=False)
    # KFD can give a node that comes back another gpu_id.
    with host.transaction() as change:
        change.update(change.live[0], change.live[0].record._replace(has_containers=True))
    (bench.sysroot / "sys/class/kfd/kfd/topology/nodes/1/gpu_id").write_text("4242\n")
    standing.join(host_of(bench), "web").release(processes_may_remain=False)
    assert [gpu.gpu_id for gpu in host.registry.live_entries()[0].grant.gpus] == [4242]


@pytest.mark.driver_only
def test_the_command_names_what_is_wrong_or_in_the_way(make_bench, monkeypatch):
    bench = make_bench("mi300x+w7900")
    host = host_of(bench)
    monkeypatch.setattr(partition, "TEARDOWN_SECONDS", 0)

    def refusal(*words):
        with pytest.raises(VgpuError) as caught:
            partition.switch(host, *words)
        return str(caught.value)

    assert "'half' is no compute mode" in refusal("0", "half")
    assert "'nps4' is a memory mode" in refusal("0", "nps4")
    assert "there is no GPU '2'" in refusal("2", "cpx")
    assert "it has no such mode (choose from SPX, DPX, QPX, CPX)" in refusal("0", "tpx")
    assert "W7900 at 0000:06:00.0 to CPX: its driver offers no modes" in refusal("1", "cpx")
    client = bench.client()
    bench.open_driver(client, 1)
    assert f"/dev/kfd is open in PID {client.pid} (" in refusal(bench.gpus[0].id.lower(), "cpx")
    assert partition.switch(host, "0", " spx").after == bench.gpus
    client.kill()
    bench.machine.hang(1)
    assert "the driver is busy with a reset" in refusal("0", "cpx")
    bench.machine.recover(1)

    (bench.folder / "admin.toml").write_text("excluded_gpus = [1]")
    done = bench.vgpu("partition", "0", "DPX")
    assert "The GPUs of other cards have new indices" in done.stdout
    assert "excluded_gpus now means other cards" in done.stderr


@pytest.mark.driver_only
def test_on_a_real_machine_it_writes_the_cards_file_and_waits_out_a_teardown(bench, monkeypatch):
    """The simulator's tree stands in for /sys, and its switch for the kernel's answer to the write."""
    host = open_host(None, {"VGPU_SYSROOT": str(bench.sysroot), "VGPU_STATE_DIR": str(bench.state)})
    mode_file = bench.sysroot / "sys/bus/pci/devices/0000:05:00.0/current_compute_partition"
    errors, write_mode = [errno.EROFS, errno.EBUSY], partitions.write_mode

    def kernel(*arguments):
        if errors:
            raise OSError(number := errors.pop(0), os.strerror(number))
        write_mode(*arguments)
        written = mode_file.read_text()
        mode_file.write_text("SPX\n")
        bench.machine.switch_partition(0, written)

    monkeypatch.setattr(partitions, "write_mode", kernel)
    with pytest.raises(VgpuError, match=r"Read-only file system \(run it on the host"):
        partition.switch(host, "0", "dpx")
    assert [gpu.cus for gpu in partition.switch(host, "0", "dpx").after] == [152, 152]
