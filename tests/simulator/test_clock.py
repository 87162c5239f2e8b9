"""The clock. A launch's signal holds its start and end by the model, which a busy host does not change."""

from __future__ import annotations

import random
import signal
import struct
import time

import pytest

from support import wait_for
from support.raw_driver import DESTROY_QUEUE, Driver
from vgpu.simulator.load import WORKGROUP_SECONDS, workgroups_for

ENDLESS = 16_000_000  # workgroups: five seconds of a whole MI300X, and minutes of a few CUs


class Launches:
    """One raw queue of a new client."""

    def __init__(self, bench, cus=None, driver=None):
        self.bench, self.driver = bench, driver or Driver(bench)
        self.client = self.driver.client
        self.ring = self.client.store(struct.pack("H62x", 1) * 64)
        self.pointers = self.client.store(bytes(256))
        self.queue = self.driver.create_queue(self.ring, self.pointers)
        self.written = 0
        if cus is not None:
            self.move(cus)

    def move(self, cus):
        assert self.driver.set_mask(self.queue, sum(1 << cu for cu in cus)) == 0

    def pause(self, paused=True):
        assert self.driver.update(self.queue, self.ring, percentage=0 if paused else 100) == 0

    def read_pointer(self):
        return int.from_bytes(self.client.load(self.pointers + 8, 8), "little")

    def begin(self, *sizes):
        """Writes launches of so many workgroups, and returns their signals once the first has been taken."""
        signals, first = [self.client.store(struct.pack("qq48x", 1, 1)) for _ in sizes], self.written
        for workgroups, ending in zip(sizes, signals, strict=True):
            packet = struct.pack("6H5I4Q", 2, 1, 256, 1, 1, 0, workgroups * 256, 1, 1, 0, 0, 0, 0, 0, ending)
            self.client.call("memcpy", self.ring + self.written * 64, packet, 64)
            self.written += 1
        self.client.call("memcpy", self.pointers, struct.pack("Q", self.written), 8)
        wait_for(lambda: self.read_pointer() > first)
        return signals

    def span_ns(self, ending):
        wait_for(lambda: self.client.load(ending + 8, 8) == bytes(8), "the launch to end")
        return struct.unpack("QQ", self.client.load(ending + 32, 16))

    def rounds(self, workgroups):
        """How long a launch takes, in the time of one workgroup."""
        start_ns, end_ns = self.span_ns(*self.begin(workgroups))
        return round((end_ns - start_ns) / 1e9 / WORKGROUP_SECONDS, 1)

    def cu_seconds(self):
        (process,) = [one for one in self.bench.machine.books().processes if one.pid == self.client.pid]
        return process.cu_seconds[0]

    def occupancy(self):
        self.bench.machine.refresh_sysfs()
        folder = self.bench.sysroot / f"sys/class/kfd/kfd/proc/{self.client.pid}/stats_{self.driver.gpu_id}"
        return int((folder / "cu_occupancy").read_text()) if (folder / "cu_occupancy").exists() else None


@pytest.fixture
def clocked(make_bench):
    return make_bench("mi300x+clock@0us")


@pytest.mark.driver_only
def test_without_a_clock_a_launch_takes_no_time(make_bench):
    launches = Launches(make_bench("mi300x"), range(8))
    launches.span_ns(*launches.begin(ENDLESS))
    assert launches.cu_seconds() == 0
    assert not launches.bench.machine.has_clock


@pytest.mark.driver_only
def test_the_poorest_xcd_sets_the_speed(clocked):
    launches = Launches(clocked)
    assert [launches.rounds(workgroups) for workgroups in (1, 304, 3040)] == [1, 1, 10]
    for cus, rounds in [(range(80), 72), (range(79), 80), (range(72), 80), (range(4), 720)]:
        launches.move(cus)
        assert launches.rounds(5760) == rounds
    assert launches.cu_seconds() == pytest.approx((1 + 304 + 3040 + 4 * 5760) * WORKGROUP_SECONDS)


@pytest.mark.driver_only
def test_only_running_launches_on_the_same_cus_slow_a_launch(clocked):
    launches, neighbour = Launches(clocked, range(16)), Launches(clocked, range(16))
    assert launches.rounds(480) == 30
    neighbour.begin(ENDLESS)
    for cus, rounds in [(range(16), 60), (range(8, 24), 40), (range(16, 32), 30), (range(16), 60)]:
        neighbour.move(cus)
        assert launches.rounds(480) == rounds
    neighbour.pause()
    assert launches.rounds(480) == 30
    neighbour.pause(False)
    assert launches.rounds(480) == 60
    neighbour.driver.ask(neighbour.driver.kfd, DESTROY_QUEUE, "I4x", neighbour.queue)
    assert launches.rounds(480) == 30


@pytest.mark.driver_only
def test_a_launch_follows_a_pause_and_a_new_mask(clocked):
    launches = Launches(clocked, range(8))
    (ending,) = launches.begin(workgroups_for(0.2, 304))
    launches.pause()
    done_seconds = launches.cu_seconds()
    launches.move(range(304))
    time.sleep(0.02)
    assert (launches.cu_seconds(), launches.occupancy()) == (done_seconds, 0)
    launches.pause(False)

    start_ns, end_ns = launches.span_ns(ending)
    (queue,) = clocked.machine.books().queues
    _, paused, _, resumed = queue.changes
    assert done_seconds == pytest.approx(8 * (paused.at_ns - start_ns) / 1e9, abs=0.1)
    assert (end_ns - resumed.at_ns) / 1e9 == pytest.approx(0.2 - done_seconds / 304, abs=0.02)
    assert queue.ran_with == (set(range(8)), set(range(304)))
    assert queue.cu_seconds == pytest.approx(0.2 * 304)


@pytest.mark.driver_only
@pytest.mark.parametrize(("model", "stalls_others"), [("mi210", True), ("w7900", False)])
def test_a_change_stalls_every_tenant_unless_the_card_has_mes(make_bench, model, stalls_others):
    bench = make_bench(f"{model}+clock@20ms")
    tenants = [Launches(bench, range(8)), Launches(bench, range(8, 16))]
    endings = [tenant.begin(workgroups_for(0.5, 8))[0] for tenant in tenants]
    tenants[0].move(range(8))
    tenants[0].pause(False)
    spans = [tenant.span_ns(ending) for tenant, ending in zip(tenants, endings, strict=True)]
    assert [round((end - start) / 1e6) for start, end in spans] == [540, 540 if stalls_others else 500]


@pytest.mark.driver_only
def test_launches_that_wait_follow_on_with_no_gap(clocked):
    launches = Launches(clocked)
    first, second = (launches.span_ns(ending) for ending in launches.begin(3040, 3040))
    assert second[0] == first[1]


@pytest.mark.driver_only
def test_a_long_last_launch_shows_only_in_the_occupancy(clocked, make_bench):
    launches = Launches(clocked, range(40))
    assert launches.occupancy() == 0
    launches.begin(ENDLESS)
    assert (launches.read_pointer(), launches.occupancy()) == (launches.written, 40)
    radeon = Launches(make_bench("w7900+clock"), range(40))
    radeon.begin(ENDLESS)
    assert radeon.occupancy() is None


@pytest.mark.driver_only
def test_a_process_that_is_stopped_or_killed_in_a_launch_slows_nobody_for_long(clocked):
    chance = random.Random(3)
    launches, parent = Launches(clocked, range(8)), clocked.client()
    parent.symbol("drmIoctl")
    for _ in range(8):
        victim = Launches(clocked, range(8), Driver(clocked, parent.fork()))
        victim.begin(*[16] * 30, ENDLESS)
        time.sleep(chance.random() / 100)
        victim.client.kill()
        assert launches.rounds(80) == 10
    stopped = Launches(clocked, range(8))
    stopped.begin(workgroups_for(0.1, 8))
    stopped.client.signal(signal.SIGSTOP)
    wait_for(lambda: launches.rounds(80) == 10, "the stopped launch to lapse")


@pytest.mark.driver_only
def test_the_books_say_when_all_queues_of_a_process_have_left_some_cus(clocked):
    first = Launches(clocked, range(16))
    second = Launches(clocked, range(16), first.driver)

    def vacated_at_ns(since_ns):
        return clocked.machine.books().vacated_at_ns(first.client.pid, 0, frozenset(range(8)), since_ns)

    since_ns = time.monotonic_ns()
    first.move(range(8, 16))
    second.move(range(8, 15))  # an XCD with no CU in the mask is wholly open
    assert vacated_at_ns(since_ns) is None
    second.pause()
    paused_ns = clocked.machine.books().queues[1].changes[-1].at_ns
    assert vacated_at_ns(since_ns) == paused_ns
    assert vacated_at_ns(paused_ns + 1) == paused_ns + 1


def test_a_load_runs_through_hip_in_its_spells(make_bench):
    bench = make_bench(clock=True)
    load = bench.make_slice(4 << 30, range(16)).load()
    load.wait()
    now = time.monotonic()
    load.start(workgroups_for(0.005, 16), launches=2, spells=[(now + 0.1, now + 1000)])
    wait_for(lambda: bench.machine.books().gpus[0].launches > 6)
    requests = load.stop()
    assert requests[0].started_ns > (now + 0.1) * 1e9
    assert min(request.seconds for request in requests) >= 0.01
    (process,) = bench.machine.books().processes
    assert process.pid == load.pid
    assert process.cu_seconds[0] >= len(requests) * 0.01 * 16 - 1e-6
