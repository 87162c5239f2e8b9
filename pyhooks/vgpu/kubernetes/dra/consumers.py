"""The pods and containers that use a claim."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from vgpu.kubernetes import claims
from vgpu.kubernetes.dra.claim import Claim
from vgpu.kubernetes.events import Subject
from vgpu.kubernetes.pods import Container, Pod


def consumers_of(claim: Claim, pods: Iterable[Pod]) -> list[tuple[Pod, list[Container]]]:
    """The pods of this node that have not ended, each with its containers that name the claim."""
    return [
        (pod, users)
        for pod in pods
        if pod.namespace == claim.namespace and not pod.has_ended
        if (users := [container for container in pod.containers if claim.name in container.claims])
    ]


def subjects_of(claim: Claim, pods: Iterable[Pod]) -> list[Subject]:
    """For events. Where containers share the claim, nobody knows which of them it was."""
    found = consumers_of(claim, pods)
    is_alone = sum(len(users) for _, users in found) == 1
    return [
        Subject(pod.namespace, pod.name, pod.uid, users[0].name if is_alone else None) for pod, users in found
    ]


def owner_labels(claim: Claim, pods: Iterable[Pod]) -> dict[str, str]:
    """A slice's series can name only one pod and container, so these are the first of its users."""
    for pod, users in consumers_of(claim, pods):
        first = next((container for container in users if container.role == "app"), users[0])
        return {"pod": pod.name, claims.POD_UID: pod.uid, claims.CONTAINER: first.name}
    return {}


def doubling_mistake(containers: Sequence[Container], is_ours: Callable[[str], bool]) -> str | None:
    """Says so if one of them names two claims for GPUs. `is_ours` takes a claim's name."""
    for container in containers:
        if len(container.claims) > 1 and len(ours := list(filter(is_ours, container.claims))) > 1:
            return (
                f"container {container.name} names the claims {' and '.join(ours)}, but can be in only one"
                " slice (put all its requests in one claim)"
            )
    return None
