"""Whether a limit and a mask are live, judged by what HIP and the driver do.

Variables show only what was asked for. HIP runs in a child process, so that the simulator can be
preloaded into it and a crash can be reported.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Literal, NamedTuple

import vgpu_shim
from vgpu.base.units import MIB, format_cu_list, format_size, mask_of
from vgpu.diagnosis.hip import SMALLEST_BLOCK_BYTES, Hip
from vgpu.errors import VgpuError
from vgpu.hardware.readings import card_used_bytes
from vgpu.hardware.topology import Gpu
from vgpu.host import open_host
from vgpu.slices.host import Host

Verdict = Literal["live", "absent", "unproven"]

_TIMEOUT_SECONDS = 300
_MARKER = "vgpu-findings:"
# With less than this free the card counts as full: the driver keeps some memory that sysfs calls free.
_CARD_IS_FULL_BYTES = 128 * MIB


class Finding(NamedTuple):
    """One HIP device. `card_*` come from the driver's topology, and are None where it lacks the card."""

    device: int
    name: str
    pci_address: str
    total_bytes: int
    free_bytes: int
    cus: int
    card_bytes: int | None
    card_cus: int | None
    allocated_bytes: int | None
    """None if the probe did not try to fill the device."""
    refused: bool
    limit: Verdict
    limit_evidence: str
    mask: Verdict
    mask_evidence: str


def probe(environment: Mapping[str, str], fill_unlimited: bool = False) -> list[Finding]:
    """Runs `observe_all` in a child process with this environment."""
    # -c would put the working directory on the module path.
    start = (
        "import sys; sys.path[:] = sys.argv[2:]; from vgpu.diagnosis.probe import observe_all; observe_all()"
    )
    command = [sys.executable, "-c", start, "fill" if fill_unlimited else "", *sys.path]
    try:
        done = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise VgpuError(f"HIP did not answer in {_TIMEOUT_SECONDS} seconds", "see dmesg") from None
    if done.returncode != 0:
        ending = f"signal {-done.returncode}" if done.returncode < 0 else f"status {done.returncode}"
        raise VgpuError("; ".join(done.stderr.splitlines()[-3:]) or f"the HIP client ended with {ending}")
    # The runtime may print to stdout too, so the findings follow a marker.
    answer = done.stdout.partition(_MARKER)[2].partition("\n")[0]
    return [Finding(*fields) for fields in json.loads(answer)]


def broken_promises(
    findings: list[Finding], environ: Mapping[str, str], may_have_all_cus: bool = False
) -> list[str]:
    """The limits and masks that variables ask for, and that no device has."""
    broken = []
    try:
        promised_bytes = vgpu_shim.parse_size(environ.get("HIP_DEVICE_MEMORY_LIMIT", ""))
    except vgpu_shim.ParseError:
        promised_bytes = 0
    if promised_bytes is not None and all(
        finding.limit == "absent" and promised_bytes < (finding.card_bytes or finding.total_bytes)
        for finding in findings
    ):
        broken.append("HIP_DEVICE_MEMORY_LIMIT is set, but nothing enforces it")
    is_unmasked = all(finding.mask == "absent" for finding in findings)
    if environ.get("HSA_CU_MASK") and is_unmasked and not may_have_all_cus:
        broken.append("HSA_CU_MASK is set, but it masks nothing")
    return broken


def slice_may_have_all_cus(host: Host) -> bool:
    """HSA_CU_MASK keeps its first value through a resize or a loan."""
    inode = host.outer_limits().grant_inode
    own = (entry for entry in host.registry.all_entries() if inode and entry.grant_inode == inode)
    return any(all(max(one.cus, one.max_cus) == one.gpu.cus for one in entry.allocations) for entry in own)


def observe_all() -> None:
    """The child process. It exits normally, so that the runtime's exit handlers are tested too."""
    try:
        host = open_host()
        hip = Hip(host.runtime().hip_library)
        findings = [_observe(host, hip, device, bool(sys.argv[1])) for device in range(hip.device_count())]
    except VgpuError as error:
        sys.exit(str(error))
    print(_MARKER, json.dumps(findings))


def _observe(host: Host, hip: Hip, device: int, fill_unlimited: bool) -> Finding:
    hip.select(device)
    address = hip.pci_address()
    # The partitions of a card are alike, and differ in the PCI function at most.
    card = next((gpu for gpu in host.gpus() if (gpu.pci_address or "")[:-1] == address[:-1]), None)
    earlier_queues = _queue_masks(host)
    hip.start_stream()
    free_bytes, total_bytes = hip.free_and_total_bytes()
    if hip.allocate(SMALLEST_BLOCK_BYTES):
        hip.check_copy()
        hip.free_all()

    card_bytes = card.memory_bytes if card else None
    # Filling a card that has no limit would starve its other users.
    seems_limited = card_bytes is not None and total_bytes < card_bytes and host.environ.get("LD_AUDIT")
    allocated_bytes, refused = hip.fill(total_bytes) if seems_limited or fill_unlimited else (None, False)
    limit = _judge_limit(total_bytes, allocated_bytes, card_bytes, _card_free_bytes(host, card))
    if total_bytes < (allocated_bytes or 0) <= (grown_bytes := hip.free_and_total_bytes()[1]):
        limit = (
            "live",
            f"it passed HIP's total only by a loan, which raised that to {format_size(grown_bytes)}",
        )
    hip.free_all()

    cus = hip.processor_count() * (card.cus_per_wgp if card else 1)
    cus = min(cus, card.cus) if card else cus
    mask = _judge_mask(host, card, cus, _queue_masks(host)[len(earlier_queues) :])
    seen = (device, hip.name(), address, total_bytes, free_bytes, cus, card_bytes, card.cus if card else None)
    return Finding(*seen, allocated_bytes, refused, *limit, *mask)


def _judge_limit(
    total_bytes: int, allocated_bytes: int | None, card_bytes: int | None, card_free_bytes: int | None
) -> tuple[Verdict, str]:
    if total_bytes == card_bytes:
        return "absent", "the program sees the whole card"
    if card_bytes is None:
        return "unproven", "the driver's topology does not give the card's size"
    if allocated_bytes is None:
        return "unproven", "HIP's total is not the card's, but only filling it would show a limit"
    if allocated_bytes > total_bytes:
        return "absent", "more than the total could be allocated"
    if card_free_bytes is None:
        return "live", "refused at HIP's total, which is not the card's"
    if card_free_bytes < _CARD_IS_FULL_BYTES:
        return "unproven", "the card itself was full"
    return "live", f"refused while the card had {format_size(card_free_bytes)} free"


def _judge_mask(host: Host, card: Gpu | None, cus: int, queue_masks: list[int | None]) -> tuple[Verdict, str]:
    if card is None:
        return "unproven", "the driver's topology does not list the card"
    if queue_masks:
        reached = 0
        for cu_mask in queue_masks:
            reached |= cu_mask or card.all_cus_mask
        if reached & card.all_cus_mask == card.all_cus_mask:
            return "absent", "the driver lets its queues use every CU"
        return "live", f"the driver holds every queue to CUs {format_cu_list(reached)}"
    # A real driver does not show a queue's mask.
    if cus < card.cus:
        return "live", "HIP counts only the granted CUs; no kernel was run to measure them"
    if host.environ.get("HSA_CU_MASK"):
        return "unproven", "HIP counts every CU, and ROCr does not say whether it took HSA_CU_MASK"
    return "absent", "HIP counts every CU"


def _queue_masks(host: Host) -> list[int | None]:
    """Of this process's compute queues, oldest first, from a simulated driver's books."""
    queues = host.machine.books().compute_queues if host.machine else []
    return [mask_of(queue.mask) if queue.mask else None for queue in queues if queue.pid == os.getpid()]


def _card_free_bytes(host: Host, card: Gpu | None) -> int | None:
    if card is None or card.memory_bytes is None:
        return None
    used_bytes = card_used_bytes(host.usage_root(), card)
    return None if used_bytes is None else card.memory_bytes - used_bytes
