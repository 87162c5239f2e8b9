"""The admin's rules for a machine, and the defaults where there are none."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType

from vgpu.base.units import MIB, Share
from vgpu.base.users import group_names, user_name
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Allocation
from vgpu_shim import OVERDRAFT_BYTES
from vgpu_shim.tuples import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing import Any


class UserCaps(NamedTuple):
    """The most that one user's slices may hold together. None is no cap."""

    memory_bytes: int | None = None
    cores_percent: int | None = None  # of one GPU, so 200 is two
    slices: int | None = None
    max_memory: int | Share | None = None  # with loans, and each slice's default ceiling
    max_cores_percent: int | None = None
    lend: frozenset[str] = frozenset()  # what a slice lends unless it says otherwise
    best_effort: bool = False  # for slices that ask for no CUs
    # Each slice's, unless it names its own; and the most that it may name. Infinity is no limit.
    time_seconds: float = math.inf
    max_time_seconds: float = math.inf
    idle_timeout_seconds: float = math.inf
    max_idle_timeout_seconds: float = math.inf
    # The guarantee of the slice that a user's logins share. None leaves it to the caps.
    login_memory: int | Share | None = None
    login_cores_percent: int | None = None  # 0 is the shared pool
    login_gpus: int = 1


class Policy(NamedTuple):
    held_back: int | Share | None = None  # bytes or a share of each GPU; None for the default
    shared_cores_percent: int = 100
    excluded_gpus: frozenset[str] = frozenset()  # indices, ids and PCI addresses, in lower case
    default_caps: UserCaps = UserCaps()
    caps_by_user: Mapping[str, UserCaps] = MappingProxyType({})  # by name or uid
    overtake_seconds: int = 30  # how long later requests may pass one that waits
    card_cus_for: tuple[str, ...] = ()  # more libraries that are told the card's CU count
    least_shared_cores_percent: int = 10  # how far a request for CUs may shrink a shared pool
    caps_by_group: Mapping[str, UserCaps] = MappingProxyType({})  # each member's; in the file's order
    fields_by_user: Mapping[str, Mapping[str, Any]] = MappingProxyType({})  # what [users.NAME] itself sets
    caps_by_uid: Mapping[int, UserCaps] = MappingProxyType({})  # of users who have been looked up already

    def bookable_bytes(self, gpu: Gpu) -> int:
        """A GPU's memory less what is held back for overdrafts and a desktop, in whole MiB."""
        total_bytes = gpu.memory_bytes or 0
        if self.held_back is None:
            # The shim has this rule too, for slices made by variables alone: vgpu_held_back_bytes.
            held_bytes = min(max(total_bytes // 32, OVERDRAFT_BYTES), 2 * OVERDRAFT_BYTES, total_bytes // 8)
        else:
            held_bytes = (
                self.held_back.of(total_bytes) if isinstance(self.held_back, Share) else self.held_back
            )
        return max(0, total_bytes - held_bytes) // MIB * MIB

    def held_back_bytes(self, gpu: Gpu) -> int:
        return (gpu.memory_bytes or 0) - self.bookable_bytes(gpu)

    def overdraft_bytes(self, allocations: Iterable[Allocation]) -> int:
        """How far a slice's runtime may go past its limit: its share of the memory that is held back."""
        shares_bytes = [OVERDRAFT_BYTES]
        for allocation in allocations:
            held_back_bytes = self.held_back_bytes(allocation.gpu)
            bookable_bytes = self.bookable_bytes(allocation.gpu)
            shares_bytes.append(held_back_bytes * allocation.memory_bytes // (bookable_bytes or 1))
        return min(shares_bytes)

    def excludes(self, gpu: Gpu) -> bool:
        return gpu.is_among(self.excluded_gpus)

    def caps_with_loans(self, uid: int, gpu: Gpu) -> tuple[int | None, int | None]:
        """The bytes, and the percent of one GPU's CUs, that a user's slices may hold together with loans."""
        caps = self.caps_for(uid)
        most = caps.memory_bytes if caps.max_memory is None else caps.max_memory
        return (
            most.of(self.bookable_bytes(gpu)) if isinstance(most, Share) else most,
            caps.cores_percent if caps.max_cores_percent is None else caps.max_cores_percent,
        )

    def caps_for(self, uid: int) -> UserCaps:
        """Each key comes from the user's table, else from their first group's, else from [each_user]."""
        if uid in self.caps_by_uid:
            return self.caps_by_uid[uid]
        if not self.caps_by_user and not self.caps_by_group:
            return self.default_caps  # finding a name may ask a directory server
        user = str(uid) if str(uid) in self.caps_by_user else user_name(uid)
        groups = group_names(uid) if self.caps_by_group else ()
        for group, caps in self.caps_by_group.items():
            if group in groups:
                return caps._replace(**self.fields_by_user.get(user, {}))
        return self.caps_by_user.get(user, self.default_caps)
