"""Runs a command in a slice, from the kernel's backstop to the release of the booking."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from vgpu.hardware import dmem
from vgpu.registry import record
from vgpu.registry.transaction import dmem_caps
from vgpu.slices.lease import Lease
from vgpu.supervisor.child import Child, Outcome
from vgpu_shim import GpuUsage

if TYPE_CHECKING:
    from vgpu.supervisor.escapes import Watch

# A command that ends sooner never pays for importing psutil.
_FIRST_SCAN_SECONDS = 0.05


def supervise(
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

        return Watch(lease, kill_escapes, report)

    outcome = None
    try:
        with _backstop(lease):
            outcome = Child(path, argv, environment).wait(lambda: watch().scan(), _FIRST_SCAN_SECONDS)
        return outcome, lease.usage_by_gpu()
    finally:
        lease.release(processes_may_remain=outcome is not None and outcome.descendants_remain)


@contextlib.contextmanager
def _backstop(lease: Lease) -> Iterator[None]:
    # A standing slice has many supervisors, and a resize could not find all their cgroups.
    if lease.record.kind != record.RUN or not dmem.is_supported(lease.host.sysroot):
        yield
        return
    backstop = dmem.Backstop(lease.host.sysroot, lease.id)
    # Under the lock, and from the record as it is now, so that no resize is missed.
    with lease.host.transaction() as change:
        for entry in change.live:
            if entry.id == lease.id and backstop.enter(dmem_caps(current := entry.record or lease.record)):
                change.update(entry, current._replace(cgroup=backstop.cgroup))
    try:
        yield
    finally:
        backstop.leave()
