"""Standing slices as an admin manages them: locked, made again and again, and named alike by two users."""

import pytest

import vgpu
from admin.jobs import listing
from cli.commands import ALICE, BOB, assert_refused, booked, host_of
from support.client import GIB, OUT_OF_MEMORY
from vgpu.registry.entry import find_entry

pytestmark = pytest.mark.driver_only


def entry_of(bench, name):
    return find_entry(host_of(bench).registry.live_entries(), name)


def test_an_owner_cannot_undo_what_root_has_locked(bench, alice):
    client = alice.run_client("--name=train", "--memory=8G", "--cores=50")
    assert bench.vgpu("resize", "train", "--memory=2G", "--cores=25", "--lock").returncode == 0
    for raised in ("--memory=8G", "--cores=50", "--max-memory=8G", "--max-cores=50", "--priority=high"):
        assert_refused(alice.vgpu("resize", "train", raised), "root has locked it", status=1)
    assert_refused(alice.vgpu("resize", "train", "--unlock"), "only root", status=1)
    assert client.try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert alice.vgpu("resize", "train", "--memory=1G").returncode == 0
    assert_refused(alice.vgpu("resize", "train", "--memory=2G"), "root has locked it", status=1)
    assert bench.vgpu("resize", "train", "--unlock", "--time=2h").stdout.endswith("time limit 2h, unlocked\n")
    assert alice.vgpu("resize", "train", "--memory=8G").returncode == 0
    client.allocate(4 * GIB)


def test_a_locked_standing_slice_stays_so_when_it_is_used(bench, alice):
    assert_refused(alice.vgpu("create", "thesis", "--lock"), "only root", status=1)
    bench.vgpu("create", "thesis", "--memory=2G", "--time=2d", f"--user={ALICE}", "--lock")
    assert alice.vgpu_run("--slice=thesis", "--", "true").returncode == 0
    for command in (
        ["remove"],
        ["resize", "--time=3d"],
        ["resize", "--time=1h"],
        ["resize", "--idle-timeout=1"],
        ["create", "--memory=4G", "--ensure"],
    ):
        assert_refused(alice.vgpu(*command, "thesis"), "root has locked it", status=1)
    assert bench.vgpu("remove", "thesis").returncode == 0
    assert bench.vgpu("remove", "thesis", "--if-exists").stdout == "thesis: already absent\n"
    assert_refused(bench.vgpu("remove", "thesis"), "no slice named", status=1)


def test_a_repeated_remove_never_goes_on_to_another_user_s_slice(bench, bob):
    for owner in (0, ALICE):
        bench.vgpu("create", "web", "--memory=1G", f"--user={owner}")
    first, second = (bench.vgpu("remove", "web", "--if-exists") for _ in range(2))
    assert (first.returncode, second.returncode, entry_of(bench, "web").uid) == (0, 0, ALICE)
    assert f"{ALICE}/web is another user's" in second.stderr
    assert bob.vgpu("remove", "web", "--if-exists").stdout == "web: already absent\n"
    assert bench.vgpu("remove", f"{ALICE}/web", "--if-exists").returncode == 0
    assert booked(bench) == []


def test_ensure_can_be_repeated_and_reaches_running_programs(bench):
    def is_changed(*options):
        return listing(bench, "create", "web", "--ensure", *options)["changed"]

    assert [is_changed("--memory=2G", "--cores=25") for _ in range(2)] == [True, False]
    client = bench.run_client("--slice=web")
    assert client.try_allocate(3 * GIB) == OUT_OF_MEMORY
    assert [is_changed("--memory=4G", "--cores=25") for _ in range(2)] == [True, False]
    client.allocate(3 * GIB)
    assert bench.vgpu("create", "web", "--ensure", "--memory=4G", "--cores=25").stdout.endswith(
        "already so\n"
    )
    assert_refused(bench.vgpu("create", "web", "--ensure", "--memory=4G"), "shared pool", "remove", status=1)


@pytest.mark.usefixtures("_in_this_process")
@pytest.mark.filterwarnings("ignore:no agent")
def test_ensure_gives_what_create_would_whatever_was_there(bench):
    requests = [
        {"cores": 25},
        {"cores": 100, "labels": {"team": "vision"}, "priority": "high"},
        {"cus": 64, "memory": "10%", "max_memory": "50G", "max_cores": 40, "lend": "cores,memory"},
        {"cores": 30, "align": "stripe", "time": "2d", "idle_timeout": "1h"},
        {},
    ]

    def described():
        content, (one,) = (entry := entry_of(bench, "web")).record, entry.allocations
        terms = (
            content.priority,
            content.lends_cores,
            content.time_limit_seconds,
            content.idle_timeout_seconds,
        )
        return one.memory_bytes, one.cus, one.max_memory_bytes, one.max_cus, dict(content.labels), terms

    for wanted in requests:
        vgpu.create("web", **wanted)
        expected = described()
        for earlier in requests:
            vgpu.create("web", ensure=True, **earlier)
            vgpu.create("web", ensure=True, **wanted)
            assert described() == expected, earlier
            resized_at = entry_of(bench, "web").record.resized_at
            vgpu.create("web", ensure=True, **wanted)
            assert entry_of(bench, "web").record.resized_at == resized_at
        vgpu.remove("web")


def test_two_users_can_both_have_a_slice_named_train(bench, alice, bob):
    assert alice.vgpu("create", "train", "--memory=1G").returncode == 0
    assert bench.vgpu("create", "train", "--memory=2G", f"--user={BOB}").returncode == 0
    assert_refused(alice.vgpu_run("--name=train", "--memory=1G", "--", "true"), "already has")
    assert [user.run_client("--slice=train").memory_info()[1] for user in (alice, bob)] == [GIB, 2 * GIB]
    assert_refused(bench.vgpu("resize", "train", "--memory=3G"), f"{ALICE}/train, {BOB}/train", status=1)
    assert bench.vgpu("resize", f"{ALICE}/train", "--memory=3G").returncode == 0
    sizes = [entry_of(bench, f"{uid}/train").allocations[0].memory_bytes for uid in (ALICE, BOB)]
    assert sizes == [3 * GIB, 2 * GIB]
    for shown in listing(bench, "ps")["slices"]:
        assert bench.vgpu("kill", shown["name"]).returncode == 0
        assert bench.vgpu("remove", shown["name"]).returncode == 0
    assert booked(bench) == []
