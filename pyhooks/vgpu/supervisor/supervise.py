"""Runs a command in a slice, from the kernel's backstop to the release of the booking."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from vgpu.hardware import dmem
from vgpu.registry import record
from vgpu.registry.transaction import dmem_caps
from vgpu.slices.lease import Lease
from vgpu.supervisor.child import Child, Outcome, Pace
from vgpu_shim import GpuUsage
from vgpu_shim.tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from vgpu.slices.countdown import TimeKeeper
    from vgpu.supervisor.alarm import Alarm
    from vgpu.supervisor.escapes import Watch

# A command that ends sooner never pays for importing psutil.
_FIRST_SCAN_SECONDS = 0.05
_RETRY_SECONDS = 5.0


def supervise(
    lease: Lease,
    path: str,
    argv: Sequence[str],
    environment: Mapping[str, str],
    *,
    kill_escapes: bool,
    report: Callable[[str], None],
    is_container: bool = False,
) -> tuple[Outcome, list[GpuUsage] | None]:
    """Takes over this process's signals and descriptors for good, and releases the lease."""
    outcome = None
    try:
        with _backstop(lease, report):
            child = Child(path, argv, environment)
            outcome, usage = run_watched(lease, child, kill_escapes, report, is_container)
        return outcome, usage
    finally:
        release(lease, report, processes_may_remain=outcome is not None and outcome.descendants_remain)


def run_watched(
    lease: Lease, child: Child, kill_escapes: bool, report: Callable[[str], None], is_container: bool = False
) -> tuple[Outcome, list[GpuUsage] | None]:
    """Waits for the command, and meanwhile watches for escapes and keeps the time limits."""

    is_watching, report_once = True, functools.cache(report)

    @functools.cache
    def watch() -> Watch:
        from vgpu.supervisor.escapes import Watch
        from vgpu.supervisor.late_modules import load_late_modules

        load_late_modules()
        return Watch(lease, kill_escapes, report, reaches_containers=is_container)

    @functools.cache
    def keeper() -> TimeKeeper:
        from vgpu.slices.countdown import TimeKeeper

        return TimeKeeper(lease.host, lease.id, report)

    @functools.cache
    def alarm() -> Alarm:
        from vgpu.supervisor.alarm import Alarm

        return Alarm()

    def scan() -> Pace:
        nonlocal is_watching
        pace = None
        if is_watching:
            with only_reported(report, "the watch for escapes has stopped, though the limits hold"):
                pace = watch().scan()
            is_watching = pace is not None
        seconds = _RETRY_SECONDS
        with only_reported(report_once, "cannot check the slice's time limits"):
            seconds = keeper().keep() or seconds
            if keeper().check_at < math.inf:
                alarm().set(keeper().check_at)
        return Pace(*(min(one, seconds) for one in pace or (seconds, seconds)))

    outcome, usage = child.wait(scan, _FIRST_SCAN_SECONDS), None
    with only_reported(report, "cannot read the slice's use"):
        usage = lease.usage_by_gpu()
    return outcome, usage


def release(lease: Lease, report: Callable[[str], None], processes_may_remain: bool) -> None:
    with only_reported(report, "cannot free the slice until the next booking"):
        lease.release(processes_may_remain)


@contextlib.contextmanager
def only_reported(report: Callable[[str], None], problem: str) -> Iterator[None]:
    """Once the command has started, no failure of ours may take the place of its status."""
    try:
        yield
    except Exception as error:
        report(f"{problem}: {str(error) or type(error).__name__}")


@contextlib.contextmanager
def _backstop(lease: Lease, report: Callable[[str], None]) -> Iterator[None]:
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
        with only_reported(report, "cannot leave the slice's cgroup"):
            backstop.leave()
