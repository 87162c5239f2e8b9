"""Booking beside real programs that are in no slice."""

import json
import os
import pickle

import vgpu
from cli.commands import ALICE, BOB, VGPU, assert_refused, become, dry_run, folder_of, host_of, public_client
from support import need_root, unshare
from support.bench import SCRIPTS, Launcher
from support.client import GIB, MIB, Out
from vgpu.request.parse import parse_request
from vgpu.slices import book, census
from vgpu.slices.outside import survey


def hold(starter, size_bytes, **options):
    client, route = starter.light_client(**options)
    client.allocate(size_bytes, route)
    return client


def hold_in_slice(bench, size_bytes, *options, inner=()):
    launcher = [SCRIPTS / "vgpu-run", *options, "--", *inner]
    commands = Launcher(bench, bench.command_environment)
    return hold(commands, size_bytes, launcher=launcher, program=public_client(bench))


def outside_as_seen_by(bench, uid):
    """From a fork that keeps no privilege at all."""
    host, (reader, writer) = host_of(bench), os.pipe()
    policy = host.policy()
    survey(host, policy)  # loads what the user may not be able to read
    if (pid := os.fork()) == 0:
        try:
            os.setuid(uid)
            os.write(writer, pickle.dumps(survey(host, policy)[0][1]))
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader, "rb") as answer:
        return pickle.load(answer)


def test_a_job_goes_where_there_really_is_room(make_bench, monkeypatch):
    bench = make_bench("mi210:4")
    outsider = bench.client()
    outsider.allocate(60 * GIB)
    job = bench.run_client("--memory", "16G")
    job.allocate(15 * GIB)
    assert bench.used_bytes(1) >= 15 * GIB
    refused = bench.vgpu_run("--gpu", "0", "--memory", "16G", "true")
    assert_refused(refused, "GPU 0: 3.9", "outside any slice", f"PID {outsider.pid} (", "--wait")

    first, second, *_ = json.loads(bench.vgpu("devices", "--json").stdout)
    assert (first["outside_memory_bytes"], second["outside_memory_bytes"]) == (bench.used_bytes(0), 0)
    assert [holder["pid"] for holder in first["outside_processes"]] == [outsider.pid]
    assert 3.9 * GIB < first["free_memory_bytes"] < 4 * GIB
    assert second["free_memory_bytes"] == 47 * GIB
    assert f"GPU 0: 60 GiB is in use outside any slice, by PID {outsider.pid}" in bench.vgpu("devices").stdout
    monkeypatch.setattr("vgpu.api.open_host", lambda _: host_of(bench))
    assert vgpu.devices()[0][-2:] == (first["free_memory_bytes"], first["outside_memory_bytes"])


def test_what_is_booked_beside_an_outsider_can_be_used_and_cannot_grow_into_it(make_bench):
    bench = make_bench("mi210")
    outsider = hold(bench, 20 * GIB)
    job = bench.run_client("--name", "job")
    limit_bytes = job.memory_info()[1]
    assert 43 * GIB < limit_bytes < 44 * GIB
    assert (
        f"gets only 43.31 GiB of GPU 0: 20 GiB is in use outside any slice, by PID {outsider.pid}"
        in job.stderr
    )
    assert job.fill().size_bytes > limit_bytes - 256 * MIB
    assert bench.machine.books().gpus[0].refusals == 0
    assert_refused(bench.vgpu("resize", "job", "--memory", "50G"), f"PID {outsider.pid}", status=1)


def test_joining_a_standing_slice_whose_room_was_taken_warns(make_bench):
    bench = make_bench("mi210")
    bench.vgpu("create", "web", "--memory", "16G")
    outsider = hold(bench, 60 * GIB)
    done = bench.vgpu_run("--slice", "web", "true")
    assert done.returncode == 0
    assert "gets only 3.93 GiB of GPU 0" in done.stderr
    assert f"PID {outsider.pid}" in done.stderr


def test_a_waiter_starts_when_the_outsider_ends(make_bench):
    bench = make_bench("mi210")
    outsider, heard = hold(bench, 60 * GIB), []

    def on_wait(refusal):
        heard.append(refusal.problem)
        outsider.kill()

    lease = book.book(host_of(bench), parse_request(memory="32G"), book.Description(), 30, on_wait)
    lease.release(processes_may_remain=False)
    assert f"PID {outsider.pid}" in heard[0]


def test_memory_that_the_driver_is_still_freeing_refuses_nobody(make_bench, monkeypatch):
    bench = make_bench("mi210")
    bench.machine.hold_for_graphics(0, 60 * GIB)
    left_gib = iter([30, 0])
    monkeypatch.setattr("time.sleep", lambda _: bench.machine.hold_for_graphics(0, next(left_gib) * GIB))
    offer = book.preview(host_of(bench), parse_request(), book.Description())
    assert (offer.record.allocations[0].memory_bytes, offer.warnings) == (63 * GIB, [])


def test_a_figure_that_one_reading_alone_shows_is_not_counted(make_bench, monkeypatch):
    """As when a slice frees a buffer before its ledger is read, and takes another afterwards."""
    bench = make_bench("mi210")
    figures = iter([6 * GIB, 6 * GIB])
    monkeypatch.setattr(census, "card_used_bytes", lambda *_: next(figures, 0))
    host = host_of(bench)
    assert survey(host, host.policy())[0][1] == (0, ())


def test_a_desktop_counts_only_beyond_what_is_held_back(make_bench):
    bench = make_bench("w7900")
    whole = dry_run(bench)["gpus"]
    bench.machine.hold_for_graphics(0, 400 * MIB)
    assert dry_run(bench)["gpus"] == whole
    bench.machine.hold_for_graphics(0, 4 * GIB)
    assert_refused(
        bench.vgpu_run("--memory", "45G", "true"), "4 GiB is in use outside any slice, by a desktop"
    )


def test_no_ledger_is_read_while_the_card_is_nearly_empty(make_bench, monkeypatch):
    bench = make_bench("mi210")
    hold_in_slice(bench, 100 * MIB, "--memory", "1G")
    monkeypatch.delattr(census, "take_census")
    assert book.preview(host_of(bench), parse_request(memory="62G"), book.Description()).warnings == []


def test_nested_slices_and_managed_memory_hide_nothing_and_count_once(make_bench):
    bench = make_bench("mi210")
    job = bench.run_client("--memory", "32G", "--", "vgpu-run", "--memory", "24G")
    job.allocate(8 * GIB)
    job.check("hipMallocManaged", Out(8), 4 * GIB, 1)
    host = host_of(bench)
    assert survey(host, host.policy())[0][1] == (0, ())
    hold(bench, 3 * GIB)
    assert survey(host, host.policy())[0][1].memory_bytes == 3 * GIB


def test_a_partition_is_measured_by_its_processes(make_bench):
    bench = make_bench("mi300x-cpx")
    hold(bench, 20 * GIB)
    assert [gpu["index"] for gpu in dry_run(bench, "--memory", "8G")["gpus"]] == [1]


def test_a_user_who_cannot_read_roots_ledgers_counts_each_byte_once(make_bench):
    need_root()
    bench = make_bench("mi210")
    hold_in_slice(bench, 4 * GIB, "--memory", "16G")
    hold_in_slice(bench, 2 * GIB, "--memory", "16G", inner=become(BOB))
    # As in a container: another user's process, with the slice mounted and no vgpu-run above it.
    lease = book.book(host_of(bench), parse_request(memory="8G"), book.Description("boxed"))
    inner = next(path for path in folder_of(bench, "boxed").iterdir() if path.is_dir())
    mounting = [*unshare("--mount"), "sh", "-c", 'mount --bind "$0" "$0" && exec "$@"', inner, *become(BOB)]
    hold(
        Launcher(bench, lease.environment(bench.environment)),
        GIB,
        launcher=mounting,
        program=public_client(bench),
    )
    assert outside_as_seen_by(bench, ALICE) == (0, ())
    # Less than the slices have booked and are not using, so the card's figure alone would not show it.
    outsider = hold(bench, 10 * GIB, launcher=become(BOB), program=public_client(bench))
    outside = outside_as_seen_by(bench, ALICE)
    assert outside == (10 * GIB, ((outsider.pid, 10 * GIB, "client", BOB),))
    lease.release(processes_may_remain=True)


def test_another_pid_namespace_counts_each_byte_once(make_bench):
    bench = make_bench("mi210")
    apart = unshare("--pid", "--fork", "--mount-proc", "--kill-child")
    hold_in_slice(bench, 4 * GIB, "--memory", "16G")
    hold_in_slice(bench, 2 * GIB, "--memory", "16G", inner=apart)
    hold(bench, 10 * GIB)
    commands = Launcher(bench, bench.command_environment)
    for prefix in ([], apart):
        done = commands.run(*prefix, VGPU, "devices", "--json")
        assert json.loads(done.stdout)[0]["outside_memory_bytes"] == 10 * GIB


def test_from_a_container_the_hosts_pids_are_not_looked_up(make_bench):
    bench = make_bench("mi210")
    outsider = hold(bench, 10 * GIB)
    bench.machine.refresh_sysfs()
    as_real = {"VGPU_SIMULATE": None, "VGPU_SYSROOT": bench.sysroot}
    apart = unshare("--pid", "--fork", "--mount-proc")
    done = Launcher(bench, bench.command_environment).run(*apart, VGPU, "devices", **as_real)
    assert f"10 GiB is in use outside any slice, by host PID {outsider.pid} (10 GiB)" in done.stdout


def test_a_capped_user_who_gives_no_size_gets_the_allowance(bench):
    (bench.folder / "admin.toml").write_text('[each_user]\nmemory = "16G"\ncores = 25\n')
    job = bench.run_client()
    assert (job.memory_info()[1], job.stderr) == (16 * GIB, "")
