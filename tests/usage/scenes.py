"""Slices to observe, started without a supervisor or a runtime, and the files to damage."""

from __future__ import annotations

import json
import os
from pathlib import Path

from cli.commands import folder_of, host_of
from support import unshare
from support.bench import Bench, Launcher
from support.client import MIB, Client, Route
from vgpu.base import files
from vgpu.registry.folder import open_to_containers
from vgpu.request.parse import parse_request
from vgpu.slices import standing
from vgpu.slices.book import Description
from vgpu.usage.observer import Observer
from vgpu.usage.snapshot import Slice, Snapshot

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


def give_occupancy(bench: Bench, client: Client, cus: int, gpu: int = 0) -> None:
    """The simulated driver runs no waves, so it has no such file."""
    folder = bench.sysroot / f"sys/class/kfd/kfd/proc/{client.pid}/stats_{bench.gpus[gpu].gpu_id}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cu_occupancy").write_text(f"{cus}\n")


def snapshot_of(bench: Bench) -> Snapshot:
    return Observer(host_of(bench)).take()


def named(snapshot: Snapshot, name: str) -> Slice:
    (found,) = (found for found in snapshot.slices if found.name == name)
    return found
