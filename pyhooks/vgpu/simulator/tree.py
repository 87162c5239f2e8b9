"""Builds a machine's folder: the topology, then the device nodes and sysfs files that follow from it."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from vgpu.hardware import sysfs
from vgpu.hardware.recording import properties_text, replay, write_files
from vgpu.hardware.topology import Gpu, read_gpus
from vgpu.simulator import layout
from vgpu.simulator.errors import SimulatorError
from vgpu.simulator.presets import AMD_VENDOR_ID, FIRST_RENDER_MINOR, preset_files
from vgpu.simulator.spec import MAX_GPUS, Spec

_DRM_MAJOR = 226
_KFD = "sys/devices/virtual/kfd/kfd"
_CACHE_KIB = (32, 4096)  # by level
_GPU_DATA_CACHE = 9
_NODE_MODE = 0o1666  # with the two sizes, how csrc/sim/devices.c knows a device node
_KFD_NODE_BYTES = 8192
_DRM_NODE_BYTES = 4096  # plus the minor
_LINK_SPEED, _LINK_LANES = "16.0 GT/s PCIe", 16
# The readings are those of csrc/sim/sensors.c, in thousandths of a degree and millionths of a watt.
_HWMON_FILES: dict[str, int | str] = {
    "name": "amdgpu",
    "uevent": "",
    "temp1_label": "edge",
    "temp1_input": 40_000,
    "temp2_label": "junction",
    "temp2_input": 40_000,
    "temp3_label": "mem",
    "temp3_input": 40_000,
    "power1_average": 100_000_000,
    "power1_cap": 300_000_000,
}


def build_machine(spec: Spec, folder: Path) -> None:
    """Fill the empty `folder`. Every link in it is relative, so that it can be renamed and mounted."""
    sysroot = folder / layout.SYSROOT
    if spec.cards:
        write_files(sysroot, preset_files(spec.cards))
    else:
        replay(spec.recording, sysroot)
        shutil.rmtree(sysroot / sysfs.RENDER_NODES)
    gpus = complete_topology(sysroot)
    minors = range(FIRST_RENDER_MINOR, FIRST_RENDER_MINOR + MAX_GPUS)
    if any(gpu.render_minor not in minors for gpu in gpus):
        raise SimulatorError(
            f"cannot simulate {spec.text}: a drm_render_minor is not from {minors[0]} to {minors[-1]}"
        )
    nodes = {"dev/kfd": _KFD_NODE_BYTES}
    write_files(sysroot, {"sys/module/amdgpu/initstate": "live\n"})
    _link(sysroot, "sys/class/kfd/kfd", _KFD)
    cards: dict[str | None, list[Gpu]] = {}
    for gpu in gpus:
        cards.setdefault(gpu.pci_address, []).append(gpu)
    for number, partitions in enumerate(cards.values()):
        _add_card(sysroot, number, partitions)
        nodes |= _add_drm_devices(sysroot, partitions)
    (folder / layout.GPUS).write_bytes(gpu_records(sysroot, gpus))
    if spec.stall_us is not None:
        (folder / layout.CLOCK).write_bytes((spec.stall_us * 1000).to_bytes(8, sys.byteorder))

    shared_folders = [folder / layout.PROCESSES, folder / layout.BUFFERS, sysroot / _KFD / "proc"]
    for path in shared_folders:
        path.mkdir()
    ignore_umask(folder)
    for path in [*shared_folders, *(sysroot / sysfs.PCI_DEVICES).iterdir()]:
        path.chmod(0o777)
    for name, size_bytes in nodes.items():
        _create(sysroot / name, size_bytes, _NODE_MODE)
    _create(folder / layout.BOOKS, 0, 0o666)
    _create(folder / layout.STAMP, 0, 0o666)
    (folder / layout.STAMP).write_bytes(layout.current_stamp())
    folder.chmod(0o1777)


def complete_topology(sysroot: Path) -> list[Gpu]:
    """Adds what the runtime needs of each node, and returns the GPUs."""
    gpus = [_with_address(gpu) for gpu in read_gpus(sysroot)]
    for gpu in gpus:
        node_folder = sysroot / sysfs.TOPOLOGY / "nodes" / str(gpu.node)
        _add_caches(node_folder)
        # KFD has this folder also when it is empty, and the SMI libraries fail without it.
        (node_folder / "p2p_links").mkdir(exist_ok=True)
    return gpus


def gpu_records(sysroot: Path, gpus: Sequence[Gpu]) -> bytes:
    return b"".join(_gpu_record(sysroot, gpu) for gpu in gpus)


def add_partition_devices(sysroot: Path, partitions: Sequence[Gpu]) -> None:
    """For those that a card has for the first time. They stay when it changes to a mode that lacks them."""
    new = [gpu for gpu in partitions if not (sysroot / f"sys/class/drm/renderD{gpu.render_minor}").exists()]
    for name, size_bytes in _add_drm_devices(sysroot, new, has_first=False).items():
        _create(sysroot / name, size_bytes, _NODE_MODE)
    if new:
        ignore_umask(sysroot / "sys/devices/platform")


def _with_address(gpu: Gpu) -> Gpu:
    return gpu if gpu.pci_address else gpu._replace(pci_address=f"ffff:{gpu.index:02x}:00.0")


def _gpu_record(sysroot: Path, gpu: Gpu) -> bytes:
    version = sysfs.read_properties(f"{sysroot}/{sysfs.TOPOLOGY}/nodes/{gpu.node}").get("gfx_target_version")
    numbers = (gpu.gpu_id, gpu.render_minor, version, gpu.device_id, gpu.cus, gpu.xcds)
    return layout.GPU_RECORD.pack(
        *((number or 0) & 0xFFFFFFFF for number in numbers),
        min(gpu.memory_bytes or 0, 1 << 56),
        str(gpu.pci_address).encode()[:14],
        gpu.is_apu,
    )


def _add_caches(node: Path) -> None:
    """ROCm 5 aborts on a GPU that has none."""
    properties = sysfs.read_properties(node) | {"caches_count": len(_CACHE_KIB)}
    files = {"properties": properties_text(properties)}
    for index, size_kib in enumerate(_CACHE_KIB):
        cache = {"level": index + 1, "size": size_kib, "cache_line_size": 128, "type": _GPU_DATA_CACHE}
        files[f"caches/{index}/properties"] = properties_text(
            {"processor_id_low": properties.get("simd_id_base", 0), **cache}
        )
    write_files(node, files)


def _add_card(sysroot: Path, number: int, partitions: Sequence[Gpu]) -> None:
    gpu = partitions[0]
    folder = f"{sysfs.PCI_DEVICES}/{gpu.pci_address}"
    total_bytes = sum(partition.memory_bytes or 0 for partition in partitions)
    device_id = gpu.device_id or 0
    files = {
        "vendor": f"0x{AMD_VENDOR_ID:04x}",
        "device": f"0x{device_id:04x}",
        "subsystem_vendor": f"0x{AMD_VENDOR_ID:04x}",
        "subsystem_device": f"0x{device_id:04x}",
        "class": "0x030000" if gpu.cus_per_wgp > 1 else "0x120000",
        "revision": "0x00",
        "numa_node": gpu.numa_node if gpu.numa_node is not None else -1,
        "uevent": f"DRIVER=amdgpu\nPCI_SLOT_NAME={gpu.pci_address}",
        "unique_id": f"{gpu.unique_id:016x}",
        "mem_info_vram_total": total_bytes,
        "mem_info_vram_used": 0,
        "mem_info_vis_vram_total": total_bytes,
        "mem_info_vis_vram_used": 0,
        "mem_info_gtt_total": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2,
        "mem_info_gtt_used": 0,
        "gpu_busy_percent": 0,
        "gpu_metrics": "",
        "max_link_speed": _LINK_SPEED,
        "max_link_width": _LINK_LANES,
        "current_link_speed": _LINK_SPEED,
        "current_link_width": _LINK_LANES,
    }
    files |= {f"hwmon/hwmon{number}/{name}": value for name, value in _HWMON_FILES.items()}
    if gpu.model:
        files["product_name"] = gpu.model.product
    write_files(sysroot / folder, {n: f"{files[n]}\n" for n in files if not (sysroot / folder / n).exists()})
    _link(sysroot, f"{folder}/subsystem", "sys/bus/pci")
    _link(sysroot, f"{folder}/hwmon/hwmon{number}/subsystem", "sys/class/hwmon")
    _link(sysroot, f"sys/class/hwmon/hwmon{number}", f"{folder}/hwmon/hwmon{number}")
    _link(sysroot, f"{folder}/driver", "sys/bus/pci/drivers/amdgpu")
    _link(sysroot, f"sys/bus/pci/drivers/amdgpu/{gpu.pci_address}", folder)


def _add_drm_devices(sysroot: Path, partitions: Sequence[Gpu], has_first: bool = True) -> dict[str, int]:
    """Returns the sizes of their nodes by path. As in the kernel, later partitions are platform devices."""
    nodes = {}
    for gpu in partitions:
        render_minor = gpu.render_minor or 0
        card_minor = render_minor - FIRST_RENDER_MINOR
        is_first = has_first and gpu is partitions[0]
        device = (
            f"{sysfs.PCI_DEVICES}/{gpu.pci_address}"
            if is_first
            else f"sys/devices/platform/amdgpu_xcp_{card_minor}"
        )
        for kind, name, minor in (
            ("card", f"card{card_minor}", card_minor),
            ("render", f"renderD{render_minor}", render_minor),
        ):
            folder = f"{device}/drm/{name}"
            uevent = f"MAJOR={_DRM_MAJOR}\nMINOR={minor}\nDEVNAME=dri/{name}\n"
            write_files(sysroot / folder, {"dev": f"{_DRM_MAJOR}:{minor}\n", "uevent": uevent})
            _link(sysroot, f"{folder}/device", device)
            _link(sysroot, f"sys/class/drm/{name}", folder)
            _link(sysroot, f"sys/dev/char/{_DRM_MAJOR}:{minor}", folder)
            node = f"{sysfs.RENDER_NODES}/{name}"
            nodes[node] = _DRM_NODE_BYTES + minor
            if is_first:
                _link(sysroot, f"{sysfs.RENDER_NODES}/by-path/pci-{gpu.pci_address}-{kind}", node)
    return nodes


def _link(sysroot: Path, name: str, target: str) -> None:
    """The link goes by the target's parent, because libdrm reads the last part as the target's name."""
    link, destination = sysroot / name, sysroot / target
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(f"{os.path.relpath(destination.parent, link.parent)}/{destination.name}")


def _create(path: Path, size_bytes: int, mode: int) -> None:
    with path.open("xb") as file:
        file.truncate(size_bytes)
    path.chmod(mode)


def ignore_umask(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        os.chmod(parent, 0o755)
        for name in names:
            if not os.path.islink(path := f"{parent}/{name}"):
                os.chmod(path, 0o644)
