"""The claims that are prepared on this node, each with its slice and its CDI spec."""

from __future__ import annotations

import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from vgpu.containers.edits import container_edits, device_edits
from vgpu.errors import VgpuError
from vgpu.kubernetes import claims, events
from vgpu.kubernetes.cluster import Cluster
from vgpu.kubernetes.dra import booking, consumers, specs
from vgpu.kubernetes.dra.claim import Claim, read_claim
from vgpu.kubernetes.dra.devices import DRIVER
from vgpu.kubernetes.dra.publisher import GATE_FIX
from vgpu.kubernetes.dra.store import Store, Stored
from vgpu.kubernetes.elastic import Bounds
from vgpu.kubernetes.health import Health
from vgpu.kubernetes.pods import Pod
from vgpu.kubernetes.retries import retry_while_room_is_held
from vgpu.registry import record
from vgpu.registry.entry import Entry
from vgpu.registry.record import Record
from vgpu.slices import elastic
from vgpu.slices.host import Host

_log = logging.getLogger(__name__)

NOT_SHARED = "GpuNotShared"


class Node:
    def __init__(
        self,
        open_host: Callable[[], Host],
        cluster: Cluster,
        kubelet_folder: Path,
        cdi_folder: Path,
        bounds: Bounds,
    ) -> None:
        self.registration_folder = kubelet_folder / "plugins_registry"
        self.own_folder = kubelet_folder / "plugins" / DRIVER
        if not self.registration_folder.is_dir():
            problem = f"there is no kubelet at {kubelet_folder}: it has no {self.registration_folder.name}"
            raise VgpuError(problem, "start it, or give --kubelet-dir")
        self.open_host = open_host
        self.cluster = cluster
        self.store = Store(self.own_folder / "claims", cluster.node)
        self.health = Health()
        self.events = events.Events(cluster, self._subjects_of)
        self.lock = threading.Lock()
        """Held while the store and the slices may disagree. Never across a call to the API server."""
        self._cdi_folder = cdi_folder
        self._bounds = bounds
        self._pods: list[Pod] = []
        self._written: dict[str, object] = {}
        """By claim uid: the allocation, the slice and the node's GPUs that its spec was written for."""
        self._failures: dict[str, str] = {}

    def prepare(self, namespace: str, name: str, uid: str) -> Claim:
        """The kubelet asks once for all pods of a claim, and again after it has restarted."""
        claim = self._fetch(namespace, name)
        if claim is None or claim.uid != uid:
            raise VgpuError(f"claim {namespace}/{name} has been deleted", "create the pod again")
        if not claim.results:
            raise VgpuError(f"claim {claim} has no device of {DRIVER} on node {self.cluster.node}")
        self._pods = self.cluster.pods()
        self._refuse_doubling(claim)
        retry_while_room_is_held(lambda: self._prepare(claim))
        self._warn_consumers(claim)
        return claim

    def unprepare(self, uid: str) -> None:
        with self.lock:
            host = self.open_host()
            for entry, content in booking.slices_of(uid, host.registry.all_entries()):
                self.events.note_slice(host, entry, content)
            self._withdraw(uid)
            booking.end_slices(host, uid)
            self.store.remove(uid)  # last, so that a kill on the way leaves no slice that nobody would end

    def repair(self) -> None:
        """Makes again the slices and specs that a reboot took, or that name GPUs as they no longer are."""
        with self.lock:
            host = self.open_host()
            live = host.registry.live_entries()
            earlier, self._failures = self._failures, {}
            for uid, stored in self.store.by_uid.items():
                try:
                    if stored.claim.results and not self._is_sound(stored.claim, host, live):
                        self._bring_up(stored)
                except (VgpuError, OSError) as error:
                    if booking.current_slice(stored.claim, host, live) is None:
                        self._withdraw(uid)
                    self._failures[uid] = message = f"cannot restore claim {stored.claim}: {error}"
                    if earlier.get(uid) != message:
                        _log.warning("%s", message)
                    self._warn(stored.claim, events.SLICE_REFUSED, message)

    def follow_pods(self) -> None:
        """More pods may join a claim, and its first may leave, with no call from the kubelet."""
        host = self.open_host()
        # Read first, so that the pods are no older than these slices.
        inherited = claims.of_pods(host.registry.live_entries())
        if not self.store.by_uid and not inherited:
            return
        self._pods = self.cluster.pods()
        with self.lock:
            booking.end_inherited_slices(host, inherited, self._pods)
            live = host.registry.live_entries()
            for uid, (claim, _) in self.store.by_uid.items():
                labels = consumers.owner_labels(claim, self._pods)
                if any(not labels.items() <= one.labels.items() for _, one in booking.slices_of(uid, live)):
                    booking.relabel(host, uid, labels)
        for claim, _ in self.store.by_uid.values():
            self._warn_consumers(claim)

    def follow_claims(self) -> None:
        """A kubelet that has lost its checkpoint never asks to unprepare.

        The claim of a pod that was deleted by force may be allocated again while the kubelet takes it for
        prepared. So it stays in the store for as long as it exists, and its slice follows its allocation.
        """
        self._adopt_orphans()
        for uid, before in self.store.by_uid.items():
            claim = self._fetch(before.claim.namespace, before.claim.name)
            if claim is None or claim.uid != uid:
                self.unprepare(uid)
            elif claim.fingerprint != before.claim.fingerprint or not claim.results:
                with self.lock:
                    if self.store.by_uid.get(uid) is before:
                        self.store.put(claim)  # the next repair does the rest
                        if not claim.results:
                            self._withdraw(uid)
                            booking.end_slices(self.open_host(), uid)

    def _adopt_orphans(self) -> None:
        """Slices outlive the store if someone clears the kubelet's folder, as `kubeadm reset` does."""
        with self.lock:
            for _, content in claims.of_pods(self.open_host().registry.live_entries(), (record.DRA,)):
                if (named := booking.claim_named_by(content)) and named["uid"] not in self.store.by_uid:
                    self.store.put(read_claim({"metadata": named}, self.cluster.node))

    def _fetch(self, namespace: str, name: str) -> Claim | None:
        document = self.cluster.resource_claim(namespace, name)
        return None if document is None else read_claim(document, self.cluster.node)

    def _prepare(self, claim: Claim) -> None:
        with self.lock:
            is_new = claim.uid not in self.store.by_uid
            if is_new and not claim.is_admin:
                host = self.open_host()
                for gpu in booking.gpus_of(claim, host).values():
                    if trouble := self.health.trouble(host, gpu):
                        raise VgpuError(f"{gpu.id} {trouble}", "wait, or create the pod again")
            try:
                self._bring_up(self.store.put(claim))
            except BaseException:
                if is_new:
                    booking.end_slices(self.open_host(), claim.uid)
                    self.store.remove(claim.uid)
                raise

    def _bring_up(self, stored: Stored) -> None:
        claim, host, slice_id = stored.claim, self.open_host(), None
        topology = host.gpus()
        if claim.is_admin:
            gpus = booking.gpus_of(claim, host)
            edits = device_edits(host, list(gpus.values()))
        else:
            labels = consumers.owner_labels(claim, self._pods)
            slice_id, content = booking.ensure_slice(host, claim, self._bounds, labels)
            gpus = {device: one.gpu for device, one in zip(claim.devices, content.allocations, strict=True)}
            edits = container_edits(host, slice_id, content)
            notes = [*booking.terms_for(claim, host, self._bounds).notes]
            if notes := [*notes, *elastic.warnings(host, content, os.geteuid(), host.policy())]:
                self._warn(claim, events.TERMS_NOT_MET, "; ".join(notes))
        specs.write_spec(self._cdi_folder, stored, gpus, edits)
        self._written[claim.uid] = claim.fingerprint, slice_id, topology

    def _is_sound(self, claim: Claim, host: Host, live: Sequence[Entry]) -> bool:
        found = booking.current_slice(claim, host, live)
        slice_id = found[0].id if found and found[1].kind == record.DRA else None
        is_current = self._written.get(claim.uid) == (claim.fingerprint, slice_id, host.gpus())
        return is_current and specs.spec_path(self._cdi_folder, claim.uid).exists()

    def _withdraw(self, uid: str) -> None:
        """Without its spec, a claim's containers cannot start."""
        specs.spec_path(self._cdi_folder, uid).unlink(missing_ok=True)
        self._written.pop(uid, None)

    def _refuse_doubling(self, claim: Claim) -> None:
        """Only if no pod could use the claim. Else the spec's guard stops those that are at fault."""

        @functools.cache
        def is_ours(name: str) -> bool:
            other = claim if name == claim.name else self._fetch(claim.namespace, name)
            return other is not None and bool(other.results)

        users = (containers for _, containers in consumers.consumers_of(claim, self._pods))
        mistakes = [consumers.doubling_mistake(containers, is_ours) for containers in users]
        if mistakes and all(mistakes):
            raise VgpuError(str(mistakes[0]))

    def _warn_consumers(self, claim: Claim) -> None:
        stored = (other for other, _ in self.store.by_uid.values())
        ours = {other.name for other in stored if other.namespace == claim.namespace and other.results}
        for pod, containers in consumers.consumers_of(claim, self._pods):
            if mistake := consumers.doubling_mistake(containers, ours.__contains__):
                subject = events.Subject(pod.namespace, pod.name, pod.uid)
                self.events.warn(subject, events.SLICE_REFUSED, mistake)
        if any(result.consumed is None and not result.is_admin for result in claim.results):
            message = f"claim {claim.name} has whole GPUs, whatever it asked for ({GATE_FIX})"
            self._warn(claim, NOT_SHARED, message)

    def _warn(self, claim: Claim, reason: str, message: str) -> None:
        for subject in consumers.subjects_of(claim, self._pods):
            self.events.warn(subject, reason, message)

    def _subjects_of(self, content: Record) -> Iterable[events.Subject]:
        stored = self.store.by_uid.get(content.labels.get(booking.CLAIM_UID, ""))
        return consumers.subjects_of(stored.claim, self._pods) if stored else ()
