"""Switches a simulated card's compute mode, by the rules of amdgpu and KFD."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vgpu.hardware import sysfs
from vgpu.hardware.partitions import MODE_FILE, available_modes
from vgpu.hardware.recording import write_files
from vgpu.simulator import driver, layout, tree
from vgpu.simulator.presets import FIRST_RENDER_MINOR, card_address, each_card, preset_files
from vgpu.simulator.spec import MAX_GPUS, Cards, parse_spec

if TYPE_CHECKING:
    from vgpu.simulator.machine import Machine


def switch(machine: Machine, address: str, mode: str) -> None:
    """KFD removes the card's nodes, closes the gap, and adds the new ones after those of all other cards."""
    sysroot, mode = machine.sysroot, mode.strip().upper()
    if not (available := available_modes(sysroot, address)):
        raise _error(errno.EACCES)
    if mode not in available:
        raise _error(errno.EINVAL)
    present = sysfs.read_text(sysroot / sysfs.PCI_DEVICES / address / MODE_FILE)
    if present is None:  # it is being reset
        raise _error(errno.EPERM)
    if mode == present:
        return
    if not os.access(sysroot / sysfs.TOPOLOGY, os.W_OK):  # the machine's maker stands in for root
        raise _error(errno.EACCES)
    groups = parse_spec(machine.spec).cards
    with _kfd_locked(machine), tempfile.TemporaryDirectory(prefix=".draft-", dir=machine.folder) as draft:
        modes = _modes_after(each_card(groups), machine.card_addresses(), address, mode)
        _replace_nodes(machine, Path(draft), groups, modes, address)


def _modes_after(
    cards: Sequence[Cards], node_addresses: Sequence[str], address: str, mode: str
) -> dict[int, str | None]:
    """By card, in KFD's new order. The other cards' modes follow from their numbers of nodes."""
    numbers = {card_address(number): number for number in range(len(cards))}
    modes: dict[int, str | None] = {}
    for other, count in Counter(one for one in node_addresses if one != address).items():
        model = cards[numbers[other]].model
        fitting = (name for name, xcds in model.xcds_per_partition.items() if xcds * count == model.xcds)
        modes[numbers[other]] = next(fitting, None)
    return modes | {numbers[address]: mode}


def _replace_nodes(
    machine: Machine, draft: Path, groups: Sequence[Cards], modes: Mapping[int, str | None], address: str
) -> None:
    write_files(draft, preset_files(groups, modes))
    gpus = tree.complete_topology(draft)
    if any((gpu.render_minor or 0) >= FIRST_RENDER_MINOR + MAX_GPUS for gpu in gpus):
        raise _error(errno.EIO)  # the machine has run out of render nodes
    generation = sysfs.read_generation(machine.sysroot) or 0
    write_files(draft, {sysfs.GENERATION: f"{generation + 1}\n"})
    (draft / layout.GPUS).write_bytes(tree.gpu_records(draft, gpus))
    tree.ignore_umask(draft)
    # The books count by a GPU's place in the list, which is about to change.
    if error := driver.call(machine.folder, "reset", False):
        raise _error(error)
    tree.add_partition_devices(machine.sysroot, [gpu for gpu in gpus if gpu.pci_address == address])
    nodes = f"{sysfs.TOPOLOGY}/nodes"
    (machine.sysroot / nodes).rename(draft / "old")
    for name in (f"{sysfs.PCI_DEVICES}/{address}/{MODE_FILE}", nodes, sysfs.GENERATION):
        (draft / name).replace(machine.sysroot / name)
    (draft / layout.GPUS).replace(machine.folder / layout.GPUS)
    driver.call(machine.folder, "note_switch")


@contextlib.contextmanager
def _kfd_locked(machine: Machine) -> Iterator[None]:
    lock = machine.folder / layout.KFD_LOCK
    try:
        lock.touch(exist_ok=False)
    except FileExistsError:
        raise _error(errno.EBUSY) from None
    try:
        if machine.books().processes:
            raise _error(errno.EBUSY)
        yield
    finally:
        lock.unlink(missing_ok=True)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
