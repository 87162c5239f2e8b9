"""Busy ratios and idle times: of real HIP programs on the simulator's clock, and the sums behind them."""

import csv
import io
import json
import re
import signal
import time

import pytest

from cli.commands import host_of
from daemon.running import running, samples
from support import wait_for
from support.client import MIB
from usage.scenes import change_record, exposition, holder, make_slice, named, snapshot_of
from vgpu.simulator.load import workgroups_for
from vgpu.slices import standing
from vgpu.usage.activity import BusyMeter
from vgpu.usage.observer import Observer
from vgpu.views import page, tables
from vgpu_shim.ledger import Activity

CUS = 72


@pytest.fixture
def bench(make_bench):
    return make_bench("mi300x+clock")


def share_of(snapshot, name):
    return named(snapshot, name).gpus[0]


def use_of(snapshot, name, pid):
    return next(process.gpus[0] for process in named(snapshot, name).processes if process.pid == pid)


def value_of(snapshot, series):
    ((_, value),) = samples(exposition(snapshot), series)
    return value


def snapshot_where(watcher, condition, what):
    return wait_for(lambda: condition(snapshot := watcher.take()) and snapshot, what)


@pytest.mark.slow
def test_busy_time_is_the_drivers_and_reaches_every_view(bench):
    launcher, watcher = make_slice(bench, "web", cus=CUS), Observer(host_of(bench))
    load, sleeper = launcher.load(), launcher.client()
    sleeper.allocate(MIB)
    load.wait()
    before = snapshot_where(watcher, lambda now: (share_of(now, "web").idle_seconds or 0) > 0.3, "a rest")
    began_at = time.monotonic()
    load.start(
        workgroups_for(0.1, CUS), launches=2, spells=[(0, began_at + 0.7), (began_at + 1.5, began_at + 2)]
    )
    time.sleep(2.2)
    snapshot = snapshot_where(watcher, lambda now: (share_of(now, "web").idle_seconds or 0) > 0.5, "the end")
    requests, share = load.stop(), share_of(snapshot, "web")

    # The driver's time is the least, and the program's waits are the most, give or take a tick for each.
    (ran_seconds,) = (
        one.cu_seconds[0] / CUS for one in bench.machine.books().processes if one.pid == load.pid
    )
    busy_seconds = share.busy_seconds - share_of(before, "web").busy_seconds
    assert 0.6 * ran_seconds < busy_seconds < sum(request.seconds for request in requests) + 0.4
    assert 0.06 * ran_seconds < share.busy_ratio <= share.busy_seconds / 10 + 0.001
    rested_seconds = time.monotonic() - requests[-1].ended_ns / 1e9 - (time.time() - snapshot.taken_at)
    assert share.idle_seconds == pytest.approx(rested_seconds, abs=0.5)
    worker, idler = use_of(snapshot, "web", load.pid), use_of(snapshot, "web", sleeper.pid)
    assert worker.busy_seconds == pytest.approx(share.busy_seconds, abs=0.2)
    assert (idler.busy_seconds < 0.2, idler.idle_seconds > 2.5) == (True, True)

    assert value_of(snapshot, "vgpu_slice_busy_seconds_total") == share.busy_seconds
    assert value_of(snapshot, "hami_container_last_kernel_elapsed_seconds") == share.idle_seconds
    utilisation = value_of(snapshot, "hami_container_device_utilization_ratio")
    assert utilisation == pytest.approx(100 * share.busy_ratio * CUS / 304)
    cells = f"{round(100 * share.busy_ratio)}%", f"{int(share.idle_seconds)}s"
    assert re.search(rf" {CUS} +{cells[0]} +{cells[1]} ", tables.slice_table(snapshot, 80)[1].plain)
    assert "<td>{}</td><td>{}</td>".format(*cells) in page.render(snapshot, {}, "node")

    load.close()
    sleeper.finish()
    standing.remove(host_of(bench), "web")
    (web,) = json.loads(bench.vgpu("ps", "--history", "--json").stdout)
    assert web["busy_seconds"] == pytest.approx(share.busy_seconds, abs=0.3)
    assert web["busy_ratio"] == pytest.approx(web["busy_seconds"] / web["duration_seconds"], abs=0.001)
    assert 0 < web["idle_seconds"] < web["duration_seconds"] - 2
    (row,) = csv.DictReader(io.StringIO(bench.vgpu("ps", "--history", "--csv").stdout))
    assert float(row["busy_ratio"]) == web["busy_ratio"]


@pytest.mark.slow
def test_one_long_kernel_is_busy_although_the_ticks_see_nothing(bench):
    launcher, watcher = make_slice(bench, "train", cus=CUS), Observer(host_of(bench))
    load = launcher.load()
    load.wait()
    load.launch(workgroups_for(20, CUS))
    watcher.take()

    def by_ticks():
        return launcher.usage().gpus[bench.gpus[0].gpu_id].activity or Activity()

    wait_for(lambda: 0 < by_ticks().active_at_ns < time.time_ns() - 1.5e9, "the ticks to lose sight of it")
    # A first reading, as in `vgpu ps`, and one after a scrape, which lists no processes.
    watcher.take(with_processes=False)
    for snapshot in (snapshot_of(bench), watcher.take()):
        for figures in (share_of(snapshot, "train"), use_of(snapshot, "train", load.pid)):
            assert (figures.occupied_cus, figures.idle_seconds) == (CUS, 0)
            assert figures.busy_ratio > 0.14
    assert share_of(snapshot, "train").busy_seconds > by_ticks().busy_seconds + 1


@pytest.mark.slow
def test_vgpud_shows_the_loans_that_the_agent_makes_and_a_paused_job_is_not_idle(bench, agent):
    owner = make_slice(bench, "owner", cores=100, lend="cores").load()
    job = make_slice(bench, "job", best_effort=True).load()
    job.start(workgroups_for(0.05, 304), launches=2)

    def figures(series):
        return {labels["slice"]: value for labels, value in samples(vgpud.text("/metrics"), series)}

    def job_is_paused_by_the_driver():
        queues = bench.machine.books().compute_queues
        return all(queue.paused for queue in queues if queue.pid == job.pid and queue.live)

    with running(bench) as vgpud:
        wait_for(lambda: figures("vgpu_slice_lent_cus") == {"owner": 304, "job": 0}, "the loan")
        wait_for(lambda: figures("vgpu_slice_busy_seconds_total").get("job", 0) > 0.3, "the job to work")
        assert figures("vgpu_slice_has_agent") == {"owner": 1, "job": 1}
        owner.start(workgroups_for(0.05, 304), launches=2)
        wait_for(job_is_paused_by_the_driver, "the pause")
        before = figures("vgpu_slice_busy_seconds_total")
        time.sleep(1)
        assert figures("vgpu_slice_paused") == {"owner": 0, "job": 1}
        assert figures("vgpu_slice_busy_seconds_total")["job"] < before["job"] + 0.2
        assert figures("vgpu_slice_idle_seconds")["job"] < 0.8


def test_a_process_with_no_tick_is_unknown_and_so_is_its_slice(bench):
    make_slice(bench, "deaf").client(HSA_ENABLE_INTERRUPT="0").allocate(MIB)
    launcher, watcher = make_slice(bench, "web"), Observer(host_of(bench))
    clients = [launcher.client(), launcher.client()]
    for client in clients:
        client.allocate(MIB)
    snapshot_where(watcher, lambda now: share_of(now, "web").busy_ratio is not None, "ticks")
    clients[0].signal(signal.SIGSTOP)

    def has_one_ticking(now):
        return [use_of(now, "web", client.pid).busy_ratio is None for client in clients] == [True, False]

    snapshot = snapshot_where(watcher, has_one_ticking, "the ticks of one to stop")
    unknown = share_of(snapshot, "web"), share_of(snapshot, "deaf"), use_of(snapshot, "web", clients[0].pid)
    assert {(one.busy_ratio, one.busy_seconds, one.idle_seconds) for one in unknown} == {(None, None, None)}
    assert not re.search(r"^\w*(slice_busy|idle|elapsed)", exposition(snapshot), re.MULTILINE)
    assert re.search(r"~304 +- +- ", tables.slice_table(snapshot, 80)[1].plain)
    clients[0].signal(signal.SIGCONT)
    snapshot_where(watcher, lambda now: share_of(now, "web").idle_seconds is not None, "the ticks to return")


@pytest.mark.driver_only
def test_a_slice_that_never_opened_its_gpu_is_idle_since_it_was_made_or_the_boot(bench):
    for name, age_seconds in (("new", 5), ("old", 1e9)):
        make_slice(bench, name)
        # A neighbour's booking resizes every slice in the shared pool, and that is no activity.
        change_record(bench, name, created_at=time.time() - age_seconds, resized_at=time.time())
    new, old = (slice_.gpus[0] for slice_ in snapshot_of(bench).slices)
    assert (new.busy_ratio, 5 <= new.idle_seconds < 60) == (0, True)
    assert old.idle_seconds == pytest.approx(time.clock_gettime(time.CLOCK_BOOTTIME), abs=10)


@pytest.mark.driver_only
def test_the_history_of_a_slice_with_no_ticks_has_no_busy_figures(bench):
    holder(make_slice(bench, "web"))[0].kill()
    standing.remove(host_of(bench), "web")
    (web,) = json.loads(bench.vgpu("ps", "--history", "--json").stdout)
    assert not web.keys() & {"busy_seconds", "busy_ratio", "idle_seconds"}


def readings(*steps):
    """Each step is a snapshot's time, the last activity by the ticks, and the occupancy."""
    meter = BusyMeter()
    for now, active_at, occupied_cus in steps:
        counted = active_at and Activity(active_at_ns=int(active_at * 1e9))
        meter.start_snapshot(now)
        meter.note("slice", counted, occupied_cus)
        yield tuple(meter.measure("slice", counted, occupied_cus, None))


def test_a_long_kernel_still_counts_after_its_end():
    found = readings((100, 96, 8), (103, 96, 8), (105, 96, 0), (120, 96, 0))
    assert list(found) == [(0.4, 0, 0), (0.7, 3, 0), (0.7, 3, 2), (0, 3, 17)]


def test_long_kernels_in_a_row_add_up():
    *_, last = readings((100, 99, 0), (103, 101, 8), (104, 101, 8), (107, 105, 8))
    assert last == (0.5, 5, 0)


def test_waves_that_the_ticks_have_seen_are_not_counted_twice():
    assert list(readings((100, 99.9, 8), (101, 100.9, 8))) == [(0, 0, 0)] * 2


def test_a_launch_before_its_tick_is_not_counted_from_the_last_work_long_ago():
    *_, last = readings((1000, 5, 0), (1001, 5, 8))
    assert last == (0.1, 1, 0)


def test_without_ticks_waves_show_activity_and_their_absence_shows_nothing():
    assert list(readings((100, None, 8), (101, None, 0))) == [(None, None, 0), (None, None, None)]
