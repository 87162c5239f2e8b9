"""What usage tools and ordinary programs see on a simulated machine."""

from __future__ import annotations

import subprocess
import sys

import pytest

import vgpu_shim
from support import need_prefix, need_program, wait_for
from support.bench import Launcher, kfd_vram_bytes
from support.client import GIB, MIB, Out

CREATE_QUEUE, DESTROY_QUEUE, DRM_INFO = 0xC0584B02, 0xC0084B03, 0x40206445
SDMA, AQL = 1, 2


def test_usage_files_are_current_at_each_read(make_bench):
    bench = make_bench("mi300x+w7900")
    client = bench.client()
    client.allocate(GIB, bench.open_driver(client, 1))
    bench.machine.hold_for_graphics(1, MIB)
    files = [
        "/sys/class/drm/card0/device/mem_info_vram_used",
        "/sys/class/drm/renderD129/device/mem_info_vram_used",
        f"/sys/bus/pci/devices/{bench.gpus[1].pci_address}/mem_info_vram_total",
        f"/sys/class/kfd/kfd/proc/{client.pid}/vram_{bench.gpus[1].gpu_id}",
    ]
    assert list(map(int, bench.run("cat", *files).stdout.split())) == [0, GIB + MIB, 48 * GIB, GIB]
    assert bench.run("ls", "/sys/class/kfd/kfd/proc").stdout == f"{client.pid}\n"
    client.kill()
    assert bench.run("cat", *files).stdout.split() == ["0", str(MIB), str(48 * GIB)]
    assert bench.run("ls", "/sys/class/kfd/kfd/proc").stdout == ""


def test_a_process_lists_its_live_queues(make_bench):
    bench = make_bench("mi210:2")
    client = bench.client()
    kfd = client.open("/dev/kfd")
    for gpu, kind in [(0, AQL), (1, SDMA), (1, AQL)]:
        fields = (0, 0, 0, 0, 4096 << gpu, bench.gpus[gpu].gpu_id, kind, 100, 7, 0)
        assert client.ioctl(kfd, CREATE_QUEUE, "4Q6I32x", *fields)[0] == 0
    folder = f"/sys/class/kfd/kfd/proc/{client.pid}/queues"
    assert bench.run("ls", folder).stdout.split() == ["0", "1", "2"]
    shown = bench.run("grep", "-h", "", *(f"{folder}/1/{name}" for name in ("gpuid", "size", "type")))
    assert shown.stdout.split() == [str(bench.gpus[1].gpu_id), "8192", "1"]
    assert client.ioctl(kfd, DESTROY_QUEUE, "I4x", 1)[0] == 0
    assert bench.run("ls", folder).stdout.split() == ["0", "2"]
    client.kill()
    assert bench.run("ls", "/sys/class/kfd/kfd/proc").stdout == ""


def test_fdinfo_shows_a_process_its_memory_once_and_on_its_own_machine(make_bench):
    bench, other = make_bench("mi210:2"), make_bench("mi210:2")
    client = bench.client()
    client.allocate(GIB, bench.open_driver(client, 1))
    client.open("/dev/dri/renderD129")
    script = f"cat /proc/{client.pid}/fdinfo/* | grep -E 'drm-(pdev|memory-vram)' | cut -f 2"
    address = bench.gpus[1].pci_address
    assert bench.run("sh", "-c", script).stdout.splitlines() == [address, "1048576 KiB", address, "0 KiB"]
    assert other.run("sh", "-c", script).stdout == ""


def test_a_path_can_be_walked_one_name_at_a_time(bench):
    script = """if True:
        import os, sys
        fd = os.open("/", os.O_PATH)
        for name in ("sys", "bus", "pci", "devices", sys.argv[1]):
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
        print(os.read(os.open("vendor", os.O_RDONLY, dir_fd=fd), 6).decode())
    """
    assert bench.run(sys.executable, "-c", script, bench.gpus[0].pci_address).stdout == "0x1002\n"


@pytest.mark.parametrize(
    ("query", "selector", "answer_bytes"),
    [(0x00, 0, 4), (0x10, 0, 8), (0x14, 0, 24), (0x16, 0, 440), (0x19, 0, 96), (0x1D, 3, 4)],
    ids=["working", "vram-used", "sizes", "device", "heaps", "temperature"],
)
def test_a_query_writes_no_more_than_its_answer(bench, query, selector, answer_bytes):
    """AMD SMI 6.1 names more bytes than its variable has."""
    client = bench.client()
    render_node = client.open("/dev/dri/renderD128")
    for named_bytes in (2, 1024):
        answer = client.store(b"\xee" * 1024)
        assert client.ioctl(render_node, DRM_INFO, "QIII12x", answer, named_bytes, query, selector)[0] == 0
        assert len(client.load(answer, 1024).rstrip(b"\xee")) == min(named_bytes, answer_bytes)


def test_a_reader_that_is_not_preloaded_asks_for_a_refresh(bench):
    used = bench.sysroot / "sys/class/drm/card0/device/mem_info_vram_used"
    client = bench.client()
    client.allocate(GIB, bench.open_driver(client))
    bench.machine.refresh_sysfs()
    assert int(used.read_text()) == kfd_vram_bytes(bench.sysroot, bench.gpus[0].gpu_id, [client.pid]) == GIB
    client.kill()
    bench.machine.refresh_sysfs()
    assert used.read_text() == "0\n"
    assert list((bench.sysroot / "sys/class/kfd/kfd/proc").iterdir()) == []


def test_the_partitions_of_a_card_share_its_pci_device(make_bench):
    bench = make_bench("mi300x-cpx")
    client = bench.client()
    for partition in (0, 5):
        client.allocate(GIB, bench.open_driver(client, partition))
    names = ("mem_info_vram_used", "mem_info_vram_total", "current_compute_partition")
    shown = bench.run("cat", *(f"/sys/class/drm/renderD128/device/{name}" for name in names))
    assert shown.stdout.split() == [str(2 * GIB), str(192 * GIB), "CPX"]
    assert bench.run("cat", "/sys/class/drm/renderD133/device/mem_info_vram_used").returncode == 1


def test_a_card_is_busy_only_while_it_completes_packets(bench):
    client = bench.client()
    block = client.allocate(MIB)

    def busy_percent() -> str:
        return bench.run("cat", "/sys/class/drm/card0/device/gpu_busy_percent").stdout

    assert busy_percent() == "0\n"
    wait_for(lambda: client.check("hipMemset", block, 1, MIB) and busy_percent() == "100\n")
    wait_for(lambda: busy_percent() == "0\n")


def test_the_real_smi_library_reads_each_card(make_bench):
    bench = make_bench("mi300x+w7900")
    tenant = bench.client()
    tenant.allocate(3 * GIB, bench.open_driver(tenant, 1))
    smi = bench.client(LD_LIBRARY_PATH=need_prefix("rocm-smi") / "lib")
    smi.check("rsmi_init", 0)
    assert smi.check("rsmi_num_monitor_devices", Out(4)).value == 2
    for index, (bus, total_bytes, used_bytes) in enumerate([(5, 192 * GIB, 0), (6, 48 * GIB, 3 * GIB)]):
        assert smi.check("rsmi_dev_pci_id_get", index, Out()).value == bus << 8
        assert smi.check("rsmi_dev_memory_total_get", index, 0, Out()).value == total_bytes
        assert smi.check("rsmi_dev_memory_usage_get", index, 0, Out()).value == used_bytes
    assert smi.check("rsmi_dev_temp_metric_get", 0, 0, 0, Out()).value == 40_000
    assert smi.check("rsmi_dev_busy_percent_get", 0, Out(4)).value == 0
    process = smi.check("rsmi_compute_process_info_by_pid_get", tenant.pid, Out(64)).buffers[0]
    assert int.from_bytes(process[8:16], "little") == 3 * GIB


def test_device_nodes_look_real_and_cannot_be_damaged(bench):
    script = "echo x >/dev/kfd; stat -c '%F %t:%T' /dev/kfd /dev/dri/renderD128; ls -l /dev/dri >/dev/null"
    done = bench.run("sh", "-c", script)
    assert done.stdout == "character special file eb:0\ncharacter special file e2:80\n"
    assert done.returncode == 0
    assert bench.client().call("drmGetDevices2", 0, None, 0).status == 1


def test_a_program_that_leaves_the_gpu_alone_is_unchanged(bench):
    script = """if True:
        import os, ssl, tempfile
        folder = tempfile.mkdtemp(dir=".")
        os.close(os.open(f"{folder}/file", os.O_CREAT | os.O_WRONLY, 0o604))
        os.symlink("file", f"{folder}/link")
        print(oct(os.stat(f"{folder}/link").st_mode), os.readlink(f"{folder}/link"), ssl.OPENSSL_VERSION)
        print(len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")))
        print([line for line in open("/proc/self/maps") if "/books" in line])
        os.stat("/dev/kfdx")
    """
    bare = Launcher(bench, bench.command_environment).run(sys.executable, "-c", script)
    simulated = bench.run(sys.executable, "-c", script)
    assert "FileNotFoundError" in bare.stderr
    assert (simulated.stdout, simulated.stderr) == (bare.stdout, bare.stderr)
    assert bench.machine.books().processes == []


@pytest.mark.parametrize("damage", ["books", "gpus"])
def test_a_damaged_machine_refuses_the_gpu_with_one_line(bench, damage):
    (bench.machine.folder / damage).unlink()
    client = bench.client()
    assert client.call("hipInit", 0).status != 0
    assert client.stderr.count(f"vgpu simulator: cannot open the machine in {bench.machine.folder}") == 1


def test_the_library_uses_no_thread_local_storage():
    """Under LD_AUDIT, preloaded libraries share a small reserve of it."""
    command = [need_program("readelf"), "--program-headers", "--wide", vgpu_shim.simulator_path()]
    segments = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "LOAD" in segments
    assert "TLS" not in segments
