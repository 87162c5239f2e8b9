"""Several users share one registry, and cannot touch each other's slices."""

import os
import stat
import subprocess
from pathlib import Path

import pytest

from cli.commands import (
    ALICE,
    BOB,
    VGPU,
    VGPU_RUN,
    assert_refused,
    become,
    booked,
    folder_of,
    host_of,
    kill_supervisor,
    public_client,
    variable_of,
)
from support import need_root, unshare
from support.bench import Launcher
from support.client import GIB, OUT_OF_MEMORY


@pytest.fixture(autouse=True)
def _strictest_umask(bench):
    """Nothing that is shared may depend on it."""
    before = os.umask(0o077)
    yield
    os.umask(before)


def held_bytes_as_seen_by(bench, uid):
    """From a fork that keeps no privilege at all."""
    host, (reader, writer) = host_of(bench), os.pipe()
    host.gpus()
    if (pid := os.fork()) == 0:
        try:
            os.setuid(uid)
            os.write(writer, str(sum(booking.allocation.held_bytes for booking in host.bookings())).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader) as answer:
        return int(answer.read())


def test_users_get_disjoint_slices_and_keep_their_own_limits(bench, alice, bob):
    clients = [user.run_client("--cores", "25", "--memory", f"{n}G") for n, user in [(1, alice), (2, bob)]]
    assert len({variable_of(client, "HSA_CU_MASK") for client in clients}) == 2
    assert [client.memory_info()[1] for client in clients] == [GIB, 2 * GIB]
    assert [client.try_allocate(GIB) for client in clients] == [OUT_OF_MEMORY, 0]
    assert held_bytes_as_seen_by(bench, 61003) == 3 * GIB


def test_nobody_else_can_change_a_slice(bench, alice, bob):
    assert alice.vgpu("create", "web", "--memory", "1G").returncode == 0
    assert_refused(bob.vgpu("resize", "web", "--memory", "2G"), "belongs to", str(ALICE), status=1)
    assert_refused(bob.vgpu("remove", "web"), "belongs to", status=1)
    assert_refused(bob.vgpu_run("--slice", "web", "true"), "belongs to")
    assert_refused(bench.vgpu_run("--slice", "web", "true"), "belongs to")
    assert_refused(bob.vgpu("create", "x", "--user", str(ALICE)), "only root", status=1)
    for folder in bench.state.glob("**/web@*"):
        assert folder.parent.stat().st_mode & stat.S_ISVTX
        for path in [folder, *folder.iterdir()]:
            assert path.lstat().st_uid == ALICE
            assert path.is_symlink() or stat.S_IMODE(path.stat().st_mode) in (0o644, 0o755)
    assert bench.vgpu("resize", "web", "--memory", "2G").returncode == 0
    assert alice.vgpu("resize", "web", "--memory", "3G").returncode == 0


def test_another_user_s_dead_slice_blocks_neither_name_nor_room(bench, alice, bob):
    client = alice.run_client("--name", "job")
    kill_supervisor(client)
    client.kill()
    assert bob.vgpu_run("--name", "job", "true").returncode == 0
    assert (folder_of(bench, "job") / "grant").exists()


def test_root_makes_a_slice_for_a_user(bench, alice):
    assert bench.vgpu("create", "thesis", "--memory", "1G", "--user", str(ALICE)).returncode == 0
    assert alice.run_client("--slice", "thesis").memory_info()[1] == GIB
    assert_refused(bench.vgpu("create", "x", "--user", "no such user"), "no such user", status=1)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["grant", "record.json", ".record.json.new"])
def test_root_follows_no_link_in_a_user_s_folder(bench, name, link):
    need_root()
    bench.vgpu("create", "web", "--memory", "1G", "--user", str(ALICE))
    folder, victim = folder_of(bench, "web"), bench.folder / "victim"
    content = (folder / name.strip(".").removesuffix(".new")).read_bytes()
    victim.write_bytes(content)
    (folder / name).unlink(missing_ok=True)
    link(victim, folder / name)
    bench.vgpu("resize", "web", "--memory", "2G")
    assert bench.vgpu("remove", "web").returncode == 0
    assert (victim.read_bytes(), victim.stat().st_uid) == (content, 0)


def test_root_s_workload_may_drop_privileges_but_others_cannot_reach_its_ledger(bench):
    command = [VGPU_RUN, "--name", "job", "--memory", "4G", *become(ALICE), public_client(bench)]
    client = bench.start(command, bench.command_environment)
    block = client.allocate(3 * GIB)
    assert client.try_allocate(GIB) == OUT_OF_MEMORY

    folder, token = folder_of(bench, "job"), Path(variable_of(client, "LD_AUDIT")).parent.name
    as_bob = [
        *become(BOB, reads_anything=False),
        "sh",
        "-c",
        'find "$0"; cat "$0"/grant "$0"/record.json',
        folder,
    ]
    seen = subprocess.run(as_bob, capture_output=True, cwd="/").stdout
    assert b"VGPUGRNT" in seen
    assert token.encode() not in seen
    assert b"ledger" not in seen

    # Others cannot see its use fall, so for them the room stays booked.
    bench.vgpu("resize", "job", "--memory", "1G")
    assert 3 * GIB <= held_bytes_as_seen_by(bench, BOB) < 4 * GIB
    client.free(block)
    bench.vgpu_run("--memory", "1G", "true")
    assert held_bytes_as_seen_by(bench, BOB) == GIB


def test_others_learn_what_a_lowered_slice_with_containers_has_freed(bench, alice):
    alice.vgpu("create", "web", "--memory", "4G")
    assert alice.vgpu("container-args", "web").returncode == 0
    client = alice.run_client("--slice", "web")
    block = client.allocate(3 * GIB)
    alice.vgpu("resize", "web", "--memory", "1G")
    assert held_bytes_as_seen_by(bench, BOB) >= 3 * GIB
    client.free(block)
    alice.vgpu_run("--memory", "1G", "true")
    assert held_bytes_as_seen_by(bench, BOB) == GIB


def test_the_default_folders(bench):
    need_root()
    """In a mount namespace with an empty /run, /dev/shm and /var/lib. Emptying them again is a reboot."""
    home = bench.folder / "home"
    home.mkdir()
    os.chown(home, ALICE, ALICE)
    script = f"""
        set -e
        boot() {{ mount -t tmpfs none /dev/shm; mount -t tmpfs -o mode=755 none /run; }}
        alice() {{ {" ".join(become(ALICE))} "$@"; }}
        boot; mount -t tmpfs -o mode=755 none /var/lib
        alice {VGPU} create own --cores 25 >/dev/null
        stat -c '%u %a' /dev/shm/vgpu
        {VGPU} create given --cores 25 --user {ALICE} >/dev/null
        stat -c '%u %a' /dev/shm/vgpu
        boot; mkdir -m 1777 /run/vgpu
        XDG_STATE_HOME=/nonexistent {VGPU} create later --cores 25 | grep -o '(0-'
        alice {VGPU_RUN} --slice given sh -c 'echo $HSA_CU_MASK ${{LD_AUDIT%@*}}'
        alice {VGPU_RUN} --slice own sh -c 'echo $HSA_CU_MASK'
        alice {VGPU} remove given
        alice {VGPU_RUN} --cores 25 printenv HSA_CU_MASK
        boot; ln -s {home} /dev/shm/vgpu
        {VGPU_RUN} true 2>&1 | grep -o 'symbolic link'
    """
    real = {
        "VGPU_SIMULATE": None,
        "VGPU_STATE_DIR": None,
        "VGPU_SYSROOT": bench.sysroot,
        "XDG_STATE_HOME": home,
    }
    done = Launcher(bench, bench.command_environment).run(*unshare("--mount"), "sh", "-c", script, **real)
    quarter = bench.gpus[0].cus // 4
    second, third = f"0:{quarter}-{2 * quarter - 1}", f"0:{2 * quarter}-{3 * quarter - 1}"
    # Root could not see the store in Alice's home, so her slice comes back on other CUs.
    expected = [f"{ALICE} 1777", "0 1777", "(0-", f"{second} /run/vgpu/given", third, second, "symbolic link"]
    assert done.stdout.splitlines() == expected, done.stderr
    assert booked(bench) == []
