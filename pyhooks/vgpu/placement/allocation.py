"""What a slice has of one GPU. Placement chooses it, the registry stores it, and the grant enforces it."""

from __future__ import annotations

from vgpu.base.units import format_cu_list
from vgpu.hardware.topology import Gpu
from vgpu_shim.tuples import NamedTuple


class Allocation(NamedTuple):
    """One slice on one GPU. `memory_bytes` and `cu_mask` are its guarantee; best effort is no CUs."""

    gpu: Gpu
    memory_bytes: int
    cu_mask: int
    exclusive: bool  # else its CUs are in the shared pool
    still_used_bytes: int = 0
    """After the limit was lowered: what the programs may still hold."""
    cap_bytes: int | None = None
    """What dmem or Slurm allowed the slice's maker. No resize goes past it."""
    cap_cu_mask: int | None = None
    """The HSA_CU_MASK that its maker ran under. No resize or loan goes past it."""
    still_used_cu_mask: int = 0
    """After its CUs changed: those that the programs have yet to let go."""
    awaited_cu_mask: int = 0
    """During a resize: those that it gets once the shared pool has let them go."""
    max_memory_bytes: int = 0
    max_cus: int = 0
    """The ceilings. At or below the guarantee, they allow no loan."""
    borrowed_bytes: int = 0
    """What it may hold above its guarantee: a loan in force, or one that has ended and is not yet freed."""
    lent_bytes: int = 0
    """The part of its guarantee that borrowers hold."""
    borrowed_cu_mask: int = 0

    @property
    def cus(self) -> int:
        return self.cu_mask.bit_count()

    @property
    def held_bytes(self) -> int:
        """A lowered limit frees nothing until the programs do."""
        return max(self.memory_bytes, self.still_used_bytes)

    @property
    def held_cu_mask(self) -> int:
        return self.cu_mask | self.still_used_cu_mask | self.awaited_cu_mask

    @property
    def reach_bytes(self) -> int:
        """The most that it can be using now. On each GPU these never add up to more than can be booked."""
        return max(self.still_used_bytes, self.memory_bytes + self.borrowed_bytes - self.lent_bytes)

    @property
    def is_best_effort(self) -> bool:
        return not self.cu_mask

    @property
    def may_borrow(self) -> bool:
        return self.max_memory_bytes > self.memory_bytes or self.max_cus > self.cus

    @property
    def owes(self) -> bool:
        """Whether it holds more than its guarantee, of memory or of booked CUs."""
        return bool(self.still_used_bytes or self.still_used_cu_mask or self.borrowed_bytes)

    def with_loan_booked(self) -> Allocation:
        if not self.borrowed_bytes:
            return self
        return self._replace(still_used_bytes=max(self.held_bytes, self.memory_bytes + self.borrowed_bytes))

    def to_json(self) -> dict[str, object]:
        """As every listing shows it."""
        ceilings = {
            "max_memory_bytes": max(self.max_memory_bytes, self.memory_bytes),
            "max_cus": max(self.max_cus, self.cus),
        }
        return {
            "index": self.gpu.index,
            "id": self.gpu.id,
            "memory_bytes": self.memory_bytes,
            "cus": self.cus,
            "cu_list": format_cu_list(self.cu_mask),
            "shared_cus": not self.exclusive,
            **(ceilings if self.may_borrow else {}),
        }


class Turn(NamedTuple):
    """Slices of one group with different turn names never run together, so they may overlap."""

    group: str
    name: str


class Booking(NamedTuple):
    """An allocation, and whose it is."""

    slice_name: str
    allocation: Allocation
    uid: int | None = None
    turn: Turn | None = None
    can_shrink: bool = False
    """It is in the shared pool, and would give up CUs to a request for them."""
    lends_cores: bool = False
