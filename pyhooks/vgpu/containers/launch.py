"""Runs an engine's `run` command in a slice, and keeps the booking for as long as the container runs."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Mapping

from vgpu.containers import install
from vgpu.containers.client import ClientCommand, engine_arguments
from vgpu.containers.edits import VISIBLE_VARIABLE, container_edits
from vgpu.containers.engine import Engine
from vgpu.containers.standing import remember_containers
from vgpu.host import Host
from vgpu.slices import folders
from vgpu.slices.lease import Lease
from vgpu.supervisor.child import Child, Outcome
from vgpu.supervisor.watch import Watch
from vgpu_shim import GpuUsage

_FIRST_LOOK_SECONDS = 0.5
# A container that is being restarted counts as stopped for a moment.
_RESTART_SECONDS = 3.0


def launch(
    host: Host,
    lease: Lease,
    path: str,
    command: ClientCommand,
    images_preloads: bytes,
    environ: Mapping[str, str],
    *,
    kill_escapes: bool,
    report: Callable[[str], None],
) -> tuple[Outcome, list[GpuUsage] | None]:
    """As `supervise`. If the container outlives its client, a background process takes over the lease."""
    try:
        label = f"vgpu.run={os.urandom(8).hex()}"
        command = _without_gpu_devices(command, report)
        ours = [f"--label={label}", *_slice_arguments(host, lease, command, images_preloads)]
        watch = Watch(lease, host, kill_escapes, report, reaches_containers=True)
        outcome = Child(path, command.words("run", ours), environ).wait(watch.look, _FIRST_LOOK_SECONDS)
        engine = Engine(command, environ)
        container = engine.find_labelled(label)
        if container and (pid := engine.running_pid(container)) is not None:
            _hand_over(lease, engine, container, pid)
        return outcome, lease.usage_by_grant()
    finally:
        # No container follows the slice's link: it has the shim from its own mount.
        lease.release(processes_may_remain=False)


def _slice_arguments(host: Host, lease: Lease, command: ClientCommand, images_preloads: bytes) -> list[str]:
    libraries = install.install_libraries(install.default_parent(host), images_preloads)
    remember_containers(host, lease)
    edits = container_edits(host, lease.id, lease.record, lease.grants, libraries)
    shown = [value.partition(":")[0].rstrip("/") for value in command.values("-v", "--volume")]
    if {"", "true"} & set(command.values("--privileged")) or {"/dev", "/dev/dri"} & set(shown):
        # It sees every GPU, so our numbering would be wrong. The shim supplies the list.
        del edits.variables[VISIBLE_VARIABLE]
    is_rootless = not command.is_docker and os.geteuid() != 0 and not _is_privileged(command)
    given_groups = command.values("--group-add")
    if "keep-groups" in given_groups or (is_rootless and given_groups):
        edits = edits._replace(groups=[])  # podman takes keep-groups only alone
    return engine_arguments(edits, is_rootless)


def _is_privileged(command: ClientCommand) -> bool:
    return any(os.path.basename(word) in ("sudo", "doas") for word in command.wrappers)


def _without_gpu_devices(command: ClientCommand, report: Callable[[str], None]) -> ClientCommand:
    """ROCm's usual `--device /dev/kfd --device /dev/dri` would add the GPUs of other slices."""
    kept = []
    for option in command.options:
        device = (option.value or "") if option.name == "--device" else ""
        if device.startswith(("/dev/dri", "amd.com/")):
            report(f"leaving out --device {device}: the container gets its slice's devices")
        elif not device.startswith("/dev/kfd"):
            kept.append(option)
    return command._replace(options=kept)


def _hand_over(lease: Lease, engine: Engine, container: str, pid: int) -> None:
    """Returns once a background process holds the slice.

    The shim holds it too, but only while one of the container's processes has it loaded.
    """
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            kept = Lease(lease.registry, lease.id, lease.record, lease.grants)
            lease.release(processes_may_remain=False)
            _detach()
            os.close(writer)
            _wait_for_end(engine, container, pid)
            kept.release(processes_may_remain=False)
        finally:
            os._exit(0)
    os.close(writer)
    os.read(reader, 1)
    os.close(reader)


def _detach() -> None:
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _wait_for_end(engine: Engine, container: str, pid: int | None) -> None:
    while pid is not None:
        with contextlib.suppress(OSError), folders.closing(os.pidfd_open(pid)) as process:
            select.select([process], [], [])
        time.sleep(_RESTART_SECONDS)
        pid = engine.running_pid(container)
