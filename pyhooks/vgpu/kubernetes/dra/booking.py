"""A claim's slice in the registry. It is booked whether or not a process runs."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence

from vgpu.errors import VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes import claims
from vgpu.kubernetes.dra.claim import Claim
from vgpu.kubernetes.dra.devices import device_name
from vgpu.kubernetes.dra.placing import place_results, terms_of
from vgpu.kubernetes.elastic import Bounds, Terms
from vgpu.kubernetes.pods import Pod
from vgpu.registry import record
from vgpu.registry.entry import Entry
from vgpu.registry.record import Record
from vgpu.slices import book, settle
from vgpu.slices.host import Host

_log = logging.getLogger(__name__)

CLAIM_UID = "claim_uid"
_FINGERPRINT = "allocation"


def gpus_of(claim: Claim, host: Host) -> dict[str, Gpu]:
    """By device name, in the slice's order."""
    present = {device_name(gpu): gpu for gpu in host.gpus()}
    for device in claim.devices:
        if device not in present:
            problem = f"its GPU {device} is gone: it is lost, or its card has other partitions now"
            raise VgpuError(problem, "delete the claim's pods, so that it is allocated again")
    return {device: present[device] for device in claim.devices}


def terms_for(claim: Claim, host: Host, bounds: Bounds) -> Terms:
    card_bytes = max(map(host.policy().bookable_bytes, gpus_of(claim, host).values()))
    return terms_of(claim.parameters, bounds, card_bytes)


def slices_of(uid: str, live: Sequence[Entry]) -> list[tuple[Entry, Record]]:
    """Also one that was ended, and that a process still holds."""
    ours = claims.of_pods(live, (record.DRA, record.RUN))
    return [(entry, content) for entry, content in ours if content.labels.get(CLAIM_UID) == uid]


def claim_named_by(content: Record) -> dict[str, str] | None:
    """As the object's metadata."""
    keys = {"namespace": "namespace", "name": "claim", "uid": CLAIM_UID}
    found = {key: content.labels[label] for key, label in keys.items() if label in content.labels}
    return found if len(found) == len(keys) else None


def current_slice(claim: Claim, host: Host, live: Sequence[Entry]) -> tuple[Entry, Record] | None:
    """The one that was made for this allocation, on these GPUs as the driver numbers them now."""
    gpu_ids = {device_name(gpu): gpu.gpu_id for gpu in host.gpus()}
    wanted = claim.fingerprint, [gpu_ids.get(device) for device in claim.devices]
    for entry, content in slices_of(claim.uid, live):
        found = content.labels.get(_FINGERPRINT), [one.gpu.gpu_id for one in content.allocations]
        if found == wanted and entry.grant is not None:
            return entry, content
    return None


def ensure_slice(host: Host, claim: Claim, bounds: Bounds, labels: Mapping[str, str]) -> tuple[str, Record]:
    """Returns its id and record."""
    _end_outdated(host, claim)
    with host.transaction() as change:
        gpus = gpus_of(claim, host)
        if found := current_slice(claim, host, change.live):
            entry, content = found
            if content.kind != record.DRA:
                change.update(entry, content := content._replace(kind=record.DRA))
            return entry.id, content
        terms, policy = terms_for(claim, host, bounds), host.policy()
        bookings = settle.yielding_bookings(host, change.live, None)
        allocations = place_results(claim.results, terms, gpus, bookings, policy)
        own = {"claim": claim.name, CLAIM_UID: claim.uid, _FINGERPRINT: claim.fingerprint}
        content = terms.on_record(claims.new_pod_record(claim.name, allocations, policy))
        content = content._replace(kind=record.DRA, labels={"namespace": claim.namespace, **own, **labels})
        slice_id, holders = book.add(change, content, os.geteuid())
    try:
        book.await_cus(host, Entry(slice_id, os.geteuid(), content), holders)
    except VgpuError:
        end_slices(host, claim.uid)
        raise
    _log.info("made %s for claim %s", content.name, claim)
    return slice_id, content


def end_slices(host: Host, uid: str) -> None:
    """Each stays booked for as long as a process holds it."""
    with host.transaction() as change:
        for entry, content in slices_of(uid, change.live):
            if content.kind == record.DRA:
                change.end(entry)
                _log.info("released %s", content.name)
    settle.settle_if_needed(host)


def end_inherited_slices(host: Host, inherited: Sequence[tuple[Entry, Record]], pods: Sequence[Pod]) -> None:
    """The device plugin made them before this driver took its place, so nobody else would end them."""
    running = {pod.uid for pod in pods if not pod.has_ended}
    over = {entry.id for entry, content in inherited if claims.owner_of(content)[0] not in (None, *running)}
    if not over:
        return
    with host.transaction() as change:
        for entry, content in claims.of_pods(change.live):
            if entry.id in over:
                change.end(entry)
                _log.info("released %s, which the device plugin had made", content.name)
    settle.settle_if_needed(host)


def relabel(host: Host, uid: str, labels: Mapping[str, str]) -> None:
    with host.transaction() as change:
        for entry, content in slices_of(uid, change.live):
            change.update(entry, content._replace(labels={**content.labels, **labels}))


def _end_outdated(host: Host, claim: Claim) -> None:
    """A slice whose GPUs are only missing stays: it is in nobody's way, and good again if they come back."""
    with host.transaction() as change:
        present = {gpu.id: gpu for gpu in host.gpus()}
        for entry, content in slices_of(claim.uid, change.live):
            is_outdated = content.labels.get(_FINGERPRINT) != claim.fingerprint or any(
                gpu.gpu_id != one.gpu.gpu_id or device_name(gpu) not in claim.devices
                for one in content.allocations
                if (gpu := present.get(one.gpu.id))
            )
            if content.kind == record.DRA and (is_outdated or entry.grant is None):
                change.end(entry)
                _log.info("released %s, which no longer matches claim %s", content.name, claim)
