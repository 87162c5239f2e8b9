"""Slices to observe, started without a supervisor or a runtime, and the files to damage."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path

from cli.commands import ALICE, BOB, folder_of, host_of
from support import need_root, unshare
from support.bench import Bench, Launcher
from support.client import GIB, MIB, Client, Route
from vgpu.base import files
from vgpu.base.units import mask_of
from vgpu.registry import agents, loans
from vgpu.registry.entry import find_entry
from vgpu.registry.folder import open_to_containers
from vgpu.request.parse import parse_request
from vgpu.slices import standing
from vgpu.slices.book import Description
from vgpu.slices.time_limits import TimeLimits
from vgpu.usage.observer import Observer
from vgpu.usage.snapshot import Slice, Snapshot
from vgpu.views import metrics
from vgpu_shim import changes

NASTY = "=1+1 \"q\" 'r' \\ <script>alert(1)</script> [red]x[/] \x1b[2J\x9b\n\r\u202e\udcff é漢"


def make_slice(bench: Bench, name: str, labels: dict[str, str] | None = None, **request) -> Launcher:
    host = host_of(bench)
    standing.create(
        host, parse_request(**{"memory": "1G", **request}), Description(name, labels=labels or {})
    )
    lease = standing.join(host, name)
    lease.release(processes_may_remain=False)
    return Launcher(bench, lease.environment(bench.environment), ledger_of(bench, name))


def holder(
    launcher: Launcher, /, size_bytes: int = 64 * MIB, gpu: int = 0, **options
) -> tuple[Client, Route]:
    client = launcher.client(**options)
    route = launcher.bench.open_driver(client, gpu)
    client.allocate(size_bytes, route)
    return client, route


def in_container(bench: Bench, name: str) -> list[str]:
    """A launcher that mounts the slice as an engine would, and does nothing to load the shim."""
    with files.closing(files.open_folder(folder_of(bench, name))) as folder:
        view = folder_of(bench, name) / open_to_containers(folder)
    script = f'mount --bind "{view}" "$(mktemp -d -p "{bench.folder}")" && exec "$0"'
    return [*unshare("--mount", "--pid", "--fork", "--kill-child"), "sh", "-c", script]


def ledger_of(bench: Bench, name: str) -> Path:
    return next(folder_of(bench, name).rglob("ledger"))


def change_record(bench: Bench, slice_name: str, **fields) -> None:
    path = folder_of(bench, slice_name) / "record.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def nasty_scene(bench: Bench) -> None:
    """A slice, a label and a process that all have NASTY names, and an escape."""
    launcher = make_slice(bench, "plain", {NASTY: NASTY, "pod": NASTY}, cores=25)
    client, route = holder(launcher)
    client.call("prctl", 15, b"<b>\x1b[2J\n\xff\0")
    assert client.try_allocate(2048 * MIB, route)
    holder(bench, 32 * MIB)
    folder = folder_of(bench, "plain")
    os.rename(folder, folder.with_name(f"{NASTY.replace('/', '|')}@1"))
    for kept in bench.state.glob("standing/*/plain@*/record.json"):
        kept.unlink()


def full_scene(bench: Bench) -> list[Client]:
    """30 slices on five GPUs. Returns the processes, the largest first. Three users have a `train`."""
    need_root()
    host, clients = host_of(bench), []
    for number in range(30):
        name = "train" if number < 3 else f"job-{number:02}"
        request = {"memory": "8G", "cus": 16, "gpu": number % 5}
        if number % 10 == 0:
            launcher = make_slice(bench, name, **request)
            clients.append(holder(launcher, (3 - len(clients)) * GIB)[0])
            continue
        terms = {
            1: {"is_locked": True, "time_limits": TimeLimits(time_seconds=9 * 3600)},
            2: {"priority": "high", "time_limits": TimeLimits(idle_timeout_seconds=3 * 3600)},
        }
        description = Description(name, **terms.get(number, {}))
        standing.create(host, parse_request(**request), description, ALICE if number % 2 else BOB)
    return clients


def give_occupancy(bench: Bench, client: Client, cus: int, gpu: int = 0) -> None:
    """A simulated driver with no clock runs no waves."""
    folder = bench.sysroot / f"sys/class/kfd/kfd/proc/{client.pid}/stats_{bench.gpus[gpu].gpu_id}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cu_occupancy").write_text(f"{cus}\n")


def snapshot_of(bench: Bench) -> Snapshot:
    return Observer(host_of(bench)).take()


def named(snapshot: Snapshot, name: str) -> Slice:
    (found,) = (found for found in snapshot.slices if found.name == name)
    return found


def exposition(snapshot: Snapshot) -> str:
    return metrics.render(snapshot, metrics.Settings("node", False), True).decode()


def play_agent(bench: Bench, is_alive: bool = True) -> None:
    """A time a little ahead, so that a slow test does not outlast it."""
    host, seen_at_ns = host_of(bench), (time.time_ns() + 3 * 10**9) * is_alive
    with host.transaction() as change:
        (path := agents.agent_file(host.registry.folder, os.geteuid())).touch()
        os.utime(path, ns=(seen_at_ns, seen_at_ns))
        for entry in change.live:
            with change.open_grant(entry) as grant:
                changes.renew_loans(grant, seen_at_ns)


def lending_scene(bench: Bench) -> None:
    """`train` has 32 GiB and the CUs of `serve` on loan, and 76 free CUs. `batch` is paused."""
    holder(make_slice(bench, "serve", memory="96G", cus=152, lend="cores,memory"), 48 * GIB)
    holder(make_slice(bench, "train", memory="64G", cus=76, max_memory="128G", max_cores=100), 32 * GIB)
    holder(make_slice(bench, "batch", memory="16G", best_effort=True))
    play_agent(bench)
    gpu_id = bench.gpus[0].gpu_id
    with host_of(bench).transaction() as change:
        loans.set_lent(change, find_entry(change.live, "serve"), gpu_id, 32 * GIB)
        train = loans.set_borrowed(change, find_entry(change.live, "train"), gpu_id, 32 * GIB)
        with change.open_grant(train) as grant:
            changes.set_borrowed_cus(grant, gpu_id, mask_of([*range(152), *range(228, 304)]))
