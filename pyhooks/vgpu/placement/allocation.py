"""What a slice has of one GPU. Placement chooses it, the registry stores it, and the grant enforces it."""

from __future__ import annotations

from vgpu.base.units import format_cu_list
from vgpu.hardware.topology import Gpu
from vgpu_shim.tuples import NamedTuple


class Allocation(NamedTuple):
    """One slice on one GPU."""

    gpu: Gpu
    memory_bytes: int
    cu_mask: int
    exclusive: bool  # else its CUs are in the shared pool
    still_used_bytes: int = 0
    """After the limit was lowered: what the programs may still hold."""
    cap_bytes: int | None = None
    """What dmem or Slurm allowed the slice's maker. No resize goes past it."""

    @property
    def cus(self) -> int:
        return self.cu_mask.bit_count()

    @property
    def held_bytes(self) -> int:
        """A lowered limit frees nothing until the programs do."""
        return max(self.memory_bytes, self.still_used_bytes)

    def to_json(self) -> dict[str, object]:
        """As every listing shows it."""
        return {
            "index": self.gpu.index,
            "id": self.gpu.id,
            "memory_bytes": self.memory_bytes,
            "cus": self.cus,
            "cu_list": format_cu_list(self.cu_mask),
            "shared_cus": not self.exclusive,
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
