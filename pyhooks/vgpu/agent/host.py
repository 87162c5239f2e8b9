"""The machine as the agent sees it. Its threads read the GPUs and the admin's rules without waiting."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from vgpu.agent import ledgers
from vgpu.agent.log import Log
from vgpu.base import files
from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu, read_gpus
from vgpu.placement.admin_file import AdminFileError
from vgpu.placement.policy import Policy
from vgpu.registry import folder as slice_folder
from vgpu.registry.entry import Entry
from vgpu.registry.record import VERSION
from vgpu.slices.host import Host
from vgpu_shim import ShimError, Usage

FAILURES = (OSError, VgpuError, ShimError)
"""What a slice's files, or a machine in trouble, can cause. The agent goes on, and tries again later."""


class AgentHost(Host):
    def __init__(self, host: Host, log: Log) -> None:
        super().__init__(host.sysroot, host.registry.state, host.environ, host.machine)
        self._log = log
        self._gpus = []
        self._policy: Policy | None = None

    def policy(self) -> Policy:
        return self._policy or Policy()

    def may_lend(self, gpu: Gpu) -> bool:
        """Not before the admin file has been read once, since guessing could lift a cap."""
        return self._policy is not None and not self._policy.excludes(gpu)

    def read_usage(self, entry: Entry) -> Usage | None:
        """None if the ledger is damaged or private."""
        with (
            files.unless_absent(or_denied=True),
            contextlib.suppress(ShimError),
            self.registry.opened(entry.id) as folder,
            files.closing(slice_folder.open_ledger(folder)) as ledger,
        ):
            return ledgers.read_usage(ledger, entry)
        return None

    def scan(self) -> list[Entry]:
        """Reads the GPUs, every slice and the admin file."""
        try:
            if (gpus := read_gpus(self.sysroot)) != self._gpus:  # the same objects compare faster
                self._gpus = gpus
        except FAILURES as error:
            self._log.warn(error)
        entries = self.registry.all_entries()
        self.refresh_policy(entry.uid for entry in entries)
        return entries

    def refresh_policy(self, uids: Iterable[int]) -> None:
        """Looks these users up now, since a name may have to come from a directory server."""
        try:
            policy = super().policy()
        except AdminFileError as error:
            result = "nothing is lent" if self._policy is None else "its earlier rules stay in force"
            self._log.warn(f"{error}; {result}")
            return
        self._policy = policy._replace(caps_by_uid={uid: policy.caps_for(uid) for uid in set(uids)})


def is_served(entry: Entry) -> bool:
    """Whether this agent decides the slice's loans. Only outermost slices have any."""
    is_known = entry.record is not None and entry.record.version == VERSION and entry.grant is not None
    return is_known and entry.parent is None and entry.is_ours_to_change


def serves_everyone() -> bool:
    return os.geteuid() == 0
