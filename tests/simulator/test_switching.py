"""The simulated driver switches partitions, and fails resets, by the kernel's rules."""

import errno
import os

import pytest

from support import wait_for
from vgpu.hardware.sysfs import read_generation
from vgpu.hardware.topology import read_gpus

pytestmark = pytest.mark.driver_only


def refusal(machine, gpu, mode):
    with pytest.raises(OSError, match="Errno") as caught:
        machine.switch_partition(gpu, mode)
    return caught.value.errno


def open_error(client, path):
    reply = client.call("open", path, os.O_RDWR)
    return reply.errno if reply.status < 0 else 0


def test_a_switch_renumbers_every_node_and_keeps_the_render_minors(make_bench):
    bench = make_bench("mi300x+mi300x-dpx+w7900")
    machine, (first, *others) = bench.machine, bench.gpus
    early = bench.client()
    assert open_error(early, f"/dev/dri/renderD{first.render_minor}") == 0
    assert refusal(machine, 0, "TPX") == errno.EINVAL
    assert refusal(machine, 3, "CPX") == errno.EACCES
    generation = read_generation(bench.sysroot)

    machine.switch_partition(0, "qpx\n")
    bench.gpus = read_gpus(bench.sysroot)
    assert [(gpu.node, gpu.id, gpu.gpu_id, gpu.render_minor) for gpu in bench.gpus[:3]] == [
        (gpu.node - 1, gpu.id, gpu.gpu_id, gpu.render_minor) for gpu in others
    ]
    new = bench.gpus[3:]
    assert [(gpu.id, gpu.cus, gpu.memory_bytes) for gpu in new] == [
        (f"{first.id}-p{number}", 76, first.memory_bytes // 4) for number in range(4)
    ]
    assert new[0].render_minor == first.render_minor
    assert len({first.gpu_id, *(gpu.gpu_id for gpu in bench.gpus)}) == 8
    assert read_generation(bench.sysroot) > generation

    # A process from before the switch finds the new nodes. It then blocks every card, though it uses one.
    early.allocate(1 << 20, bench.open_driver(early, 6))
    assert [gpu.vram_bytes for gpu in machine.books().gpus] == [0] * 6 + [1 << 20]
    assert refusal(machine, 0, "SPX") == errno.EBUSY
    machine.switch_partition(0, "DPX")  # the mode that it has
    early.close_descriptors()
    assert refusal(machine, 3, "SPX") == errno.EBUSY
    early.kill()
    wait_for(lambda: not machine.books().processes)

    machine.switch_partition(3, "SPX")
    assert read_gpus(bench.sysroot)[3]._replace(index=0, node=1) == first
    assert (bench.sysroot / f"dev/dri/renderD{new[1].render_minor}").exists()
    assert open_error(bench.client(), f"/dev/dri/renderD{new[1].render_minor}") == errno.ENOENT
    mode_file = f"/sys/bus/pci/devices/{first.pci_address}/current_compute_partition"
    assert os.strerror(errno.EROFS) in bench.run("sh", "-c", f"echo CPX >{mode_file}").stderr


def test_a_failed_reset_silences_the_hive_and_locks_kfd(make_bench):
    bench = make_bench("mi300x:2+w7900")
    machine, client = bench.machine, bench.client()

    def answers():
        paths = [f"/sys/bus/pci/devices/{gpu.pci_address}/gpu_busy_percent" for gpu in bench.gpus]
        return [bench.run("cat", path).returncode == 0 for path in paths]

    machine.hang(1)
    machine.refresh_sysfs()
    assert answers() == [False, False, True]
    assert [gpu.gpu_id for gpu in read_gpus(bench.sysroot)] == [gpu.gpu_id for gpu in bench.gpus]
    assert open_error(client, "/dev/kfd") == errno.EINVAL
    assert refusal(machine, 0, "CPX") == errno.EPERM
    machine.reset()
    assert answers() == [True] * 3
    assert open_error(client, "/dev/kfd") == 0
