"""A release starts work, pip upgrades it in place, and the two versions run side by side."""

import json
import shutil
from pathlib import Path

import pytest

from compatibility.install import FIRST_RELEASE, RELEASES, Install, build_wheel, pip_install, released_source
from compatibility.interface import fetch
from support import CHECKOUT, need_module, wait_for
from support.client import GIB, MIB, OUT_OF_MEMORY

pytestmark = [pytest.mark.slow, pytest.mark.driver_only, pytest.mark.xdist_group("upgrade")]


@pytest.fixture(scope="module")
def new_wheel(tmp_path_factory):
    need_module("build")
    current = tmp_path_factory.mktemp("current")
    for name in ("csrc", "pyhooks", "shim"):
        shutil.copytree(CHECKOUT / name, current / name, ignore=shutil.ignore_patterns("*.so", "*.egg-info"))
    for file in filter(Path.is_file, CHECKOUT.glob("[!.]*")):
        shutil.copy(file, current)
    return build_wheel(current)


def shim_inode(client):
    lines = Path(f"/proc/{client.pid}/maps").read_text().splitlines()
    return next(line.split()[4] for line in lines if "libvgpu.abi3" in line or "/shim-" in line)


def held_bytes(bench, clients):
    pids = {client.pid for client in clients}
    return sum(process.vram_bytes[0] for process in bench.machine.books().processes if process.pid in pids)


def assert_share(bench, clients, limit_bytes):
    """Whichever fills the slice first, the driver gives them the one limit together."""
    for order in (clients, clients[::-1]):
        for client in order:
            assert client.fill(first_bytes=256 * MIB).error == OUT_OF_MEMORY, client.stderr
        assert limit_bytes - 160 * MIB <= held_bytes(bench, clients) <= limit_bytes
        assert order[-1].try_allocate(64 * MIB) == OUT_OF_MEMORY
        for client in order:
            client.release()


@pytest.mark.parametrize("release", RELEASES)
def test_upgrade_in_place(make_bench, tmp_path, new_wheel, release):
    bench = make_bench("mi300x")
    old_wheel = build_wheel(released_source(tmp_path, release))
    upgraded = Install(bench, pip_install(bench.folder / "upgraded", old_wheel))
    # Another user's, or a second environment's, which nobody upgrades.
    old = Install(bench, pip_install(bench.folder / "old", old_wheel))

    upgraded.output("vgpu", "create", "web", "--memory=2G", "--cores=25")
    upgraded.output("vgpu", "create", "simulated", "--memory=1G", "--simulate=mi210", LD_PRELOAD=None)
    old_server = upgraded.run_client("--slice=web")
    old_trainer = upgraded.run_client("--name=train", "--memory=2G", "--cores=50", "--report")
    for client in (old_server, old_trainer):
        client.allocate(512 * MIB)
    # A waiter of 86eeb23 imports more of its code later, so its own install must stay. The manual says so.
    waiters_install = upgraded if release == FIRST_RELEASE else old
    with (
        upgraded.vgpud() as old_port,
        waiters_install.background(
            "vgpu-run", "--name=old-waiter", "--cores=50", "--wait", "--", "true"
        ) as old_waiter,
    ):
        old_waiter.wait_for_log("waiting")
        pip_install(bench.folder / "upgraded", new_wheel)

        # Processes of both versions share each slice's budget.
        new_server = upgraded.run_client("--slice=web")
        new_trainer = old_trainer.fork()
        new_trainer.exec()
        assert shim_inode(new_server) != shim_inode(old_server)
        # Later releases give a slice a copy of the shim, which the upgrade leaves alone.
        assert (shim_inode(new_trainer) != shim_inode(old_trainer)) == (release == FIRST_RELEASE)
        assert_share(bench, [old_server, new_server], 2 * GIB)
        assert_share(bench, [old_trainer, new_trainer], 2 * GIB)

        # The new commands see and resize what an old vgpu-run holds.
        (train,) = upgraded.slices()["train"]["gpus"]
        assert (train["used_bytes"], train["cu_list"]) == (
            held_bytes(bench, [old_trainer, new_trainer]),
            "76-227",
        )
        for size_gib in (4, 3):
            upgraded.output("vgpu", "resize", "train", f"--memory={size_gib}G")
            assert old_trainer.memory_info()[1] == size_gib * GIB
            assert_share(bench, [old_trainer, new_trainer], size_gib * GIB)

        # Old commands and the old vgpud count what the new code books, and leave it alone.
        upgraded.output("vgpu", "create", "fresh", "--memory=1G", "--cus=32")
        newcomer = upgraded.run_client("--name=newcomer", "--memory=1G", "--cus=32")
        newcomer.allocate(256 * MIB)
        assert old.attempt("vgpu-run", "--cus=32", "--memory=1G", "true").returncode == 125
        old.output("vgpu", "resize", "newcomer", "--memory=2G")
        assert_share(bench, [newcomer], 2 * GIB)
        visitors = [old.run_client("--slice=fresh"), upgraded.run_client("--slice=fresh")]
        assert_share(bench, visitors, GIB)
        for visitor in visitors:
            assert visitor.finish() == 0
        served = json.loads(fetch(old_port, "/api/v1/snapshot")[2])
        assert served["errors"] == []
        assert used(served["slices"]) == used(upgraded.slices().values()) == used(old.slices().values())

        # A new waiter and an old one both get the room that the old vgpu-run gives back.
        with upgraded.background(
            "vgpu-run", "--name=new-waiter", "--cores=50", "--wait", "--", "true"
        ) as waiter:
            waiter.wait_for_log("waiting")
            new_trainer.finish()
            assert (old_waiter.poll(), waiter.poll()) == (None, None)
            assert old_trainer.finish() == 0
            old_waiter.assert_succeeds()
            waiter.assert_succeeds()
    assert "peak" in old_trainer.stderr

    upgraded.output("vgpu", "remove", "web")
    for client in (newcomer, new_server, old_server):
        assert client.finish() == 0
        assert "Traceback" not in client.stderr
    upgraded.output("vgpu", "remove", "fresh")
    wait_for(lambda: not upgraded.slices(), "every slice to end")
    names = ["fresh", "new-waiter", "newcomer", "old-waiter", "train", "web"]
    for install in (upgraded, old):
        assert sorted(record["name"] for record in install.json("vgpu", "ps", "--history")) == names

    # A simulated machine that the old version made still runs.
    probe = (upgraded.scripts / "vgpu", "probe")
    (found,) = upgraded.json("vgpu-run", "--simulate=mi210", "--slice=simulated", *probe, LD_PRELOAD=None)
    assert (found["limit"], found["total_bytes"]) == ("live", GIB)


def used(slices):
    return {
        found["name"]: (found["gpus"][0]["limit_bytes"], found["gpus"][0]["used_bytes"]) for found in slices
    }
