"""What a pod or a claim asks to borrow and lend, kept within the bounds that the cluster's admin sets."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vgpu.base.text import did_you_mean
from vgpu.base.units import WHOLE, Share, format_size
from vgpu.errors import VgpuError
from vgpu.kubernetes.documents import read_documents
from vgpu.registry.record import PRIORITIES, Record, parse_priority
from vgpu.request.parse import Request, parse_lend
from vgpu.request.values import (
    RequestError,
    bad_value,
    parse_nonzero_memory,
    parse_percent,
    parse_switch,
    show,
)
from vgpu.slices.elastic import with_lending

KEYS = ("max-memory", "max-cores", "lend", "best-effort", "priority")
_BOUND_KEYS = ("maxMemory", "maxCores", "lend", "bestEffort", "maxPriority")


class Bounds(NamedTuple):
    """The most that a workload may ask for: the chart's `elastic` values. A ceiling of 0 allows no loan."""

    max_memory: int | Share = WHOLE
    max_cores_percent: int = 100
    lend: frozenset[str] = frozenset({"cores", "memory"})
    best_effort: bool = True
    max_priority: str = "normal"


class Terms(NamedTuple):
    """What a workload asked for and may have. Apply both `on_request` and `on_record`."""

    max_memory: int | Share | None = None
    max_cores: Share | None = None
    lend: frozenset[str] | None = None
    best_effort: bool = False
    priority: str = "normal"
    notes: tuple[str, ...] = ()
    """What the bounds took away, to tell the user."""

    def on_request(self, request: Request) -> Request:
        """A best-effort request loses its CUs. It must name its memory."""
        if self.best_effort:
            request = request._replace(cores=None, cus=None, cu_masks=(), best_effort=True)
        return request._replace(
            max_memory=self.max_memory or request.max_memory,
            max_cores=self.max_cores or request.max_cores,
            lend=request.lend if self.lend is None else self.lend,
        )

    def on_record(self, content: Record) -> Record:
        """Lending and priority are the slice's, so placement leaves them out."""
        return with_lending(content, self.lend)._replace(priority=parse_priority(self.priority))


def read_terms(asked: Mapping[str, object], bounds: Bounds, card_bytes: int, prefix: str = "") -> Terms:
    """Raises RequestError for an unknown key or a bad value. What exceeds the bounds is cut, with a note.

    The keys are `prefix` and one of KEYS. A percentage of memory is one of `card_bytes`.
    """
    _check_keys(asked, [prefix + key for key in KEYS])
    memory_key, cores_key, lend_key, best_effort_key, priority_key = (prefix + key for key in KEYS)
    notes = []

    def note(key: str, result: str) -> None:
        notes.append(f"{key} is {show(asked[key])}, but this cluster allows {result}")

    max_memory = parse_nonzero_memory(asked[memory_key], memory_key) if memory_key in asked else None
    most_bytes = _bytes_of(bounds.max_memory, card_bytes)
    if max_memory and min(_bytes_of(max_memory, card_bytes), card_bytes) > most_bytes:
        note(memory_key, f"at most {format_size(most_bytes)}" if most_bytes else "no loans of memory")
        max_memory = bounds.max_memory or None

    percent = parse_percent(asked[cores_key], cores_key) if cores_key in asked else 0
    if percent > bounds.max_cores_percent:
        percent = bounds.max_cores_percent
        note(cores_key, f"at most {percent}" if percent else "no loans of CUs")

    lend = parse_lend(asked[lend_key], lend_key) if lend_key in asked else None
    if lend and not lend <= bounds.lend:
        note(lend_key, f"only {', '.join(sorted(bounds.lend))}" if bounds.lend else "no lending")
        lend &= bounds.lend

    best_effort = best_effort_key in asked and parse_switch(asked[best_effort_key], best_effort_key)
    if best_effort and not (bounds.best_effort and bounds.max_cores_percent):
        note(best_effort_key, "no best-effort slices")
        best_effort = False
    if best_effort:
        percent = percent or bounds.max_cores_percent

    priority = _parse_priority(asked.get(priority_key, "normal"), priority_key)
    if PRIORITIES.index(priority) < PRIORITIES.index(bounds.max_priority):  # the highest comes first
        priority = bounds.max_priority
        note(priority_key, f"at most {priority}")
    return Terms(max_memory, Share(percent) if percent else None, lend, best_effort, priority, tuple(notes))


def read_bounds(file: str | None) -> Bounds:
    """What the file leaves out has its default, and so has everything without a file."""
    documents = [] if file is None else [document for document in read_documents(file) if document]
    try:
        if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
            raise VgpuError("it must hold one mapping", f"its keys are {', '.join(_BOUND_KEYS)}")
        return _parse_bounds(documents[0] if documents else {})
    except VgpuError as error:
        raise VgpuError(f"{file}: {error.problem}", error.hint) from error


def _parse_bounds(given: Mapping[str, object]) -> Bounds:
    _check_keys(given, _BOUND_KEYS)
    default = Bounds()
    memory = given.get("maxMemory", "100%")
    is_zero = re.fullmatch(r"0+(\.0*)? ?(%|[kmgt]?i?b?)", str(memory).strip().lower())
    max_priority = _parse_priority(given.get("maxPriority", default.max_priority), "maxPriority")
    if max_priority == "low":
        raise bad_value("maxPriority", "low", "a pod that names none has normal", "write normal or high")
    return Bounds(
        max_memory=0 if is_zero else parse_nonzero_memory(memory, "maxMemory"),
        max_cores_percent=parse_percent(given.get("maxCores", 100), "maxCores", least=0),
        lend=parse_lend(given.get("lend", default.lend), "lend"),
        best_effort=parse_switch(given.get("bestEffort", default.best_effort), "bestEffort"),
        max_priority=max_priority,
    )


def _check_keys(given: Mapping[str, object], known: Sequence[str]) -> None:
    for key in given:
        if key not in known:
            hint = did_you_mean(str(key), known, 0.75) or f"choose from {', '.join(known)}"
            raise RequestError(f"unknown key {show(key)}", hint)


def _parse_priority(value: object, name: str) -> str:
    if (priority := str(value).strip().lower()) not in PRIORITIES:
        raise bad_value(name, value, "there is no such priority", "write high, normal or low")
    return priority


def _bytes_of(memory: int | Share, card_bytes: int) -> int:
    return memory.of(card_bytes) if isinstance(memory, Share) else memory
