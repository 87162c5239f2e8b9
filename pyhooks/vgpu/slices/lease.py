"""This process's hold on a slice, which keeps the booking alive and lets it start others there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence

import vgpu_shim
from vgpu.base import files as folders
from vgpu.placement.place import GpuGrant
from vgpu.registry import folder as entries
from vgpu.registry.locations import check_audit_path
from vgpu.registry.record import Record
from vgpu.registry.store import Registry, glances
from vgpu.slices.environment import exported_variables, without_grant_variables
from vgpu_shim import GpuUsage, Usage, Use

QUEUES_VARIABLE = "GPU_MAX_HW_QUEUES"
_TLS_TUNABLE = "glibc.rtld.optional_static_tls"
# Enough for jemalloc. It comes out of every thread's stack, so more would break small ones.
_TLS_BYTES = 4096


class Lease:
    """Make it under the registry's lock."""

    def __init__(self, registry: Registry, slice_id: str, record: Record, grants: Sequence[GpuGrant]) -> None:
        self.registry = registry
        self.id = slice_id
        self.record = record
        self.grants = grants
        self.warnings: list[str] = []
        with registry.opened(slice_id) as folder:
            self.link = registry.folder / slice_id / entries.link_shim(folder)
            check_audit_path(registry.folder, self.link)
            self._grant: int | None = entries.open_grant(folder)
        self.grant_inode = entries.inode_of(self._grant)
        self._holder_pid = os.getpid()
        vgpu_shim.hold(self._grant)

    def environment(self, base: Mapping[str, str], with_shim: bool = True) -> dict[str, str]:
        environment = without_grant_variables(base) | slice_variables(self.record, self.grants, base)
        if with_shim:
            others = [
                path for path in base.get("LD_AUDIT", "").split(":") if path not in ("", str(self.link))
            ]
            environment["LD_AUDIT"] = ":".join([str(self.link), *others])
            environment["GLIBC_TUNABLES"] = with_static_tls(base.get("GLIBC_TUNABLES", ""))
        return environment

    def usage(self) -> Usage | None:
        return self.registry.usage(self.id)

    def usage_by_grant(self) -> list[GpuUsage] | None:
        usage, unused = self.usage(), GpuUsage(Use(), 0, 0, 0)
        return None if usage is None else [usage.gpus.get(g.gpu.gpu_id or 0, unused) for g in self.grants]

    def refresh(self) -> None:
        """Bring `grants` up to date with any resize."""
        if self._grant is not None:
            with contextlib.suppress(OSError, ValueError, vgpu_shim.ShimError):
                pairs = zip(self.grants, vgpu_shim.read_grant(self._grant).gpus, strict=True)
                self.grants = [grant._replace(memory_bytes=now.limit_bytes) for grant, now in pairs]

    def note_alive(self) -> None:
        """Dates the slice's end in its accounting record, should nobody be there to see it."""
        if self._grant is not None:
            with contextlib.suppress(OSError):
                os.utime(self._grant)

    def release(self, processes_may_remain: bool) -> None:
        """Let go, and end the slice if nothing else keeps it. Otherwise a later admission clears it."""
        if self._grant is None:
            return
        self.refresh()
        self.note_alive()
        grant, self._grant = self._grant, None
        # Held to the last, so that no admission ends the slice a second time.
        with folders.closing(grant):
            entry = self.registry.entry(self.id) or entries.Entry(self.id, os.geteuid(), None)
            entry = entry._replace(record=entry.record or self.record)
            # A fork shares its parent's hold, and so cannot see it.
            if os.getpid() != self._holder_pid or entry.is_standing or vgpu_shim.is_held(grant):
                return
            if processes_may_remain and any(vgpu_shim.is_held(grant) for _ in glances()):
                return
            self.registry.finish(entry, keep_link=processes_may_remain)


def slice_variables(record: Record, grants: Sequence[GpuGrant], base: Mapping[str, str]) -> dict[str, str]:
    queues = exported_variables(grants, base).get(QUEUES_VARIABLE)
    return {**record.variables, **({QUEUES_VARIABLE: queues} if queues else {})}


def with_static_tls(tunables: str) -> str:
    """Under any auditor glibc keeps too little static TLS for jemalloc. A larger setting is left alone."""
    settings = [setting for setting in tunables.split(":") if setting]
    kept = [setting for setting in settings if setting.partition("=")[0] != _TLS_TUNABLE]
    for setting in reversed(settings):
        if setting not in kept:
            with contextlib.suppress(ValueError):
                if int(setting.partition("=")[2], 0) >= _TLS_BYTES:
                    return tunables
            break
    return ":".join([*kept, f"{_TLS_TUNABLE}={_TLS_BYTES}"])
