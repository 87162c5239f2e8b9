"""Memory of a GPU that is in use outside any slice, and who holds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from vgpu.base.text import plain
from vgpu.base.units import format_size
from vgpu.base.users import owner_name
from vgpu.hardware.topology import Gpu
from vgpu_shim.tuples import NamedTuple

_HOLDERS_NAMED = 3


class Holder(NamedTuple):
    """A process in no slice. `pid` is the host's; from a container, its name and user are unknown."""

    pid: int
    memory_bytes: int
    name: str | None = None  # it chooses this itself
    uid: int | None = None

    @property
    def user(self) -> str | None:
        return None if self.uid is None else owner_name(self.uid)

    def __str__(self) -> str:
        size = format_size(self.memory_bytes)
        if self.name is None:
            return f"host PID {self.pid} ({size})"
        return plain(f"PID {self.pid} ({self.name}, {self.user}, {size})")


class Outside(NamedTuple):
    memory_bytes: int = 0
    holders: tuple[Holder, ...] = ()  # largest first; KFD does not list graphics programs

    def __str__(self) -> str:
        text = f"{format_size(self.memory_bytes)} is in use outside any slice"
        named = [str(holder) for holder in self.holders[:_HOLDERS_NAMED]]
        if len(self.holders) > len(named):
            named.append(f"{len(self.holders) - len(named)} more")
        if 2 * sum(holder.memory_bytes for holder in self.holders) < self.memory_bytes:
            named.append("a desktop or programs that cannot be seen from here")
        return f"{text}, by {' and '.join(named)}"


# Measures these GPUs, and answers by GPU id. It may leave out those with no more than is held back.
MeasureOutside = Callable[[Sequence[Gpu]], Mapping[str, Outside]]
