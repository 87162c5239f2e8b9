"""This process's hold on a slice, which keeps the booking alive and lets it start others there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence

import vgpu_shim
from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu.registry import folder as slice_folder
from vgpu.registry.locations import check_audit_path
from vgpu.registry.record import TAKEN_LABEL, Record
from vgpu.registry.store import probe_times
from vgpu.registry.transaction import Transaction, release
from vgpu.slices.environment import shim_variables, slice_variables, without_grant_variables
from vgpu.slices.host import Host
from vgpu.slices.settle import settle_if_needed
from vgpu_shim import GpuUsage, Usage, Use


class Lease:
    _grant: int | None
    _holder_pid: int

    def __init__(
        self, host: Host, change: Transaction, slice_id: str, record: Record, warnings: Sequence[str]
    ) -> None:
        """It needs a transaction, so that no sweep sees the slice before it is held."""
        self.host = host
        self.id = slice_id
        self.record = record
        self.warnings = warnings
        self._earlier_reason_at = record.end_reason_at
        self._policy = host.policy()
        self._choice = host.choice()
        self.link = change.link_shim(slice_id)
        check_audit_path(host.registry.folder, self.link)
        self._hold()

    @property
    def end_reason(self) -> str | None:
        """As of the last `refresh`. A standing slice's record may have one from before this lease."""
        return None if self.record.end_reason_at == self._earlier_reason_at else self.record.end_reason

    def held_again(self) -> Lease:
        """A lease of its own for a forked process, whose copy of this one shares its parent's hold."""
        import copy

        lease = copy.copy(self)
        lease._hold()
        return lease

    def environment(self, base: Mapping[str, str], with_shim: bool = True) -> dict[str, str]:
        if with_shim and not os.access(self.link, os.R_OK):
            raise VgpuError(
                f"the shim of slice {self.record.name!r} has gone", "reinstall vgpu, and try again"
            )
        environment = without_grant_variables(base) | slice_variables(self.record, self._policy, base)
        environment |= self._choice.slice_variables(self.record, base)
        return environment | shim_variables(self.link, self.host.environ, base) if with_shim else environment

    def usage(self) -> Usage | None:
        return self.host.registry.usage(self.id)

    def usage_by_gpu(self) -> list[GpuUsage] | None:
        """In the order of the slice's allocations. None if the ledger cannot be read."""
        unused = GpuUsage(Use(), 0, 0, 0)
        with contextlib.suppress(VgpuError):
            if (usage := self.usage()) is not None:
                return [usage.gpus.get(one.gpu.gpu_id or 0, unused) for one in self.record.allocations]
        return None

    def refresh(self) -> None:
        """Bring `record` up to date with any resize or recall. Its variables stay as the grant has them."""
        with contextlib.suppress(VgpuError):
            entry = self.host.registry.entry(self.id) if self._grant is not None else None
            if entry and entry.grant and len(entry.allocations) == len(self.record.allocations):
                content = entry.record if entry.record and entry.record.allocations else self.record
                self.record = content._replace(allocations=entry.allocations, variables=self.record.variables)

    def tend(self) -> None:
        """Call now and then. With no agent, nobody else gives a lender back what its borrower has freed."""
        self.note_alive()
        if self._grant is not None:
            with contextlib.suppress(OSError, vgpu_shim.ShimError):
                grant = vgpu_shim.read_grant(self._grant)
                if any(one.loans.lent_bytes for one in grant.gpus) and not grant.loans_hold():
                    settle_if_needed(self.host)

    def note_alive(self) -> None:
        """Dates the slice's end in its accounting record, should nobody be there to see it."""
        if self._grant is not None:
            with contextlib.suppress(OSError):
                os.utime(self._grant)

    def release(self, processes_may_remain: bool) -> None:
        """Let go, and end the slice if nothing else keeps it. Otherwise a later transaction clears it."""
        if self._grant is None:
            return
        self.refresh()
        self.note_alive()
        grant, self._grant = self._grant, None
        # Held to the last, so that no sweep ends the slice a second time.
        with files.closing(grant), contextlib.suppress(OSError):
            # A fork shares its parent's hold, and so cannot see it.
            if os.getpid() != self._holder_pid or vgpu_shim.is_held(grant):
                return
            if not (processes_may_remain and any(vgpu_shim.is_held(grant) for _ in probe_times())):
                release(self.host.registry, self.id, self.record, grant, keep_link=processes_may_remain)
        if taken := self.record.labels.get(TAKEN_LABEL):
            from vgpu.slices import login_room

            login_room.give_back(self.host, taken)
        if self.record.is_elastic or any(one.exclusive for one in self.record.allocations):
            settle_if_needed(self.host)

    def _hold(self) -> None:
        with (
            self.host.registry.opened(self.id) as folder,
            files.closing_on_error(slice_folder.open_grant(folder)) as grant,
        ):
            self.grant_inode = slice_folder.inode_of(grant)
            vgpu_shim.hold(grant)
        self._grant = grant
        self._holder_pid = os.getpid()
