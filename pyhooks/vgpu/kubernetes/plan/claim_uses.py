"""Which claim each container of a manifest's pod uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from vgpu.base.text import did_you_mean, list_names
from vgpu.kubernetes.documents import ManifestError
from vgpu.kubernetes.plan.claim_specs import ClaimSpec
from vgpu.kubernetes.plan.kinds import table_at, tables_in
from vgpu.request.values import show

_REFERENCES = {"resourceClaimName": "ResourceClaim", "resourceClaimTemplateName": "ResourceClaimTemplate"}


class Use(NamedTuple):
    alias: str  # the pod's name for the claim
    spec: ClaimSpec
    requests: frozenset[str] = frozenset()  # those whose GPUs the container sees; none is all


class PodClaims:
    """A pod's `resourceClaims`. `known` has the files' claims, as KIND/NAME or KIND/NAMESPACE/NAME."""

    def __init__(self, pod: dict[str, Any], namespace: str, known: Mapping[str, ClaimSpec]) -> None:
        self.specs: dict[str, ClaimSpec | None] = {}
        """By alias. None if the files do not have it."""
        self.missing: list[str] = []
        for entry in tables_in(pod.get("resourceClaims")):
            keys = [key for key in _REFERENCES if entry.get(key)]
            if len(keys) != 1:
                problem = (
                    f"its resource claim {show(entry.get('name'))} needs either {' or '.join(_REFERENCES)}"
                )
                raise ManifestError(problem, "give one")
            kind, name = _REFERENCES[keys[0]], entry[keys[0]]
            # An object with no namespace goes to the one that kubectl is given.
            names = [f"{kind}/{namespace or 'default'}/{name}", f"{kind}/{name}"]
            if not namespace:
                names += [one for one in known if one.split("/")[::2] == [kind, name]]
            spec = self.specs[str(entry.get("name"))] = next(filter(None, map(known.get, names)), None)
            self.missing += [] if spec else [f"{kind}/{name}"]

    def use_of(self, container: dict[str, Any]) -> Use | None:
        """None if it uses no claim for GPUs."""
        listed = table_at(container, "resources").get("claims") or []
        if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
            raise ManifestError("resources.claims must be a list of claims", "start each with '- name:'")
        ours: dict[str, Use] = {}
        for entry in listed:
            if (alias := str(entry.get("name"))) not in self.specs:
                hint = did_you_mean(alias, self.specs) or "add it there"
                raise ManifestError(f"claim {show(alias)} is not in the pod's resourceClaims", hint)
            if (spec := self.specs[alias]) is None or not spec.wants_gpu:
                continue
            if spec.mistake:
                raise ManifestError(spec.mistake)
            if entry.get("request") and str(entry["request"]) not in spec.request_names:
                problem = f"{spec.name} has no request {show(entry['request'])}"
                raise ManifestError(problem, f"choose from {list_names(spec.request_names)}")
            names = {choices[0].name.partition("/")[0] for choices in spec.requests}
            if named := names & {str(entry["request"])} if entry.get("request") else names:
                key = alias if spec.is_template else spec.name
                ours[key] = Use(
                    alias, spec, frozenset(named) | (ours[key].requests if key in ours else set())
                )
        if len(ours) > 1:
            problem = f"it names the claims {' and '.join(use.alias for use in ours.values())}"
            raise ManifestError(
                f"{problem}, but can be in only one slice", "put all its requests in one claim"
            )
        return next(iter(ours.values()), None)
