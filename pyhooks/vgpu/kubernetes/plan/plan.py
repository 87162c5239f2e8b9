"""Place the workloads of manifests on a machine, on paper."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from vgpu.errors import NoRoomError, VgpuError
from vgpu.hardware.topology import Gpu
from vgpu.kubernetes.plan.claim_allocator import Allocator, Grants
from vgpu.kubernetes.plan.claim_uses import Use
from vgpu.kubernetes.plan.manifests import MAX_CONTAINERS, Workload
from vgpu.kubernetes.plan.slots import Stock, Taken
from vgpu.kubernetes.pods import Container, Slots
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.place import place
from vgpu.placement.policy import Policy
from vgpu.placement.room import Bound


class Outcome(NamedTuple):
    """What becomes of one container. Replicas that fail alike share one outcome."""

    workload: Workload
    replicas: range  # counted from 1
    container: Container
    status: str  # "placed", "no-room", "mistake", or "blocked" by another container of its pod
    allocations: Sequence[Allocation] = ()
    problem: str | None = None
    notes: Sequence[str] = ()

    @property
    def name(self) -> str:
        first, last = self.replicas[0], self.replicas[-1]
        which = f"#{first}" if first == last else f"#{first}-{last}"
        return f"{self.workload.name}{which if self.workload.replicas > 1 else ''}/{self.container.name}"


class Plan(NamedTuple):
    outcomes: list[Outcome]
    bookings: list[Booking]  # the machine's own, then the planned ones
    taken_slots: Taken
    grants: Grants  # of the claims that are allocated


def make_plan(
    workloads: Sequence[Workload],
    gpus: Sequence[Gpu],
    bookings: Sequence[Booking],
    policy: Policy,
    stock: Stock | None = None,
    allocator: Allocator | None = None,
) -> Plan:
    """Take the pods in order. A pod gets all that it asks for, or nothing."""
    plan = Plan([], list(bookings), [], {})
    stock, allocator = stock or Stock(gpus, policy), allocator or Allocator(gpus, policy)
    for workload in workloads:
        for replica in range(1, workload.replicas + 1):
            if len(plan.outcomes) >= MAX_CONTAINERS:
                raise VgpuError(f"the plan has more than {MAX_CONTAINERS} containers", "plan fewer at a time")
            outcomes = _place_pod(workload, replica, gpus, plan, policy, stock, allocator)
            if all(outcome.allocations for outcome in outcomes):
                plan.outcomes.extend(outcomes)
                continue
            remaining = range(replica, workload.replicas + 1)
            plan.outcomes.extend(outcome._replace(replicas=remaining) for outcome in outcomes)
            break
    return plan


def _place_pod(
    workload: Workload,
    replica: int,
    gpus: Sequence[Gpu],
    plan: Plan,
    policy: Policy,
    stock: Stock,
    allocator: Allocator,
) -> list[Outcome]:
    """Add the pod's bookings to `plan` if it fits."""
    outcomes = [
        Outcome(
            workload,
            range(replica, replica + 1),
            container,
            "mistake" if container.mistake else "blocked",
            (),
            container.mistake,
        )
        for container in workload.containers
    ]
    selected = {gpu.id: Bound("the pod's GPU selection") for gpu in gpus if workload.accepts(gpu)}
    bounds = selected if len(selected) < len(gpus) else None
    if not any(container.mistake for container in workload.containers):
        bookings, taken, placed = list(plan.bookings), list(plan.taken_slots), list(outcomes)
        grants, pod = dict(plan.grants), f"planned pod {len(plan.outcomes)}"
        for position in sorted(range(len(outcomes)), key=lambda i: outcomes[i].container.is_booked_last):
            outcome = outcomes[position]
            request, turn = outcome.container.request, outcome.container.turn(pod)
            try:
                if request is None:
                    use = workload.uses[outcome.container.name]
                    placed[position] = _place_claim(outcome, use, pod, allocator, bookings, grants)
                    continue
                if isinstance(request, Slots):
                    allocations = stock.take(request, bookings, taken, turn)
                else:
                    allocations = place(request, gpus, bookings, policy, bounds=bounds, turn=turn)
            except NoRoomError as error:
                outcomes[position] = outcome._replace(status="no-room", problem=error.problem)
                break
            except VgpuError as error:
                outcomes[position] = outcome._replace(status="mistake", problem=str(error))
                break
            placed[position] = outcome._replace(status="placed", allocations=allocations)
            bookings += [Booking(outcome.name, allocation, turn=turn) for allocation in allocations]
        else:
            plan.bookings[:], plan.taken_slots[:] = bookings, taken
            plan.grants.update(grants)
            return placed
    blocked = "another container of its pod cannot start"
    return [outcome._replace(problem=outcome.problem or blocked) for outcome in outcomes]


def _place_claim(
    outcome: Outcome, use: Use, pod: str, allocator: Allocator, bookings: list[Booking], grants: Grants
) -> Outcome:
    """Adds to `bookings` and `grants`, unless the claim is allocated already."""
    key, notes = (pod, use.alias) if use.spec.is_template else use.spec.name, []
    if key in grants:
        notes.append(f"it shares this slice with {grants[key].first_user}")
    else:
        grants[key] = allocator.allocate(use.spec, outcome.name, bookings, grants)
        owner = outcome.name if use.spec.is_template else use.spec.name
        bookings += [Booking(owner, allocation) for allocation in grants[key].allocations]
    return outcome._replace(status="placed", allocations=grants[key].seen_through(use.requests), notes=notes)
