"""The node's ResourceSlice, which tells the scheduler what there is to allocate."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from vgpu.errors import VgpuError
from vgpu.kubernetes.cluster import ApiError, Cluster
from vgpu.kubernetes.dra.devices import DRIVER
from vgpu.kubernetes.dra.offers import Offer, emptiest_first

_log = logging.getLogger(__name__)

GATE_FIX = "switch on the feature gate DRAConsumableCapacity in the control plane and the kubelets"
TURN_SECONDS = 30.0
_LONGEST_STEM = 40


class Publisher:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._is_shared = True
        """False once the API server has dropped the sharing fields."""
        self._written: tuple[str, list[dict[str, Any]]] | None = None
        """The object's version after the last write, and the devices that were sent."""

    def publish(self, offers: Sequence[Offer]) -> None:
        """Writes if the offers or the object have changed. A kubelet deletes it whenever it starts."""
        own = self._find_own()
        if own is None and not offers:
            return
        if self._cluster.version().startswith("v1.34."):
            offers = emptiest_first(offers, int(time.monotonic() // TURN_SECONDS))
        was_shared = self._is_shared
        own = self._write(own, offers)
        if self._is_shared != was_shared:
            self._write(own, offers)

    def _find_own(self) -> dict[str, Any] | None:
        try:
            existing = self._cluster.resource_slices(DRIVER)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                problem = "the API server does not have resource.k8s.io/v1"
                raise VgpuError(problem, "use Kubernetes 1.34 or later, or vgpu device-plugin") from error
            raise
        own = next((one for one in existing if one["spec"]["pool"]["name"] == self._cluster.node), None)
        # Another driver of this name may have left some, and the scheduler would count those too.
        for other in (one for one in existing if one is not own):
            self._cluster.delete_resource_slice(other["metadata"]["name"])
        return own

    def _write(self, own: dict[str, Any] | None, offers: Sequence[Offer]) -> dict[str, Any]:
        # Without sharing, a claim takes all of a GPU.
        listed = [offer.device for offer in offers if self._is_shared or offer.is_whole]
        is_current = own is not None and self._written == (own["metadata"]["resourceVersion"], listed)
        # Only a write shows whether the gate has been switched on meanwhile.
        if own and is_current and self._is_shared:
            return own
        node, generation = self._cluster.node, own["spec"]["pool"]["generation"] if own else 0
        pool = {"name": node, "generation": generation + (not is_current), "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": node, "pool": pool, "devices": listed}
        metadata = own["metadata"] if own else self._new_metadata()
        kept = self._cluster.write_resource_slice({"metadata": metadata, "spec": spec})
        self._written = kept["metadata"]["resourceVersion"], listed
        if listed:
            self._note_sharing(bool(kept["spec"]["devices"][0].get("allowMultipleAllocations")))
        return kept

    def _new_metadata(self) -> dict[str, Any]:
        node = self._cluster.node
        owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": self._cluster.node_uid()}
        return {
            "generateName": f"{node[:_LONGEST_STEM].rstrip('.-')}-{DRIVER}-",
            "ownerReferences": [owner | {"controller": True}],
        }

    def _note_sharing(self, is_shared: bool) -> None:
        if is_shared and not self._is_shared:
            _log.info("the API server now allows claims to share a GPU")
        elif self._is_shared and not is_shared:
            _log.warning("the API server drops the sharing fields, so claims get whole GPUs (%s)", GATE_FIX)
        self._is_shared = is_shared
