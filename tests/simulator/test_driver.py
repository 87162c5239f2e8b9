"""The driver's rules and books, through raw ioctls and with no runtime."""

from __future__ import annotations

import errno
import os
import random
import signal
import struct
import time
from pathlib import Path

import pytest

from support import need_root, unshare, wait_for
from support.client import GIB, KIB, MIB, OUT_OF_MEMORY, Client
from support.raw_driver import (
    ALLOC,
    CREATE_EVENT,
    DESTROY_QUEUE,
    FD_TO_HANDLE,
    GEM_CREATE,
    HANDLE_TO_FD,
    IMPORT_DMABUF,
    MAP,
    SET_CU_MASK,
    SET_EVENT,
    UNMAP,
    UPDATE_QUEUE,
    WAIT_EVENTS,
    Driver,
)
from vgpu.simulator import SimulatorError

pytestmark = pytest.mark.driver_only


@pytest.fixture
def small(make_bench):
    return make_bench("mi210@4G")


def test_allocations_are_rounded_to_pages_and_listed(small):
    driver = Driver(small)
    driver.allocate(1)
    driver.free(driver.allocate(GIB))
    driver.ask(driver.kfd, ALLOC, "4Q2I", 0x7000, 8 * GIB, 0, 0, driver.gpu_id, 2)
    listed = [(entry.pid, entry.kind, entry.size_bytes) for entry in small.machine.allocations()]
    assert listed == [(driver.client.pid, "vram", 4 * KIB), (driver.client.pid, "gtt", 8 * GIB)]
    books = small.machine.books()
    assert books.processes == [(driver.client.pid, (4 * KIB,), (GIB + 4 * KIB,), 2)]
    assert (books.gpus[0].vram_bytes, books.gpus[0].peak_vram_bytes) == (4 * KIB, GIB + 4 * KIB)
    small.machine.reset_peaks()
    assert small.peak_bytes() == 4 * KIB


def test_bad_calls_get_the_kernels_errors(small):
    driver = Driver(small)
    client, handle = driver.client, driver.allocate(MIB)
    for size, gpu_id, error in [(0, driver.gpu_id, errno.EINVAL), (MIB, 1, errno.EINVAL)]:
        assert client.ioctl(driver.kfd, ALLOC, "4Q2I", 0, size, 0, 0, gpu_id, 1)[0] == error
    assert [driver.try_allocate(size) for size in (4 * GIB, 2**64 - 1)] == [OUT_OF_MEMORY] * 2
    assert client.ioctl(driver.kfd, 0xC0084B7F, "Q", 0)[0] == errno.EINVAL
    assert client.ioctl(driver.render, FD_TO_HANDLE, "IIi", 0, 0, driver.kfd)[0] == errno.EINVAL

    gpu_ids = client.store(struct.pack("I", driver.gpu_id))
    driver.ask(driver.kfd, MAP, "QQII", handle, gpu_ids, 1, 0)
    assert driver.free(handle) == errno.EBUSY
    assert small.used_bytes() == MIB
    driver.ask(driver.kfd, UNMAP, "QQII", handle, gpu_ids, 1, 0)
    assert [driver.free(handle), driver.free(handle)] == [0, errno.EINVAL]
    assert driver.allocate(MIB) == handle


def test_an_exported_buffer_lives_until_its_gem_handles_are_closed(small):
    driver = Driver(small)
    handle, other = driver.allocate(GIB), driver.allocate(MIB)
    first, second = driver.export(handle), driver.export(handle)
    assert driver.inode(first) == driver.inode(second) != driver.inode(driver.export(other))
    assert driver.client.call("lseek", first, 0, os.SEEK_END).result == GIB

    reopened = driver.client.open("/dev/dri/renderD128")
    gem = driver.gem_handle(first)
    assert driver.gem_handle(second, driver.client.call("dup", driver.render).status) == gem
    separate = driver.gem_handle(first, reopened)
    for fd in (first, second):
        driver.client.check("close", fd)
    assert driver.free(handle) == 0
    driver.gem_close(gem)
    assert small.used_bytes() == small.machine.books().processes[0].vram_bytes[0] == GIB + MIB
    driver.gem_close(separate, reopened)
    assert small.used_bytes() == MIB


def test_a_descriptor_alone_keeps_a_buffer_even_in_another_process(small):
    creator = Driver(small)
    handle = creator.allocate(3 * GIB)
    dmabuf = creator.export(handle)
    heir = Driver(small, creator.client.fork())
    creator.client.kill()
    assert small.used_bytes() == 3 * GIB
    assert heir.try_allocate(2 * GIB) == OUT_OF_MEMORY

    imported = heir.ask(heir.kfd, IMPORT_DMABUF, "QQIi", 0, 0, heir.gpu_id, dmabuf)[1]
    heir.client.check("close", dmabuf)
    assert [entry.imported for entry in small.machine.allocations()] == [True]
    assert (small.used_bytes(), small.peak_bytes()) == (3 * GIB, 3 * GIB)
    dmabuf = heir.export(imported)
    assert heir.free(imported) == 0
    assert small.used_bytes() == 3 * GIB
    heir.client.check("close", dmabuf)
    assert small.used_bytes() == 0


def test_drm_buffers_and_graphics_fill_the_card_unseen_by_kfd(small):
    driver = Driver(small)
    gem = driver.ask(driver.render, GEM_CREATE, "4Q", GIB, 4096, 4, 0)[0]
    small.machine.hold_for_graphics(0, 2 * GIB)
    assert driver.available_bytes() == 4 * GIB
    assert driver.try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert driver.client.ioctl(driver.render, GEM_CREATE, "4Q", 2 * GIB, 4096, 4, 0)[0] == errno.ENOMEM
    driver.allocate(GIB)
    assert driver.available_bytes() == 3 * GIB

    dmabuf = driver.ask(driver.render, HANDLE_TO_FD, "IIi", gem, 0, -1)[2]
    assert driver.gem_handle(dmabuf) == gem
    driver.client.check("close", dmabuf)
    driver.gem_close(gem)
    card = small.machine.books().gpus[0]
    assert (card.vram_bytes, card.graphics_bytes, card.refusals) == (GIB, 2 * GIB, 2)


def test_masks_are_checked_as_the_kernel_does(make_bench):
    bench = make_bench("w7900")
    driver = Driver(bench)
    queue = driver.create_queue(priority=3)
    assert [driver.set_mask(queue, 3, bit_count) for bit_count in (0, 33)] == [errno.EINVAL] * 2
    assert driver.set_mask(queue, 0b110) == errno.EINVAL
    assert driver.set_mask(queue + 1, 3) == errno.EFAULT
    assert [driver.set_mask(queue, 0), driver.set_mask(queue, 3 | 3 << 1024, 2048)] == [0, 0]
    driver.ask(driver.kfd, UPDATE_QUEUE, "Q4I", 0, queue, 4096, 100, 11)
    (record,) = bench.machine.books().queues
    assert (record.masks, record.mask, record.priority, record.live) == ((set(), {0, 1}), {0, 1}, 11, True)
    driver.ask(driver.kfd, DESTROY_QUEUE, "I4x", queue)
    assert not bench.machine.books().queues[0].live


def test_the_books_show_every_packet_that_ran_open(bench):
    driver = Driver(bench)
    barrier = struct.pack("H62x", 3)
    pointers = driver.client.store(bytes(256))
    queue = driver.create_queue(driver.client.store(barrier * 64), pointers)

    def run_packets(total: int):
        driver.client.call("memcpy", pointers, struct.pack("Q", total), 8)
        wait_for(lambda: bench.machine.books().queues[0].packets == total)
        return bench.machine.books().queues[0]

    assert driver.set_mask(queue, 0xFFFF) == 0
    assert run_packets(1).cus_reached == set(range(16))
    assert driver.set_mask(queue, 0b1111) == 0
    # Four of the eight XCDs have no bit, so they run on all their 38 CUs.
    assert len(run_packets(2).cus_reached) == 8 + 4 * 38
    assert run_packets(3).ran_with == (set(range(16)), set(range(4)))


def test_a_paused_queue_takes_no_packet_until_it_is_resumed(bench):
    driver = Driver(bench)
    rings = [driver.client.store(struct.pack("H62x", 3) * 64) for _ in range(2)]
    pointers = [driver.client.store(bytes(256)) for _ in rings]
    paused, _ = (driver.create_queue(*addresses) for addresses in zip(rings, pointers, strict=True))
    started_ns = time.monotonic_ns()
    assert [driver.set_mask(paused, 0xFF), driver.update(paused, rings[0], percentage=0)] == [0, 0]
    for address in pointers:
        driver.client.call("memcpy", address, struct.pack("Q", 5), 8)
    wait_for(lambda: bench.machine.books().queues[1].packets == 5)
    assert [(queue.paused, queue.packets) for queue in bench.machine.books().queues] == [
        (True, 0),
        (False, 5),
    ]
    assert driver.client.load(pointers[0] + 8, 8) == bytes(8)

    assert driver.update(paused, rings[0], percentage=1, priority=15) == 0
    wait_for(lambda: bench.machine.books().queues[0].packets == 5)
    books = bench.machine.books()
    queue = books.queues[0]
    assert (queue.paused, queue.priority) == (False, 15)
    assert (books.gpus[0].mask_changes, books.gpus[0].queue_updates) == (1, 2)
    assert [change[1:] for change in queue.changes] == [
        (set(range(8)), state) for state in (False, True, False)
    ]
    assert started_ns < queue.mask_changed_at_ns < queue.changes[-1].at_ns < time.monotonic_ns()


def test_updates_are_checked_as_the_kernel_does(bench):
    driver = Driver(bench)
    ring, other = driver.client.store(bytes(8192)), driver.client.store(bytes(8192))
    queue = driver.create_queue(ring, driver.client.store(bytes(256)))
    for wrong in ({"percentage": 101}, {"priority": 16}, {"ring_bytes": 3072}):
        assert driver.update(queue, ring, **wrong) == errno.EINVAL
    for wrong in ((queue + 1, ring), (queue, ring + 64), (queue, other), (queue, ring, 8192)):
        assert driver.update(*wrong) == errno.EFAULT
    assert driver.client.ioctl(driver.kfd, SET_CU_MASK, "IIQ", queue, 32, 4096)[0] == errno.EFAULT
    books = bench.machine.books()
    assert (books.gpus[0].queue_updates, books.gpus[0].mask_changes, books.queues[0].paused) == (0, 0, False)

    driver.ask(driver.kfd, ALLOC, "4Q2I", other, 8192, 0, 0, driver.gpu_id, 2)
    assert driver.update(queue, other, 8192, percentage=0x0364) == 0
    assert not bench.machine.books().queues[0].paused
    assert driver.update(queue, 0) == 0
    assert bench.machine.books().queues[0].paused


def test_a_short_wait_times_out_and_keeps_an_event_that_comes_later(bench):
    driver = Driver(bench)
    event = driver.ask(driver.kfd, CREATE_EVENT, "Q6I", 0, 0, 0, 1, 0, 0, 0)[5]
    events = driver.client.store(struct.pack("40xI4x", event))

    def timed_out() -> int:
        return driver.ask(driver.kfd, WAIT_EVENTS, "Q4I", events, 1, 0, 10, 0)[4]

    started = time.monotonic()
    assert timed_out() == 1
    assert time.monotonic() - started > 0.010
    driver.ask(driver.kfd, SET_EVENT, "I4x", event)
    assert [timed_out(), timed_out()] == [0, 1]


def test_the_pool_has_24_threads_at_most(small, toolchain, tmp_path):
    source = tmp_path / "many_cpus.c"
    source.write_text("""#include <string.h>
        int sched_getaffinity(int pid, size_t bytes, void *set) { memset(set, 0xff, bytes); return 0; }""")
    preload = f"{toolchain.library('many_cpus.so', source)}:{small.environment['LD_PRELOAD']}"
    driver = Driver(small, small.client(LD_PRELOAD=preload))
    for _ in range(40):
        driver.create_queue(driver.client.store(bytes(4096)), driver.client.store(bytes(256)))
    names = [path.read_text() for path in Path(f"/proc/{driver.client.pid}/task").glob("*/comm")]
    assert names.count("vgpu-sim-engine\n") == 24


def test_faults_can_be_injected(small):
    driver = Driver(small)
    small.machine.fail_next("ALLOC_MEMORY_OF_GPU", errno.ENOMEM, count=2)
    driver.ask(driver.kfd, ALLOC, "4Q2I", 0, MIB, 0, 0, driver.gpu_id, 2)
    assert [driver.try_allocate(MIB) for _ in range(3)] == [OUT_OF_MEMORY, OUT_OF_MEMORY, 0]
    small.machine.delay("ALLOC_MEMORY_OF_GPU", 0.05)
    start = time.monotonic()
    driver.allocate(MIB)
    assert time.monotonic() - start >= 0.05
    with pytest.raises(SimulatorError, match="no ioctl named 'ALLOC'"):
        small.machine.fail_next("ALLOC", errno.EIO)


@pytest.mark.parametrize("end", ["finish", "kill", "exec"])
def test_memory_returns_and_leaves_the_peak_when_a_process_ends(small, end):
    driver = Driver(small)
    driver.allocate(3 * GIB)
    child = driver.client.fork()
    assert (
        child.call(driver.route.allocate, b"12345678", MIB, driver.route.extra).status == 1000 + errno.EBADF
    )
    getattr(driver.client, end)()
    Driver(small, child).allocate(2 * GIB)
    assert (small.used_bytes(), small.peak_bytes()) == (2 * GIB, 3 * GIB)


def test_memory_stays_through_closed_descriptors_and_a_stop(small):
    driver = Driver(small)
    driver.allocate(3 * GIB)
    driver.client.close_descriptors()
    driver.client.signal(signal.SIGSTOP)
    assert Driver(small).try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert small.used_bytes() == 3 * GIB


def test_other_pid_namespaces_share_the_card_and_are_listed_by_our_pids(small):
    launcher = unshare("--pid", "--fork", "--kill-child")
    first, second = (Driver(small, small.client(launcher=launcher)) for _ in range(2))
    first.allocate(3 * GIB)
    assert second.try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert [process.pid for process in small.machine.books().processes] == [
        first.client.pid,
        second.client.pid,
    ]
    first.client.kill()
    assert second.try_allocate(2 * GIB) == 0


def test_other_users_share_the_card(small):
    need_root()
    creator = Driver(small)
    creator.export(creator.allocate(3 * GIB))
    client = small.client()
    client.symbol("drmIoctl")
    client.check("setuid", 65534)
    other = Driver(small, client)
    assert other.try_allocate(2 * GIB) == OUT_OF_MEMORY
    creator.client.kill()
    assert other.try_allocate(2 * GIB) == 0
    assert list((small.machine.folder / "buffers").iterdir()) == []


def test_exactly_one_racer_gets_the_last_room(small):
    racers = [Driver(small) for _ in range(8)]
    for attempt in range(20):
        for racer in racers:
            barrier = small.folder / f"barrier-{attempt}"
            racer.client.send(f"barrier {barrier} {len(racers)} {racer.route.allocate_command(3 * GIB)}")
        replies = [racer.client.receive().split() for racer in racers]
        (winner,) = [index for index, reply in enumerate(replies) if reply[0] == "0"]
        assert racers[winner].free(int.from_bytes(bytes.fromhex(replies[winner][2][1:]), "little")) == 0
    assert small.peak_bytes() == 3 * GIB


@pytest.mark.parametrize("kills", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_kills_and_stops_at_random_moments_leave_exact_books(small, kills):
    chance = random.Random(7)
    parent = small.client()
    parent.symbol("drmIoctl")

    def churner(seed: int) -> Client:
        child = parent.fork()
        child.send(small.open_driver(child).churn_command(seed, 512 * MIB))
        return child

    crowd = [churner(seed) for seed in range(3)]
    for seed in range(kills):
        crowd[chance.randrange(3)].signal(signal.SIGSTOP)
        crowd.append(churner(seed))
        time.sleep(chance.random() / 1000)
        crowd.pop(0).kill()
        parent.call("wait", 0)
    for child in crowd:
        child.kill()
    assert GIB < small.peak_bytes() <= 4 * GIB
    assert Driver(small).try_allocate(4 * GIB) == 0


@pytest.mark.slow
def test_a_million_live_allocations(make_bench):
    bench = make_bench("mi210")
    driver = Driver(bench)
    assert driver.client.fill(driver.route, 4 * KIB, 4 * KIB, 1_000_000).blocks == 1_000_000
    assert bench.machine.books().processes[0].live_allocations == 1_000_000
    assert bench.used_bytes() == 1_000_000 * 4 * KIB
    driver.client.release(driver.route)
    assert bench.used_bytes() == 0


@pytest.mark.slow
def test_1200_processes_on_64_gpus(make_bench):
    bench = make_bench("mi300x-cpx:8")
    parent = bench.client()
    parent.symbol("drmIoctl")
    for number in range(1216):
        child = parent.fork()
        child.allocate(MIB, bench.open_driver(child, number % 64))
    books = bench.machine.books()
    assert len(books.processes) == 1216
    assert [gpu.vram_bytes for gpu in books.gpus] == [19 * MIB] * 64


def test_calls_can_be_traced(small):
    driver = Driver(small, small.client(VGPU_SIM_TRACE="1"))
    driver.try_allocate(5 * GIB)
    assert (
        f"ALLOC_MEMORY_OF_GPU ({ALLOC:#x}) of {5 * GIB} bytes, flags 0xf0000001: Cannot"
        in driver.client.stderr
    )


def test_reset_waits_for_an_idle_machine(small):
    driver = Driver(small)
    driver.allocate(GIB)
    driver.create_queue()
    with pytest.raises(SimulatorError, match=f"in use .*{driver.client.pid}"):
        small.machine.reset()
    driver.client.kill()
    small.machine.reset()
    assert (small.peak_bytes(), small.machine.books().queues) == (0, [])
    assert Driver(small).try_allocate(4 * GIB) == 0
