"""Events on pods, which tell their authors what vgpu did: `kubectl describe pod` shows them."""

from __future__ import annotations

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from vgpu.base.text import plain
from vgpu.base.units import format_count, format_size
from vgpu.errors import VgpuError
from vgpu.kubernetes import claims
from vgpu.kubernetes.cluster import ApiError, Cluster
from vgpu.registry import record
from vgpu.registry.entry import Entry
from vgpu.registry.record import Record
from vgpu.slices.host import Host
from vgpu.usage import untrusted
from vgpu.usage.observer import Observer

_log = logging.getLogger(__name__)

SLICE_REFUSED = "GpuSliceRefused"
MEMORY_REFUSED = "GpuMemoryRefused"
MEMORY_RECALLED = "GpuMemoryRecalled"
CUS_RECALLED = "GpuCusRecalled"
UNENFORCED = "GpuLimitUnenforced"
TERMS_NOT_MET = "GpuTermsNotMet"

CHECK_SECONDS = 5.0
# Allocators that cache memory are refused as a matter of course, so an event is updated at most this often.
REPEAT_SECONDS = 60.0
# These are no fault, and may come every second for as long as a pod runs.
_ROUTINE_REASONS = (CUS_RECALLED,)
ROUTINE_REPEAT_SECONDS = 300.0
_MOST_EVENTS = 1024
_LONGEST_MESSAGE = 1024
_LONGEST_STEM = 200


class Subject(NamedTuple):
    """The pod that an event is about, and optionally one of its containers."""

    namespace: str
    pod: str
    uid: str
    container: str | None = None


_Finding = tuple[str, str, int, float | None]
"""An event's reason, message, occurrences and time."""


class _Event(NamedTuple):
    subject: Subject
    reason: str
    message: str
    occurrences: int
    at: float | None


def labelled_subjects(content: Record) -> list[Subject]:
    """The container that `claims.owned_by` has named in a slice, if any."""
    namespace, pod, uid = (content.labels.get(key) for key in ("namespace", "pod", claims.POD_UID))
    return (
        [Subject(namespace, pod, uid, content.labels.get(claims.CONTAINER))]
        if namespace and pod and uid
        else []
    )


class Events:
    """Give `run` a thread. The other methods never wait for the API server, and any thread may call them."""

    def __init__(
        self, cluster: Cluster, subjects_of: Callable[[Record], Iterable[Subject]] = labelled_subjects
    ) -> None:
        self._cluster = cluster
        self._subjects_of = subjects_of
        self._lock = threading.Lock()
        self._latest: dict[str, _Event] = {}
        self._sent: dict[str, tuple[_Event, float]] = {}
        self._suspects: set[tuple[str, str]] = set()
        self._problem: str | None = None

    def warn(
        self, subject: Subject, reason: str, message: str, occurrences: int = 1, at: float | None = None
    ) -> None:
        """A subject has one event for each reason. Saying the same again changes nothing."""
        # The name is the same after a restart, so that the event is updated instead of repeated.
        digest = hashlib.sha256(f"{subject.uid} {subject.container} {reason}".encode()).hexdigest()
        name = f"{subject.pod[:_LONGEST_STEM].rstrip('.-')}.{digest[:16]}"
        with self._lock:
            self._latest.pop(name, None)
            self._latest[name] = _Event(subject, reason, plain(message)[:_LONGEST_MESSAGE], occurrences, at)
            if len(self._latest) > _MOST_EVENTS:
                del self._latest[next(iter(self._latest))]

    def note_slice(self, host: Host, entry: Entry, content: Record) -> None:
        """Its refusals and recalls. Call this before ending a slice, since they often end the pod too."""
        found = [*_refusals(host, entry), *_memory_recall(content), *_cu_recalls(host, entry)]
        for subject in self._subjects_of(content):
            for reason, message, occurrences, at in found:
                self.warn(subject, reason, message, occurrences, at)

    def run(self, current_host: Callable[[], Host], stopping: threading.Event) -> None:
        """Watches the pods' slices, and sends the events."""
        while not stopping.wait(CHECK_SECONDS):
            problems = [*_problems_of(lambda: self._check(current_host())), *_problems_of(self._send)]
            if problems and problems[0] != self._problem:
                _log.warning("events on pods may be missing: %s", problems[0])
            self._problem = problems[0] if problems else None

    def _check(self, host: Host) -> None:
        slices = claims.of_pods(host.registry.all_entries(), record.KUBERNETES_KINDS)
        for entry, content in slices:
            self.note_slice(host, entry, content)
        earlier, self._suspects = self._suspects, set()
        if not slices:
            return
        by_name = {content.name: content for _, content in slices}
        for seen in Observer(host).take(with_processes=False).slices:
            for share in seen.gpus:
                if share.unenforced_bytes and seen.name in by_name:
                    self._suspects.add((seen.name, share.gpu))
        # Twice in a row, because a process that exits leaves its ledger before the driver frees its memory.
        for name, gpu in sorted(self._suspects & earlier):
            message = (
                f"a process holds memory of {gpu} without vgpu's shim, so no memory limit applies to it"
                " (use an image with glibc, and programs that are not statically linked)"
            )
            for subject in self._subjects_of(by_name[name]):
                self.warn(subject, UNENFORCED, message)

    def _send(self) -> None:
        with self._lock:
            latest = dict(self._latest)
        self._sent = {name: sent for name, sent in self._sent.items() if name in latest}
        for name, event in latest.items():
            before, sent_at = self._sent.get(name, (None, 0.0))
            pause_seconds = ROUTINE_REPEAT_SECONDS if event.reason in _ROUTINE_REASONS else REPEAT_SECONDS
            if before and (before == event or time.monotonic() < sent_at + pause_seconds):
                continue
            self._sent[name] = event, time.monotonic()
            try:
                self._cluster.record_event(_document(name, event, self._cluster.node))
            except ApiError as error:
                if error.may_pass:
                    del self._sent[name]
                raise


def _problems_of(action: Callable[[], None]) -> list[str]:
    try:
        action()
    except (VgpuError, OSError) as error:
        return [str(error)]
    return []


def _refusals(host: Host, entry: Entry) -> Iterator[_Finding]:
    usage = host.registry.usage(entry.id)
    if usage and usage.recent_refusals:
        last = usage.recent_refusals[-1]
        message = (
            f"refused {format_size(last.request_bytes)} of GPU memory:"
            f" {format_size(last.used_bytes)} of the limit of {format_size(last.limit_bytes)} was in use"
        )
        count = sum(gpu.refusal_count for gpu in usage.gpus.values())
        yield MEMORY_REFUSED, message, min(max(count, 1), 2**31 - 1), untrusted.moment(last.at_ns / 1e9)


def _memory_recall(content: Record) -> Iterator[_Finding]:
    if content.end_reason == record.RECALLED:
        own = format_size(content.allocations[0].memory_bytes)
        message = (
            "ending its GPU processes: another slice needs the memory that they borrowed"
            f" (only {own} is guaranteed)"
        )
        yield MEMORY_RECALLED, message, 1, content.end_reason_at


def _cu_recalls(host: Host, entry: Entry) -> Iterator[_Finding]:
    count, at = host.registry.cu_recalls(entry.id)
    if count:
        message = f"gave back borrowed CUs {format_count(count, 'time')}, which only slows it down"
        yield CUS_RECALLED, message, count, at


def _document(name: str, event: _Event, node: str) -> dict[str, Any]:
    subject = event.subject
    moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(event.at))
    return {
        "metadata": {"name": name, "namespace": subject.namespace},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": subject.namespace,
            "name": subject.pod,
            "uid": subject.uid,
        },
        "type": "Normal" if event.reason in _ROUTINE_REASONS else "Warning",
        "reason": event.reason,
        "message": f"container {subject.container}: {event.message}" if subject.container else event.message,
        "source": {"component": "vgpu", "host": node},
        "count": event.occurrences,
        "firstTimestamp": moment,
        "lastTimestamp": moment,
    }
