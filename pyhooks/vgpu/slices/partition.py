"""Switching the compute mode of a card that no slice and no process holds."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Sequence
from typing import NamedTuple

from vgpu.base.users import owner_name
from vgpu.errors import VgpuError
from vgpu.hardware import partitions, pids
from vgpu.hardware.readings import KfdProcesses
from vgpu.hardware.topology import Gpu
from vgpu.registry.entry import Entry, full_name
from vgpu.slices.host import Host

# KFD counts a process until it has freed its memory, some time after its exit.
TEARDOWN_SECONDS = 5.0
_RETRY_SECONDS = 0.25
_HOLDERS_NAMED = 10
_ADVICE = {
    errno.EACCES: "run it as root",
    errno.EROFS: "run it on the host, where /sys can be written",
    errno.EPERM: "a reset may be under way; see vgpu doctor",
    errno.EINVAL: "the mode must suit the card's memory mode, which amd-smi sets",
}


class Switch(NamedTuple):
    pci_address: str
    mode: str
    before: list[Gpu]
    after: list[Gpu]
    """Both are all of the machine's GPUs, since a switch renumbers those of other cards too."""


def switch(host: Host, selector: str, mode_text: str) -> Switch:
    """`selector` names the card or one of its partitions. A card that is in that mode is left alone."""
    mode = _parse_mode(mode_text)
    host.require_gpus()
    # Under the registry's lock, so that nothing is booked on the nodes that are about to go.
    with host.transaction() as change:
        before = host.gpus()
        card = _find_card(before, selector)
        address = card[0].pci_address or ""
        if card[0].compute_partition == mode:
            return Switch(address, mode, before, before)
        failure = f"cannot switch the {card[0].title} at {address} to {mode}"
        if mode not in (available := partitions.available_modes(host.sysroot, address)):
            if available:
                raise VgpuError(f"{failure}: it has no such mode", f"choose from {', '.join(available)}")
            raise VgpuError(f"{failure}: its driver offers no modes", "vgpu-run --cores divides any card")
        if slices := _slices_on(card, change.live):
            holders = _listed([*slices, *_processes_on(host, card)])
            raise VgpuError(f"{failure}: it is held by {holders}", "see vgpu kill and vgpu remove")
        _write_when_idle(host, card, mode, failure)
        after = host.current_gpus()
    if not any(gpu.pci_address == address and gpu.xcds != card[0].xcds for gpu in after):
        raise VgpuError(f"{failure}: KFD shows no new GPUs for it", "see sudo dmesg")
    return Switch(address, mode, before, after)


def _parse_mode(text: str) -> str:
    mode = text.strip().upper()
    if mode.startswith("NPS"):
        raise VgpuError(
            f"{text[:40]!r} is a memory mode, which takes a reload of amdgpu", "set it with amd-smi"
        )
    if mode not in partitions.MODES:
        raise VgpuError(f"{text[:40]!r} is no compute mode", f"choose from {', '.join(partitions.MODES)}")
    return mode


def _find_card(gpus: Sequence[Gpu], selector: str) -> list[Gpu]:
    addresses = {gpu.pci_address for gpu in gpus if gpu.is_among(frozenset({selector.strip().lower()}))}
    if len(addresses) != 1:
        raise VgpuError(
            f"there is no GPU {selector[:80]!r}", "give an index, an id or a PCI address from vgpu devices"
        )
    return [gpu for gpu in gpus if gpu.pci_address in addresses]


def _write_when_idle(host: Host, card: Sequence[Gpu], mode: str, failure: str) -> None:
    """The kernel decides whether a process is in the way, since its rule depends on its version."""
    address, deadline = card[0].pci_address or "", time.monotonic() + TEARDOWN_SECONDS
    while True:
        try:
            if host.machine is None:
                return partitions.write_mode(host.sysroot, address, mode)
            return host.machine.switch_partition(host.machine.card_addresses().index(address), mode)
        except OSError as error:
            if error.errno != errno.EBUSY:
                advice = _ADVICE.get(error.errno or 0, "see sudo dmesg")
                raise VgpuError(f"{failure}: {error.strerror}", advice) from error
        is_last_try = time.monotonic() >= deadline
        # Older kernels count even a process that may not use this card.
        if holders := _processes_on(host, card) or (is_last_try and _processes_on(host, None)):
            raise VgpuError(
                f"{failure}: /dev/kfd is open in {_listed(holders)}",
                "end them, also if they work on other GPUs",
            )
        if is_last_try:
            raise VgpuError(
                f"{failure}: the driver is busy with a reset, a switch or a process that has ended",
                "try again, or see vgpu doctor",
            )
        time.sleep(_RETRY_SECONDS)


def _slices_on(card: Sequence[Gpu], live: Sequence[Entry]) -> list[str]:
    """Also those with no process now: their guarantee would end with the nodes."""
    names = {gpu.id for gpu in card}
    return [
        f"slice {full_name(entry.name, entry.uid)}{_pod_of(entry)}"
        for entry in live
        if entry.parent is None and any(one.gpu.id in names for one in entry.allocations)
    ]


def _pod_of(entry: Entry) -> str:
    labels = entry.record.labels if entry.record else {}
    return f" (pod {labels['namespace']}/{labels['pod']})" if {"namespace", "pod"} <= labels.keys() else ""


def _processes_on(host: Host, card: Sequence[Gpu] | None) -> list[str]:
    """Those that have /dev/kfd open and may use the card, or with None any card. Some may be ending."""
    with contextlib.closing(KfdProcesses(host.usage_root())) as kfd:
        found = [
            pid
            for pid in sorted(kfd.inodes)
            if card is None or any(kfd.can_use(pid, gpu.gpu_id or 0) for gpu in card)
        ]
    if host.machine is None and not pids.sees_host_pids():
        return [f"host PID {pid}" for pid in found]
    statuses = {pid: pids.read_status(pid) for pid in found}
    return [
        f"PID {pid} ({status.name}, {owner_name(status.uid)})"
        for pid, status in statuses.items()
        if status and not status.is_exiting
    ]


def _listed(holders: Sequence[str]) -> str:
    more = len(holders) - _HOLDERS_NAMED
    return ", ".join(holders[:_HOLDERS_NAMED]) + (f" and {more} more" if more > 0 else "")
