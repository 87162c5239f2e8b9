"""Runs an engine's `run` command in a slice, and keeps the booking for as long as the container runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from vgpu.containers import install
from vgpu.containers.background import supervise_rest
from vgpu.containers.client import ClientCommand, engine_arguments
from vgpu.containers.edits import container_edits
from vgpu.containers.engine import Engine
from vgpu.containers.gpu_options import sees_every_gpu, without_gpu_options
from vgpu.containers.standing import remember_containers
from vgpu.slices.environment import VISIBLE, index_list
from vgpu.slices.host import Host
from vgpu.slices.lease import Lease
from vgpu.supervisor.child import Child, Outcome
from vgpu.supervisor.supervise import only_reported, release, run_watched
from vgpu_shim import GpuUsage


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
    """`supervise` for containers. If one outlives its client, a background process takes over the lease."""
    try:
        label = f"vgpu.run={os.urandom(8).hex()}"
        command = without_gpu_options(command, report)
        added = [f"--label={label}", *_slice_arguments(host, lease, command, images_preloads)]
        child = Child(path, command.words("run", added), environ)
        outcome, usage = run_watched(lease, child, kill_escapes, report, is_container=True)
        with only_reported(report, "the slice ends with the container's last process that has the shim"):
            engine = Engine(command, environ)
            container = engine.find_labelled(label)
            if container and (pid := engine.running_pid(container)) is not None:
                supervise_rest(lease, engine, container, pid, report)
        return outcome, usage
    finally:
        # A container has the shim in its own mount, so the slice's link to the shim need not stay.
        release(lease, report, processes_may_remain=False)


def _slice_arguments(host: Host, lease: Lease, command: ClientCommand, images_preloads: bytes) -> list[str]:
    libraries = install.install_libraries(install.default_parent(host), images_preloads)
    remember_containers(host, lease)
    edits = container_edits(host, lease.id, lease.record, libraries)
    choice = host.choice()
    edits.variables.update(choice.slice_variables(lease.record, choice.variables))
    if sees_every_gpu(command):
        # The container sees every GPU, so our indices would be wrong. Left unset, the shim sets it.
        del edits.variables[VISIBLE]
        if VISIBLE in choice.variables:  # an --env-file may set it
            edits.variables[VISIBLE] = index_list(range(len(lease.record.allocations)))
    is_rootless = not command.is_docker and os.geteuid() != 0 and not _runs_as_root(command)
    given_groups = command.values("--group-add")
    if "keep-groups" in given_groups or (is_rootless and given_groups):
        edits = edits._replace(groups=[])  # podman refuses keep-groups beside another group
    return engine_arguments(edits, is_rootless)


def _runs_as_root(command: ClientCommand) -> bool:
    return any(os.path.basename(word) in ("sudo", "doas") for word in command.wrappers)
