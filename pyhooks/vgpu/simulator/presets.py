"""The KFD topology that a machine with some of the catalogue's cards would show."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from vgpu.base.units import MIB
from vgpu.hardware import catalogue, sysfs
from vgpu.hardware.recording import SYSTEM_FILES, node_files
from vgpu.simulator.spec import Cards

AMD_VENDOR_ID = 0x1002
FIRST_RENDER_MINOR = 128

_FIRST_BUS = 0x05
_FIRST_GPU_ID = 20000
_PCIE, _XGMI = 2, 11
_SYSTEM_HEAP, _LARGE_BAR_HEAP = 0, 1
_CDNA_CAPABILITIES, _RDNA_CAPABILITIES = 0x2C77A280, 0x2807A280


class _Node(NamedTuple):
    number: int  # the CPU is node 0
    cards: Cards  # with the card's present mode
    card: int
    partition: int
    gpu_id: int
    render_minor: int

    @property
    def bus(self) -> int:
        return _FIRST_BUS + self.card

    @property
    def hive_id(self) -> int:
        """Cards of one model that have xGMI are all linked."""
        model = self.cards.model
        return 0x4100 << 48 | zlib.crc32(model.key.encode()) if model.has_xgmi else 0


def card_address(card: int) -> str:
    return f"0000:{_FIRST_BUS + card:02x}:00.0"


def each_card(groups: Sequence[Cards]) -> list[Cards]:
    return [group for group in groups for _ in range(group.number)]


def preset_files(groups: Sequence[Cards], modes: Mapping[int, str | None] | None = None) -> dict[str, str]:
    """File contents by path under the sysroot. After a switch, `modes` has every card, in KFD's order."""
    cards = each_card(groups)
    nodes = list(_nodes(cards, modes or {card: one.mode for card, one in enumerate(cards)}))
    cpu = {"cpu_cores_count": os.cpu_count() or 1, "simd_count": 0, "max_engine_clk_ccompute": 3000}
    system_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    links = [_link(0, node.number, _PCIE, 20) for node in nodes]
    files = SYSTEM_FILES | _node_files(
        0, 0, cpu, {"heap_type": _SYSTEM_HEAP, "size_in_bytes": system_bytes}, links
    )
    for node in nodes:
        size_bytes = node.cards.memory_bytes // node.cards.partitions // MIB * MIB
        bank = {"heap_type": _LARGE_BAR_HEAP, "size_in_bytes": size_bytes, "width": 4096, "mem_clk_max": 1300}
        links = [_link(node.number, 0, _PCIE, 20)]
        links += [_peer_link(node, peer) for peer in nodes if peer is not node]
        files |= _node_files(node.number, node.gpu_id, _gpu_properties(node), bank, links)
        files |= _pci_files(node)
    return files


def _nodes(cards: Sequence[Cards], modes: Mapping[int, str | None]) -> Iterator[_Node]:
    """As in the kernel, a minor follows from the card and the partition, and a gpu_id also from the mode."""
    first_nodes = [(card, part) for card, one in enumerate(cards) for part in range(one.partitions)]
    spare_nodes = [
        (card, part)
        for card, one in enumerate(cards)
        if one.mode
        for part in range(one.partitions, one.model.xcds)
    ]
    places = {node: place for place, node in enumerate([*first_nodes, *spare_nodes])}
    number = 0
    for card, mode in modes.items():
        present = cards[card]._replace(mode=mode)
        for partition in range(present.partitions):
            number += 1
            place = places[card, partition]
            # Not the node's number, so that a program that confuses the two fails here too.
            gpu_id = _FIRST_GPU_ID + 257 * (place + 1) + (present.partitions - cards[card].partitions)
            yield _Node(number, present, card, partition, gpu_id, FIRST_RENDER_MINOR + place)


def _gpu_properties(node: _Node) -> dict[str, int]:
    model, partitions = node.cards.model, node.cards.partitions
    has_wgps = model.cus_per_wgp > 1
    simds_per_cu = 2 if has_wgps else 4
    cus = (model.cus or 0) // partitions
    arrays = (model.shader_engines or 0) * model.arrays_per_engine // partitions
    return {
        "cpu_cores_count": 0,
        "simd_count": cus * simds_per_cu,
        "cpu_core_id_base": 0,
        "simd_id_base": 0x80000000 + 0x1000 * node.number,
        "max_waves_per_simd": 16 if has_wgps else 8,
        "lds_size_in_kb": 64,
        "gds_size_in_kb": 0,
        "num_gws": 64,
        "wave_front_size": 32 if has_wgps else 64,
        "array_count": arrays,
        "simd_arrays_per_engine": model.arrays_per_engine,
        "cu_per_simd_array": -(-cus // arrays),
        "simd_per_cu": simds_per_cu,
        "max_slots_scratch_cu": 32,
        "gfx_target_version": model.gfx_target_version,
        "vendor_id": AMD_VENDOR_ID,
        "device_id": model.device_ids[0],
        "location_id": node.bus << 8 | node.partition,
        "domain": 0,
        "drm_render_minor": node.render_minor,
        "hive_id": node.hive_id,
        "num_sdma_engines": 2,
        "num_sdma_xgmi_engines": 6 if model.has_xgmi and partitions == 1 else 0,
        "num_sdma_queues_per_engine": 8,
        "num_cp_queues": catalogue.queue_slots(model.gfx_target_version),
        "max_engine_clk_fcompute": 2100,
        "local_mem_size": 0,
        "fw_version": 2300 if has_wgps else 150,
        "capability": _RDNA_CAPABILITIES if has_wgps else _CDNA_CAPABILITIES,
        "sdma_fw_version": 24,
        # The partitions of a card share it, as they do on most kernels.
        "unique_id": 0x51A0 << 48 | zlib.crc32(f"{model.key} {node.card}".encode()) << 16 | node.card,
        "num_xcc": model.xcds // partitions,
        "max_engine_clk_ccompute": 3000,
    }


def _peer_link(node: _Node, peer: _Node) -> dict[str, int]:
    if node.card == peer.card:
        return _link(node.number, peer.number, _XGMI, 13)
    if node.hive_id and node.hive_id == peer.hive_id:
        return _link(node.number, peer.number, _XGMI, 15 if node.cards.partitions == 1 else 41)
    return _link(node.number, peer.number, _PCIE, 40)


def _link(source: int, target: int, kind: int, weight: int) -> dict[str, int]:
    return {
        "type": kind,
        "node_from": source,
        "node_to": target,
        "weight": weight,
        "min_bandwidth": 0,
        "max_bandwidth": 64000,
        "flags": 1,
    }


def _node_files(
    number: int, gpu_id: int, properties: dict[str, int], bank: dict[str, int], links: list[dict[str, int]]
) -> dict[str, str]:
    # KFD lists a peer that is reached through the CPU apart from the direct links.
    indirect = [link for link in links if link["type"] == _PCIE and link["node_from"] and link["node_to"]]
    direct = [link for link in links if link not in indirect]
    files = node_files(
        number, gpu_id, properties, mem_banks=[bank], caches=[], io_links=direct, p2p_links=indirect
    )
    return files | {f"{sysfs.TOPOLOGY}/nodes/{number}/name": "ip discovery\n" if gpu_id else "\n"}


def _pci_files(node: _Node) -> dict[str, str]:
    model = node.cards.model
    files = {"revision": f"0x{model.revisions[0] if model.revisions else 0:02x}", "numa_node": "0"}
    if node.cards.mode:
        files |= {
            "current_compute_partition": node.cards.mode,
            "available_compute_partition": ", ".join(model.xcds_per_partition),
            "current_memory_partition": "NPS1",
            "available_memory_partition": "NPS1",
        }
    return {f"{sysfs.PCI_DEVICES}/{card_address(node.card)}/{name}": f"{files[name]}\n" for name in files}
