"""Runs a command in a slice, from the kernel's backstop to the release of the booking."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from vgpu.hardware import dmem
from vgpu.registry import folder as entry
from vgpu.registry import record
from vgpu.slices.lease import Lease
from vgpu.slices.site import Site
from vgpu.supervisor.child import Child, Outcome
from vgpu_shim import GpuUsage

if TYPE_CHECKING:
    from vgpu.supervisor.escapes import Watch

# A command that ends sooner never pays for importing psutil.
_FIRST_LOOK_SECONDS = 0.05


def supervise(
    site: Site,
    lease: Lease,
    path: str,
    argv: Sequence[str],
    environment: Mapping[str, str],
    *,
    kill_escapes: bool,
    report: Callable[[str], None],
) -> tuple[Outcome, list[GpuUsage] | None]:
    """Takes over this process's signals and descriptors for good, and releases the lease."""

    @functools.cache
    def watch() -> Watch:
        from vgpu.supervisor.escapes import Watch

        return Watch(lease, site, kill_escapes, report)

    outcome = None
    try:
        with _backstop(site, lease):
            outcome = Child(path, argv, environment).wait(lambda: watch().look(), _FIRST_LOOK_SECONDS)
        return outcome, lease.usage_by_grant()
    finally:
        lease.release(processes_may_remain=outcome is not None and outcome.descendants_remain)


@contextlib.contextmanager
def _backstop(site: Site, lease: Lease) -> Iterator[None]:
    # A standing slice has many supervisors, and a resize could not find all their cgroups.
    if lease.record.kind != record.RUN or not dmem.is_supported(site.sysroot):
        yield
        return
    from vgpu.slices.update import bytes_by_card

    backstop = dmem.Backstop(site.sysroot, lease.id)
    # Under the lock, and from the record as it is now, so that no resize is missed.
    with site.registry.locked() as live, site.registry.opened(lease.id) as folder:
        current = next((found.record for found in live if found.id == lease.id), None) or lease.record
        if backstop.enter(bytes_by_card(current.gpus, site.gpus())):
            entry.write_record(folder, current._replace(cgroup=backstop.cgroup))
    try:
        yield
    finally:
        backstop.leave()
