"""A slice's record: what the control plane knows beyond the grant. docs/registry.md gives the format."""

import json
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from vgpu.errors import VgpuError
from vgpu_shim import Priority

VERSION = 1
FILE_NAME = "record.json"
MOST_BYTES = 256 * 1024

RUN = "run"  # lives while a process holds its grant
STANDING = "standing"  # lives until it is removed
POD = "pod"  # lives until the device plugin sees its pod end

LONGEST_NAME = 63
_MOST_LABELS = 32
_LONGEST_LABEL = 512

_T = TypeVar("_T")


class RecordError(VgpuError):
    """The bytes are not a record."""


class RecordGpu(NamedTuple):
    id: str
    gpu_id: int
    memory_bytes: int
    cu_mask: int
    shared: bool
    booked_bytes: int
    """The most that the slice can hold. After a lowering, it may exceed `memory_bytes`."""
    cap_bytes: int | None = None
    """What dmem or Slurm allowed the slice's maker. No resize goes past it."""


class Record(NamedTuple):
    name: str
    kind: str
    owner: str
    """For people to read. Rights come from the folder's uid."""
    created_at: float
    gpus: tuple[RecordGpu, ...]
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
    version: int = VERSION

    def encode(self) -> bytes:
        gpus = [{**gpu._asdict(), "cu_mask": hex(gpu.cu_mask)} for gpu in self.gpus]
        return json.dumps({**self._asdict(), "gpus": gpus}, default=dict).encode() + b"\n"


def decode(content: bytes) -> Record:
    """Unknown keys are ignored. Of a newer version, only the keys that every version has are read."""
    try:
        fields = _typed(json.loads(content), dict)
        version, name, kind = _count(fields["version"]), fields["name"], fields["kind"]
        record = Record(_typed(name, str), _typed(kind, str), "", 0.0, (), version=version)
        if version != VERSION:
            return record
        return record._replace(
            owner=_typed(fields["owner"], str),
            created_at=float(fields["created_at"]),
            gpus=tuple(_decode_gpu(_typed(gpu, dict)) for gpu in _typed(fields["gpus"], list)),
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
            resized_at=None if fields.get("resized_at") is None else float(fields["resized_at"]),
            earlier_byte_seconds=float(fields.get("earlier_byte_seconds", 0)),
        )
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError, VgpuError) as error:
        raise RecordError("its record is damaged") from error


def _decode_gpu(fields: dict[str, Any]) -> RecordGpu:
    return RecordGpu(
        id=_typed(fields["id"], str),
        gpu_id=_count(fields["gpu_id"]),
        memory_bytes=_count(fields["memory_bytes"]),
        cu_mask=_count(int(_typed(fields["cu_mask"], str), 16), bits=1024),
        shared=_typed(fields["shared"], bool),
        booked_bytes=_count(fields["booked_bytes"]),
        cap_bytes=None if fields.get("cap_bytes") is None else _count(fields["cap_bytes"]),
    )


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
    if priority is None:
        return None
    if priority not in ("high", "low"):
        raise VgpuError(f"{priority!r} is not a priority", "use high or low")
    return "high" if priority == "high" else "low"


def parse_labels(labels: Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    """From KEY=VALUE words or a mapping."""
    if isinstance(labels, Mapping):
        labels = [f"{key}={value}" for key, value in labels.items()]
    parsed = {}
    for label in labels:
        key, equals, value = label.partition("=")
        if not key or not equals:
            raise VgpuError(f"the label {label[:80]!r} is not KEY=VALUE", "write it like team=vision")
        if len(label) > _LONGEST_LABEL:
            raise VgpuError(f"the label {key[:80]!r} is too long", f"use at most {_LONGEST_LABEL} characters")
        parsed[key] = value
    if len(parsed) > _MOST_LABELS:
        raise VgpuError(f"{len(parsed)} labels are too many", f"use at most {_MOST_LABELS}")
    return parsed
