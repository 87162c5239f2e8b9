"""A slice's record: what the control plane knows beyond the grant. docs/registry.md gives the format."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

from vgpu.errors import VgpuError
from vgpu.hardware.topology import FORMER, Gpu
from vgpu.placement.allocation import Allocation
from vgpu_shim.tuples import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing import TypeVar

    from vgpu_shim import Priority

    _T = TypeVar("_T")

VERSION = 1
FILE_NAME = "record.json"
MOST_BYTES = 256 * 1024

RUN = "run"  # lives while a process holds its grant
STANDING = "standing"  # lives until it is removed
POD = "pod"  # lives until the device plugin sees its pod end
DRA = "dra"  # a ResourceClaim's: lives until the kubelet is done with that
KUBERNETES_KINDS = (POD, DRA)
WAITING = "waiting"  # no slice yet: room that is kept for a request in the queue

# Why a slice's processes were ended.
RECALLED = "recalled"  # a guarantee needed the memory that it had borrowed
KILLED = "killed"  # by vgpu kill
TIME_LIMIT = "time-limit"
IDLE_TIMEOUT = "idle-timeout"

PRIORITIES = ("high", "normal", "low")
PRIORITY_RANKS = {"low": 0, None: 1, "high": 2}
TAKEN_LABEL = "vgpu.taken"  # memory that a login's slice gave up for this one; see slices/login_room.py

LONGEST_NAME = 63
_MOST_LABELS = 32
_LONGEST_LABEL = 512
_OPTIONAL_MASKS = ("cap_cu_mask", "still_used_cu_mask", "awaited_cu_mask")


class RecordError(VgpuError):
    """The bytes are not a record."""


class Record(NamedTuple):
    name: str
    kind: str
    owner: str
    """For people to read. Rights come from the folder's uid."""
    created_at: float
    allocations: tuple[Allocation, ...]
    labels: Mapping[str, str] = MappingProxyType({})
    variables: Mapping[str, str] = MappingProxyType({})
    """As recorded in the grant. Only with these values does a process follow a resize upwards."""
    priority: Priority | None = None
    oversubscribe: bool = False
    parent: str | None = None
    """The slice that this one was carved from."""
    group: str | None = None
    turn: str | None = None
    cgroup: str | None = None
    resized_at: float | None = None
    earlier_byte_seconds: float = 0.0
    """Memory booked over time, up to `resized_at`."""
    has_containers: bool = False
    """Containers were given its variables, which therefore stay as they are."""
    cdi_dir: str | None = None
    overdraft_bytes: int | None = None
    """None for a slice of the first release, whose shim would crash a program if its overdraft shrank."""
    report_cus: str | None = None
    lends_cores: bool = False
    lends_memory: bool = False
    earlier_cu_seconds: float | None = None
    """CUs booked over time, up to `resized_at`. None if they have never changed."""
    awaited_at: float | None = None
    """When a resize began to wait for CUs. If it was killed meanwhile, they come free by themselves."""
    end_reason: str | None = None
    end_reason_at: float | None = None
    """Why and when vgpu last ended its processes."""
    time_limit_seconds: float | None = None
    """From `created_at`."""
    idle_timeout_seconds: float | None = None
    is_locked: bool = False
    """Only root may raise or remove it."""
    resizes: tuple[tuple[float, float, float], ...] = ()
    """When, and the byte-seconds and CU-seconds booked until then. A report splits the slice by them."""
    version: int = VERSION

    @property
    def is_elastic(self) -> bool:
        return self.lends_cores or self.lends_memory or any(one.may_borrow for one in self.allocations)

    @property
    def expires_at(self) -> float:
        return self.created_at + (self.time_limit_seconds or float("inf"))

    @property
    def has_time_limits(self) -> bool:
        return bool(self.time_limit_seconds or self.idle_timeout_seconds)

    def encode(self) -> bytes:
        fields = self._asdict()
        fields["gpus"] = [_encode_allocation(allocation) for allocation in fields.pop("allocations")]
        return json.dumps(fields, default=dict).encode() + b"\n"


def decode(content: bytes, gpus: Sequence[Gpu]) -> Record:
    """Unknown keys are ignored. Of a newer version, only the keys that every version has are read."""
    try:
        fields = _typed(json.loads(content), dict)
        version, name, kind = _count(fields["version"]), fields["name"], fields["kind"]
        if version != VERSION:
            return Record(_typed(name, str), _typed(kind, str), "", 0.0, (), version=version)
        return Record(
            name=_typed(name, str),
            kind=_typed(kind, str),
            owner=_typed(fields["owner"], str),
            created_at=float(fields["created_at"]),
            allocations=tuple(_decode_allocation(stored, gpus) for stored in _typed(fields["gpus"], list)),
            labels=_texts(fields.get("labels", {})),
            variables=_texts(fields.get("variables", {})),
            priority=parse_priority(fields.get("priority")),
            oversubscribe=_typed(fields.get("oversubscribe", False), bool),
            parent=_optional(fields.get("parent"), str),
            group=_optional(fields.get("group"), str),
            turn=_optional(fields.get("turn"), str),
            cgroup=_optional(fields.get("cgroup"), str),
            has_containers=_typed(fields.get("has_containers", False), bool),
            cdi_dir=_optional(fields.get("cdi_dir"), str),
            resized_at=_optional_float(fields.get("resized_at")),
            earlier_byte_seconds=float(fields.get("earlier_byte_seconds", 0)),
            overdraft_bytes=_optional_count(fields.get("overdraft_bytes")),
            report_cus=_optional(fields.get("report_cus"), str),
            lends_cores=_typed(fields.get("lends_cores", False), bool),
            lends_memory=_typed(fields.get("lends_memory", False), bool),
            earlier_cu_seconds=_optional_float(fields.get("earlier_cu_seconds")),
            awaited_at=_optional_float(fields.get("awaited_at")),
            end_reason=_optional(fields.get("end_reason"), str),
            end_reason_at=_optional_float(fields.get("end_reason_at")),
            time_limit_seconds=_optional_seconds(fields.get("time_limit_seconds")),
            idle_timeout_seconds=_optional_seconds(fields.get("idle_timeout_seconds")),
            is_locked=_typed(fields.get("is_locked", False), bool),
            resizes=tuple(
                (float(at), float(memory), float(cus)) for at, memory, cus in fields.get("resizes", ())
            ),
        )
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError, VgpuError) as error:
        raise RecordError("its record is damaged") from error


def _encode_allocation(allocation: Allocation) -> dict[str, object]:
    optional = {
        **{key: hex(mask) for key in _OPTIONAL_MASKS if (mask := getattr(allocation, key))},
        "xcds": allocation.gpu.xcds,
        "max_memory_bytes": allocation.max_memory_bytes,
        "max_cus": allocation.max_cus,
        "borrowed_bytes": allocation.borrowed_bytes,
    }
    return {
        "id": allocation.gpu.id.removesuffix(FORMER),
        "gpu_id": allocation.gpu.gpu_id or 0,
        "memory_bytes": allocation.memory_bytes,
        "cu_mask": hex(allocation.cu_mask),
        "shared": not allocation.exclusive,
        # With the loan, which an older vgpu then takes for memory that a lowered slice still uses.
        "booked_bytes": max(allocation.held_bytes, allocation.memory_bytes + allocation.borrowed_bytes),
        "cap_bytes": allocation.cap_bytes,
        **{key: value for key, value in optional.items() if value},
    }


def _decode_allocation(stored: object, gpus: Sequence[Gpu]) -> Allocation:
    fields = _typed(stored, dict)
    memory_bytes, booked_bytes = _count(fields["memory_bytes"]), _count(fields["booked_bytes"])
    borrowed_bytes = _count(fields.get("borrowed_bytes", 0))
    name, gpu_id = _typed(fields["id"], str), _count(fields["gpu_id"])
    return Allocation(
        gpu=_find_gpu(name, gpu_id, _optional_count(fields.get("xcds")), gpus),
        memory_bytes=memory_bytes,
        cu_mask=_mask(_typed(fields["cu_mask"], str)),
        exclusive=not _typed(fields["shared"], bool),
        still_used_bytes=booked_bytes if booked_bytes > memory_bytes + borrowed_bytes else 0,
        cap_bytes=_optional_count(fields.get("cap_bytes")),
        cap_cu_mask=_mask(fields.get("cap_cu_mask")) or None,
        still_used_cu_mask=_mask(fields.get("still_used_cu_mask")),
        awaited_cu_mask=_mask(fields.get("awaited_cu_mask")),
        max_memory_bytes=_count(fields.get("max_memory_bytes", 0)),
        max_cus=_count(fields.get("max_cus", 0)),
        borrowed_bytes=borrowed_bytes,
    )


def _find_gpu(name: str, gpu_id: int, xcds: int | None, gpus: Sequence[Gpu]) -> Gpu:
    """The grant and the ledger know the GPU by the gpu_id that it had when they were written."""
    gpu = next((gpu for gpu in gpus if gpu.id == name), None)
    if gpu is not None and gpu.gpu_id == gpu_id and xcds in (None, gpu.xcds):
        return gpu
    stored = Gpu.absent(name)._replace(gpu_id=gpu_id, xcds=xcds)  # type: ignore[arg-type]
    if gpu is None:
        return stored
    # Bookings are matched by id, so this one must not count against the partition that has its id now.
    return gpu._replace(gpu_id=gpu_id) if gpu.is_same_as(stored) else stored._replace(id=name + FORMER)


def _mask(value: object) -> int:
    return 0 if value is None else _count(int(_typed(value, str), 16), bits=1024)


def _optional_float(value: float | None) -> float | None:
    return None if value is None else float(value)


def _optional_seconds(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1 << 32:
        raise ValueError(value)
    return value


def _optional_count(value: object) -> int | None:
    return None if value is None else _count(value)


def _texts(value: object) -> dict[str, str]:
    return {key: _typed(text, str) for key, text in _typed(value, dict).items()}


def _typed(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(value)
    return value


def _optional(value: object, kind: type[_T]) -> _T | None:
    return None if value is None else _typed(value, kind)


def _count(value: object, bits: int = 63) -> int:
    number = _typed(value, int)
    if not 0 <= number < 1 << bits:
        raise ValueError(value)
    return number


def check_name(name: str) -> str:
    """Names appear in paths, in LD_AUDIT and in container device names, hence the narrow alphabet."""
    if name != name_like(name):
        raise VgpuError(
            f"{name[:80]!r} cannot name a slice",
            f"use up to {LONGEST_NAME} letters, digits, '-', '_' and '.', starting with a letter or digit",
        )
    return name


def name_like(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "-", text).lstrip("_.-")[:LONGEST_NAME] or "slice"


def parse_priority(priority: object) -> Priority | None:
    """Normal is None: the queues keep the priority that the program asks for."""
    if priority not in (None, *PRIORITIES):
        raise VgpuError(f"{priority!r} is not a priority", "use high, normal or low")
    if priority in (None, "normal"):
        return None
    return "high" if priority == "high" else "low"


def parse_labels(labels: Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    """From KEY=VALUE words or a mapping."""
    if isinstance(labels, Mapping):
        parsed = {str(key): str(value) for key, value in labels.items()}
    else:
        parsed = dict(map(_split_label, [labels] if isinstance(labels, str) else labels))
    for key, value in parsed.items():
        if not key or "=" in key:
            raise VgpuError(f"{key[:80]!r} cannot be a label's key", "give a word with no '=', such as team")
        if len(f"{key}={value}") > _LONGEST_LABEL:
            raise VgpuError(f"the label {key[:80]!r} is too long", f"use at most {_LONGEST_LABEL} characters")
    if len(parsed) > _MOST_LABELS:
        raise VgpuError(f"{len(parsed)} labels are too many", f"use at most {_MOST_LABELS}")
    return parsed


def _split_label(label: str) -> tuple[str, str]:
    key, equals, value = label.partition("=")
    if not key or not equals:
        raise VgpuError(f"the label {label[:80]!r} is not KEY=VALUE", "write it like team=vision")
    return key, value
