"""Resizing a slice's CUs, and the shared pool that makes way, judged by the masks that the driver has."""

import json
import signal

import pytest

import vgpu
from cli.commands import ALICE, BOB, User, assert_refused, booked, dry_run, host_of
from support import wait_for
from support.client import MIB
from vgpu.base.units import cus_of
from vgpu.slices import settle
from vgpu.usage.observer import Observer

ALL = frozenset(range(304))

pytestmark = pytest.mark.usefixtures("_in_this_process")


@pytest.fixture
def bench(request, make_bench):
    return make_bench(getattr(request, "param", "mi300x"))


def working(bench, *options, launcher=None, **variables):
    """A program under vgpu-run that has made its queues."""
    client = (launcher or bench).run_client(*options, **variables)
    client.check("hipMemset", client.allocate(MIB), 7, MIB)
    client.check("hipDeviceSynchronize")
    return client


def cus_in_use(bench, client):
    queues = [one for one in bench.machine.books().compute_queues if one.pid == client.pid and one.live]
    (mask,) = {queue.mask or ALL for queue in queues} or [None]
    return mask


def wait_for_cus(bench, client, cus):
    def masks():
        queues = bench.machine.books().compute_queues
        return {one.mask or ALL for one in queues if one.pid == client.pid and one.live}

    wait_for(lambda: masks() == {frozenset(cus)}, f"CUs {min(cus)}-{max(cus)}")


def booked_cus(bench, name):
    (booking,) = (one for one in host_of(bench).bookings() if one.slice_name == name)
    return cus_of(booking.allocation.cu_mask)


def test_a_resize_reaches_every_queue_and_frees_only_what_they_have_left(bench):
    client = working(bench, "--name", "job", "--memory", "1G", "--cores", "25")
    done = bench.vgpu("resize", "job", "--cores", "40")
    assert (done.stdout, done.stderr) == ("job: GPU 0: 1 GiB, 121 CUs (0-120)\n", "")
    wait_for_cus(bench, client, range(121))
    vgpu.resize("job", cus=32)
    assert cus_in_use(bench, client) == set(range(32))
    assert dry_run(bench, "--cus", "272", "--memory", "1G")["gpus"][0]["cu_list"] == "32-303"


def test_a_stopped_program_keeps_its_cus_until_it_continues(bench, monkeypatch):
    monkeypatch.setattr(settle, "LET_GO_SECONDS", 0.1)
    client = working(bench, "--name", "job", "--memory", "1G", "--cores", "100")
    client.signal(signal.SIGSTOP)
    wait_for(lambda: settle.processes_without_ticks(host := host_of(bench), host.registry.live_entries()[0]))
    with pytest.warns(RuntimeWarning, match=f"has not reached PID {client.pid}"):
        vgpu.resize("job", cores=25)
    assert_refused(bench.vgpu_run("--cores", "25", "true"), "job", "304 CUs still in use")
    client.signal(signal.SIGCONT)
    wait_for(lambda: vgpu.devices()[0].free_cus == 228, "the CUs to come free")
    assert cus_in_use(bench, client) == set(range(76))


def test_the_pool_has_left_the_cus_before_their_owner_gets_them_and_then_grows_back(bench):
    pooled = working(bench, "--memory", "1G")
    with vgpu.reserve(cores=25, memory="1G") as first:
        assert cus_in_use(bench, pooled) == ALL - first.gpus[0].cus
        first.resize(cores=50)
        assert cus_in_use(bench, pooled) == ALL - first.gpus[0].cus == set(range(152, 304))
        first.resize(cores=10)
        wait_for_cus(bench, pooled, range(30, 304))
    wait_for_cus(bench, pooled, ALL)


def test_the_pool_keeps_its_floor(bench):
    with vgpu.reserve(memory="1G") as pooled, vgpu.reserve(cores=50, memory="1G") as owner:
        with pytest.raises(vgpu.NoRoomError, match="shared pool keeps at least 30"):
            vgpu.reserve(cores=41, memory="1G")
        with pytest.raises(vgpu.NoRoomError, match="shared pool keeps at least 30"):
            owner.resize(cores=95)
        with pytest.raises(vgpu.NoRoomError, match="no size means the whole GPU"):
            vgpu.reserve(max_cores=100)
        assert (len(pooled.gpus[0].cus), len(owner.gpus[0].cus)) == (152, 152)
        (bench.folder / "admin.toml").write_text("least_shared_cores = 0")
        owner.resize(cus=296)
        assert len(pooled.gpus[0].cus) == 8


def test_a_gpu_with_free_cus_is_chosen_before_a_pool_is_shrunk(make_bench):
    bench = make_bench("mi300x:2")
    assert bench.vgpu("create", "pooled", "--memory", "1G").returncode == 0
    assert dry_run(bench, "--cores", "25")["gpus"][0]["index"] == 1
    assert dry_run(bench, "--cores", "25", "--gpu", "0")["gpus"][0]["cu_list"] == "0-75"
    assert booked_cus(bench, "pooled") == ALL


def test_a_pool_that_does_not_let_go_gives_the_cus_to_nobody(bench, monkeypatch):
    pooled = working(bench, "--name", "pooled", "--memory", "1G")
    vgpu.create("other", memory="1G", cores=10)
    pooled.signal(signal.SIGSTOP)
    # As if it were stopped just after the booking had seen it tick.
    monkeypatch.setattr(settle, "processes_without_ticks", lambda *_: [])
    monkeypatch.setattr(settle, "LET_GO_SECONDS", 0.1)
    for attempt in (
        lambda: vgpu.reserve(cores=25),
        lambda: vgpu.create("web", cores=25),
        lambda: vgpu.resize("other", cores=25),
    ):
        with pytest.raises(vgpu.NoRoomError, match="pooled still runs on them"):
            attempt()
        assert booked(bench) == ["other", "pooled"]
        assert (booked_cus(bench, "other"), booked_cus(bench, "pooled")) == (
            set(range(30)),
            set(range(30, 304)),
        )


def test_a_program_with_no_ticks_keeps_the_pool_as_it_is(bench):
    pooled = working(bench, "--name", "pooled", "--memory", "1G", HSA_ENABLE_INTERRUPT="0")
    assert_refused(bench.vgpu_run("--cores", "25", "true"), "pooled", "304 shared CUs")
    assert cus_in_use(bench, pooled) == ALL


def test_a_slice_can_leave_the_pool_for_cus_of_its_own(bench):
    leaving, staying = (working(bench, "--name", name, "--memory", "1G") for name in ("leaving", "staying"))
    vgpu.resize("leaving", cores=25)
    assert (cus_in_use(bench, leaving), cus_in_use(bench, staying)) == (set(range(76)), set(range(76, 304)))


def test_slices_inside_follow_the_outer_one(bench):
    outer = ("--name", "outer", "--memory", "4G", "--cores", "25", "--", "vgpu-run", "--memory", "1G")
    inner = working(bench, *outer)
    vgpu.resize("outer", cores=50)
    wait_for_cus(bench, inner, range(152))
    vgpu.resize("outer", cus=16)
    assert cus_in_use(bench, inner) == set(range(16))


@pytest.mark.parametrize("bench", ["mi300x:2"], indirect=True)
def test_a_nested_slice_keeps_no_cus_booked_on_a_gpu_that_it_lacks(bench):
    vgpu.create("outer", gpus=2, memory="8G", cores=50)
    inner = working(bench, "--slice=outer", "--", "vgpu-run", "--gpu=1", "--memory=1G")
    vgpu.resize("outer", cores=25)
    wait_for_cus(bench, inner, range(76))
    wait_for(lambda: [one.free_cus for one in vgpu.devices()] == [228, 228], "the CUs to come free")


def test_a_resize_names_the_nested_slices_that_lose_their_cus(bench):
    assert bench.vgpu("create", "outer", "--memory=8G", "--cores=50").returncode == 0
    for name in ("left", "right"):
        bench.run_client("--slice=outer", "--", "vgpu-run", f"--name={name}", "--cores=50")
    assert bench.vgpu("resize", "outer", "--cores=60").stderr == ""
    assert "no longer has the CUs of right inside it" in bench.vgpu("resize", "outer", "--cores=25").stderr


@pytest.mark.filterwarnings("ignore:it no longer has the CUs")
def test_a_listing_has_the_cus_that_nested_slices_were_moved_to(bench):
    def listed():
        slices = Observer(host_of(bench)).take().slices
        return {one.name: (cus_of(one.gpus[0].cu_mask), one.gpus[0].shares_cus) for one in slices}

    vgpu.create("outer", memory="8G", cores=50)
    left, right = (
        working(bench, "--slice=outer", "--", "vgpu-run", f"--name={name}", f"--cus={count}")
        for name, count in (("left", 120), ("right", 32))
    )
    # `right` keeps a part of its CUs, then none, and then gets them all back.
    for outer_cus, right_cus in ((136, range(120, 136)), (76, range(32)), (152, range(120, 152))):
        vgpu.resize("outer", cus=outer_cus)
        expected = {"left": (left, range(min(120, outer_cus))), "right": (right, right_cus)}
        for name, (client, cus) in expected.items():
            wait_for_cus(bench, client, cus)
            shown = (set(cus), outer_cus == 76)
            wait_for(lambda name=name, shown=shown: listed()[name] == shown, f"{name} to be listed so")


def test_no_resize_or_growth_passes_the_mask_that_a_slice_was_started_under(bench):
    pooled = working(bench, "--name", "job", "--memory", "1G", HSA_CU_MASK="0:0-63")
    vgpu.reserve(cores=25, memory="1G").close()
    assert booked_cus(bench, "job") == cus_in_use(bench, pooled) == set(range(64))
    assert_refused(bench.vgpu("resize", "job", "--cus", "80"), "0-63", status=1)


def test_without_an_agent_a_user_shrinks_only_their_own_pool(bench):
    alice, bob = User(bench, ALICE), User(bench, BOB)
    pooled = working(bench, "--name", "pooled", "--memory", "1G", launcher=alice)
    assert_refused(bob.vgpu_run("--cores", "25", "true"), "pooled")
    working(bench, "--cores", "25", launcher=alice)
    assert cus_in_use(bench, pooled) == set(range(76, 304))


def test_a_resize_keeps_to_the_users_cap_on_cores(bench):
    (bench.folder / "admin.toml").write_text("[each_user]\ncores = 30")
    vgpu.create("web", cores=25)
    assert_refused(bench.vgpu("resize", "web", "--cores", "40"), "30 %", status=1)
    assert_refused(bench.vgpu("resize", "web", "--cores", "10", "--cus", "8"), "same thing", status=1)
    assert len(booked_cus(bench, "web")) == 76


def test_priority_reaches_running_queues(bench):
    client = working(bench, "--name", "job", "--memory", "1G")

    def priorities():
        return {queue.priority for queue in bench.machine.books().compute_queues if queue.pid == client.pid}

    at_first = priorities()
    for priority, expected in [("high", {15}), ("low", {0}), ("normal", at_first)]:
        assert bench.vgpu("resize", "job", "--priority", priority).returncode == 0
        wait_for(lambda expected=expected: priorities() == expected, f"{priority} priority")


def test_the_account_has_the_cus_of_each_period(bench, monkeypatch):
    now = [1e9]
    monkeypatch.setattr("time.time", lambda: now[0])
    with vgpu.reserve(cus=100, memory="1G") as held:
        for change in ({"cus": 20}, {"memory": "2G"}):
            now[0] += 3600
            held.resize(**change)
        now[0] += 1800
    (account,) = json.loads(bench.vgpu("ps", "--history", "--json").stdout)
    assert account["cu_hours"] == pytest.approx(100 + 20 + 10)
