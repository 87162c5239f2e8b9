"""A machine at one moment, from which every view is drawn. None means that a figure is not known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from vgpu.base.units import format_cu_list

JSON_VERSION = 1
TIMELINE_SECONDS = 3600

Reason = Literal["damaged", "newer", "denied"]
REASONS: tuple[Reason, ...] = ("damaged", "newer", "denied")


class SliceGpu(NamedTuple):
    """One slice on one GPU. `limit_bytes` and `cu_mask` are its guarantee.

    The ledger's figures are None where it cannot be read, and the loans' in a slice that has no part in any.
    """

    gpu: str
    limit_bytes: int | None
    """None is no limit."""
    cu_mask: int
    shares_cus: bool
    used_bytes: int | None = None
    application_bytes: int | None = None
    runtime_bytes: int | None = None
    managed_bytes: int | None = None
    overdraft_bytes: int | None = None
    peak_bytes: int | None = None
    refusals: int | None = None
    occupied_cus: int | None = None
    unenforced_bytes: int | None = None
    """Held by processes of its container that run without the shim. None if there are none."""
    spilled_bytes: int | None = None
    """The runtime's memory that lies in host memory instead of VRAM. It is not part of `used_bytes`."""
    peak_spilled_bytes: int | None = None
    busy_ratio: float | None = None
    busy_seconds: float | None = None
    idle_seconds: float | None = None
    still_held_cu_mask: int | None = None
    """After a resize: CUs that its programs have yet to let go. None if there are none."""
    max_bytes: int | None = None
    max_cus: int | None = None
    borrowed_bytes: int | None = None
    lent_bytes: int | None = None
    borrowed_cu_mask: int | None = None
    lent_cu_mask: int | None = None
    is_best_effort: bool | None = None
    is_paused: bool | None = None

    @property
    def allowed_bytes(self) -> int | None:
        """The guarantee and the loan. What it has lent is included, because it gets that back by asking."""
        return None if self.limit_bytes is None else self.limit_bytes + (self.borrowed_bytes or 0)

    @property
    def usable_cus(self) -> int:
        return (self.cu_mask | (self.borrowed_cu_mask or 0)).bit_count()


class ProcessGpu(NamedTuple):
    """Outside a slice there is only the driver's total."""

    gpu: str
    used_bytes: int
    application_bytes: int | None = None
    runtime_bytes: int | None = None
    managed_bytes: int | None = None
    occupied_cus: int | None = None
    spilled_bytes: int | None = None
    busy_ratio: float | None = None
    busy_seconds: float | None = None
    idle_seconds: float | None = None


class Process(NamedTuple):
    pid: int | None
    """As the reader sees it."""
    namespace_pid: int | None
    """As the process sees it, where it is in another PID namespace."""
    name: str | None
    user: str | None
    gpus: tuple[ProcessGpu, ...]
    pinned_host_bytes: int | None = None
    unenforced_in: str | None = None
    """For an outside process: the slice of the container that it runs in."""
    has_escaped_login: bool = False
    """For an outside process: `vgpu setup --all-users` should have limited it."""
    started_at: float | None = None
    command: str | None = None
    """It and `started_at` come from holders.py, so they are never in vgpud's snapshots."""


class Holder(NamedTuple):
    """A process that keeps a slice booked, whether or not it has opened a GPU."""

    pid: int
    role: str
    """As in slices/members.py."""
    name: str
    user: str
    started_at: float
    command: str


class Refusal(NamedTuple):
    at: float
    gpu: str
    pid: int | None
    request_bytes: int
    used_bytes: int
    limit_bytes: int


class Slice(NamedTuple):
    name: str
    """Unique within a snapshot."""
    kind: str | None
    owner: str | None
    labels: Mapping[str, str]
    parent: str | None
    """The slice that this one was carved from, whose figures include this one's."""
    created_at: float | None
    gpus: tuple[SliceGpu, ...]
    process_count: int | None = None
    processes: tuple[Process, ...] | None = None
    recent_refusals: tuple[Refusal, ...] | None = None
    lends: tuple[str, ...] | None = None
    """What it offers: "cores", "memory". This and the next two are None if it has no part in loans."""
    has_agent: bool | None = None
    is_recalled: bool | None = None
    """Its GPU processes are being ended, for the memory that they borrowed."""
    id: str | None = None
    """Its id in the registry. A bare environment has none."""
    full_name: str | None = None
    """USER/NAME, where another user has a slice of the same name. `name` is then its id."""
    priority: str | None = None
    is_locked: bool | None = None
    time_limit_seconds: float | None = None
    idle_timeout_seconds: float | None = None
    ends_at: float | None = None
    """The earlier of its time limit and, if it does no more GPU work, its idle timeout."""
    ends_by: str | None = None
    """Which of the two that is, named as in the history."""
    holders: tuple[Holder, ...] | None = None
    """It and `has_hidden_holder` come from holders.py, so they are never in vgpud's snapshots."""
    has_hidden_holder: bool | None = None
    """It is held, and the reader can see none of the processes that hold it."""


class GpuState(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index, which nobody calls on a GPU
    id: str
    model: str | None
    pci_address: str | None
    cus: int
    xcds: int
    booked_cus: int
    memory_bytes: int | None
    booked_bytes: int
    used_bytes: int | None
    slices_bytes: int | None
    """The part of `used_bytes` that slices hold. Managed memory is in neither."""
    outside_bytes: int | None
    busy_percent: int | None
    temperature_celsius: float | None
    power_watts: float | None
    resets: int | None
    borrowed_bytes: int = 0
    borrowed_cus: int = 0


class Problem(NamedTuple):
    """A slice that could not be read in full."""

    slice: str
    reason: Reason
    message: str


class Snapshot(NamedTuple):
    taken_at: float
    gpus: tuple[GpuState, ...]
    slices: tuple[Slice, ...]
    outside_processes: tuple[Process, ...] | None
    """Processes that hold memory and are in no ledger that could be read."""
    errors: tuple[Problem, ...]
    agents: tuple[str, ...] = ()
    """The users whose agents are at work. Root's serves everyone."""
    recalls: int = 0
    """How often an agent has ended a slice's GPU processes to get memory back, since the boot."""

    def to_json(self) -> dict[str, Any]:
        return {"version": JSON_VERSION, **as_json(self)}

    def with_full_names(self) -> Snapshot:
        """For people, who read `alice/train` better than an id. JSON and metrics keep the id."""
        names = {one.name: one.full_name for one in self.slices if one.full_name}
        slices = (
            one._replace(name=one.full_name or one.name, parent=names.get(one.parent or "", one.parent))
            for one in self.slices
        )
        errors = (one._replace(slice=names.get(one.slice, one.slice)) for one in self.errors)
        return self._replace(slices=tuple(sorted(slices, key=lambda one: one.name)), errors=tuple(errors))

    def gpu_indexes(self) -> dict[str, int]:
        return {gpu.id: gpu.index for gpu in self.gpus}

    def is_escape(self, use: ProcessGpu) -> bool:
        """Whether an outside process is surely in no slice. It may be in one that could not be read."""
        return any(gpu.id == use.gpu and gpu.outside_bytes is not None for gpu in self.gpus)

    def tenants(self, gpu: GpuState) -> list[tuple[Slice, SliceGpu]]:
        """The outermost slices on a GPU."""
        return [
            (slice_, share)
            for slice_ in self.slices
            if slice_.parent is None
            for share in slice_.gpus
            if share.gpu == gpu.id
        ]

    def latest_refusals(self, count: int) -> list[tuple[Slice, Refusal]]:
        """Newest first."""
        every = [(slice_, refusal) for slice_ in self.slices for refusal in slice_.recent_refusals or ()]
        return sorted(every, key=lambda pair: -pair[1].at)[:count]


class Point(NamedTuple):
    """One GPU at one time, on the timeline that vgpud keeps."""

    at: float
    booked_bytes: int
    used_bytes: int | None
    busy_percent: int | None


def as_json(value: Any) -> Any:
    """Named tuples become objects, and their unknown fields are left out."""
    if not isinstance(value, tuple):
        return value
    if not hasattr(value, "_asdict"):
        return [as_json(item) for item in value]
    fields = {name: as_json(item) for name, item in value._asdict().items() if item is not None}
    for name in [name for name in fields if name.endswith("cu_mask")]:
        cu_mask, prefix = fields.pop(name), name.removesuffix("cu_mask")
        fields |= {f"{prefix}cus": cu_mask.bit_count(), f"{prefix}cu_list": format_cu_list(cu_mask)}
    return fields
