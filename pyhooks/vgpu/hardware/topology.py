"""A machine's GPUs, read from the KFD topology in the order that ROCr numbers them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vgpu.hardware import catalogue, sysfs
from vgpu_shim.tuples import NamedTuple

_VRAM_HEAPS = (1, 2)  # behind a large BAR, and behind a small one
_PARTITION_BITS = 7  # KFD writes a partition's number over the PCI function
_FEWEST_QUEUES = 2  # of a process that uses HIP: one for its streams, and one that ROCr opens for itself
_MAX_CUS = 1024  # the most that a KFD mask can name
# Ends the id of a partition that a stored slice is on, while a partition of another mode has that id.
FORMER = "-former"


class Gpu(NamedTuple):
    """One KFD compute node: a card, or a hardware partition of one. None is unknown."""

    index: int  # type: ignore[assignment]  # hides tuple.index, which nobody calls on a GPU
    id: str  # stable across reboots and containers, unlike index and gpu_id
    visible_token: str  # selects it in ROCR_VISIBLE_DEVICES
    node: int
    gpu_id: int | None
    render_minor: int | None
    unique_id: int  # 0 where the chip has none
    device_id: int | None
    model: catalogue.Model | None
    series: str | None
    gfx: str | None
    cus: int
    xcds: int
    engines_per_xcd: int | None
    cus_per_wgp: int
    memory_bytes: int | None
    is_apu: bool
    pci_address: str | None
    partition: int | None  # None on a whole card
    compute_partition: str | None
    memory_partition: str | None
    numa_node: int | None
    hive_id: int | None  # 0 outside any xGMI hive
    queue_slots: int  # compute queues that it serves without taking turns

    @staticmethod
    def absent(name: str) -> Gpu:
        """Stands for a GPU that a stored slice names and that this process does not see."""
        unknown = Gpu._make([None] * len(Gpu._fields))
        return unknown._replace(index=-1, id=name, cus=0, is_apu=False)

    @property
    def all_cus_mask(self) -> int:
        return (1 << self.cus) - 1

    @property
    def title(self) -> str:
        """The most that is known of what it is, for people."""
        return self.model.name if self.model else self.gfx or "unknown"

    @property
    def process_slots(self) -> int:
        """How many processes it runs without taking turns: its compute VMIDs, or fewer on a Radeon."""
        vmids = 13 if self.series in ("CDNA1", "CDNA2", "CDNA3", "CDNA4") else 8
        if self.compute_partition == "CPX":
            vmids = 6
        if self.queue_slots < catalogue.USUAL_QUEUE_SLOTS:
            return max(1, min(vmids, self.queue_slots // _FEWEST_QUEUES))
        return vmids

    def is_same_as(self, earlier: Gpu) -> bool:
        """The modes of a card use the same ids for partitions of different sizes."""
        if self.id != earlier.id:
            return False
        if self.partition is None:
            return True
        # Older records have no size. KFD works the gpu_id out from it.
        return self.xcds == earlier.xcds if earlier.xcds else self.gpu_id == earlier.gpu_id

    def is_among(self, names: frozenset[str]) -> bool:
        """By index, id or PCI address, in lower case. A card's id or address also names its partitions."""
        name = self.id.lower()
        return not names.isdisjoint((str(self.index), name, name.partition("-p")[0], self.pci_address))


class _Node(NamedTuple):
    number: int
    folder: Path
    properties: dict[str, int]

    @property
    def card(self) -> tuple[int, int, int]:
        """What the partitions of one card have in common."""
        get = self.properties.get
        return get("domain", 0), get("location_id", 0) & ~_PARTITION_BITS, get("unique_id", 0)


def read_gpus(sysroot: Path | str = "/") -> list[Gpu]:
    """The GPUs that a process here can use. Like ROCr, it skips those that a container hides."""
    sysroot = Path(sysroot)
    nodes = _read_nodes(sysroot)
    cpu_nodes = {node.number for node in nodes if node.properties.get("cpu_cores_count")}
    gpu_nodes = [node for node in nodes if _count_cus(node)]
    locations = {(node.card, node.properties.get("location_id")) for node in gpu_nodes}
    nodes_per_card = Counter(card for card, _ in locations)
    usable = [node for node in gpu_nodes if _has_render_node(sysroot, node)]
    gpus = [
        _describe(index, node, sysroot, cpu_nodes, nodes_per_card[node.card])
        for index, node in enumerate(usable)
    ]
    return _tell_apart(gpus)


def count_hidden_gpus(sysroot: Path) -> int:
    """GPUs that the kernel lists but this process may not use."""
    return sum(
        not node.properties or (_count_cus(node) > 0 and not _has_render_node(sysroot, node))
        for node in _read_nodes(sysroot)
    )


def find_gpu(gpus: Sequence[Gpu], selector: str) -> Gpu | None:
    """The GPU at a position in `gpus`, or with an id or a PCI address (in any case)."""
    if selector.isascii() and selector.isdigit() and len(selector) < 10:
        return gpus[int(selector)] if int(selector) < len(gpus) else None
    matches = [gpu for gpu in gpus if selector.lower() in (gpu.id.lower(), gpu.pci_address)]
    return matches[0] if len(matches) == 1 else None


def is_repartitioned(earlier: Gpu, gpus: Sequence[Gpu]) -> bool:
    """Whether its card is among `gpus` in another mode."""
    return any(gpu.pci_address == earlier.pci_address and gpu.xcds != earlier.xcds for gpu in gpus)


def _read_nodes(sysroot: Path) -> list[_Node]:
    folder = sysfs.topology_folder(sysroot) / "nodes"
    folders = {number: folder / str(number) for number in sysfs.numbered_entries(folder)}
    return [_Node(number, path, sysfs.read_properties(path)) for number, path in folders.items()]


def _count_cus(node: _Node) -> int:
    simds_per_cu = node.properties.get("simd_per_cu")
    return min(node.properties.get("simd_count", 0) // simds_per_cu, _MAX_CUS) if simds_per_cu else 0


def _has_render_node(sysroot: Path, node: _Node) -> bool:
    folder = sysroot / sysfs.RENDER_NODES
    if sysroot != Path("/") and not sysfs.exists(folder):
        return True  # a copy of sys/ alone says nothing about device nodes
    return sysfs.exists(folder / f"renderD{node.properties.get('drm_render_minor')}")


def _describe(index: int, node: _Node, sysroot: Path, cpu_nodes: set[int], nodes_on_card: int) -> Gpu:
    get = node.properties.get
    cus, xcds = _count_cus(node), get("num_xcc") or 1
    location = get("location_id", 0)
    card_folder = sysroot / sysfs.PCI_DEVICES / _pci_address(node, location & ~_PARTITION_BITS)
    model = catalogue.identify(get("device_id", 0), cus, sysfs.read_number(card_folder / "revision", 16))
    mode = _read_mode(card_folder / "current_compute_partition") or _infer_mode(model, get("num_xcc"))
    is_partition = mode != "SPX" if mode else nodes_on_card > 1
    # Outside partitions those bits are a real PCI function, as on a virtual function.
    address = _pci_address(node, location & ~_PARTITION_BITS if is_partition else location)
    pci_folder = sysroot / sysfs.PCI_DEVICES / address
    version = get("gfx_target_version") or (model.gfx_target_version if model else None)
    gfx = catalogue.gfx_name(version) if version else None
    architecture = catalogue.find_architecture(gfx) if gfx else None
    known = model or architecture
    partition = location & _PARTITION_BITS if is_partition else None
    memory_mode = _read_mode(pci_folder / "current_memory_partition")
    memory_bytes = _read_memory_bytes(node)
    if memory_bytes and _read_mode(pci_folder / "compute_partition_mem_alloc_mode") == "ALL":
        # Every partition then reports its whole memory domain, which must be booked only once.
        memory_bytes //= _partitions_per_domain(model.xcds // xcds if model else nodes_on_card, memory_mode)
    return Gpu(
        index=index,
        id=_name(get("unique_id", 0), address, partition),
        visible_token=str(index),
        node=node.number,
        gpu_id=sysfs.read_number(node.folder / "gpu_id"),
        render_minor=get("drm_render_minor"),
        unique_id=get("unique_id", 0),
        device_id=get("device_id"),
        model=model,
        series=architecture.series if architecture else None,
        gfx=gfx,
        cus=cus,
        xcds=min(xcds, cus),
        engines_per_xcd=get("array_count", 0) // (get("simd_arrays_per_engine") or 1) // xcds or None,
        # Kernels too old to name the architecture still give the wave size, which is 32 only with WGPs.
        cus_per_wgp=catalogue.cus_per_wgp(version) if version else 2 if get("wave_front_size") == 32 else 1,
        memory_bytes=memory_bytes,
        is_apu=node.number in cpu_nodes or bool(known and known.is_apu),
        pci_address=address if "location_id" in node.properties else None,
        partition=partition,
        compute_partition=mode,
        memory_partition=memory_mode,
        numa_node=_read_numa_node(node, pci_folder, cpu_nodes),
        hive_id=get("hive_id"),
        queue_slots=get("num_cp_queues") or catalogue.queue_slots(version or 0),
    )


def _pci_address(node: _Node, location: int) -> str:
    domain = node.properties.get("domain", 0)
    return f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}.{location & 7}"


def _read_mode(path: Path) -> str | None:
    text = (sysfs.read_text(path) or "").upper()
    return text if text.isalnum() and text != "UNKNOWN" else None


def _infer_mode(model: catalogue.Model | None, xcds: int | None) -> str | None:
    modes = model.xcds_per_partition if model else {}
    return next((mode for mode, count in modes.items() if count == xcds), None)


def _partitions_per_domain(partitions: int, memory_mode: str | None) -> int:
    domains = (memory_mode or "").removeprefix("NPS")
    return max(1, partitions // max(1, int(domains))) if domains.isdigit() else max(1, partitions)


def _read_memory_bytes(node: _Node) -> int | None:
    folder = node.folder / "mem_banks"
    banks = [sysfs.read_properties(folder / str(number)) for number in sysfs.numbered_entries(folder)]
    vram_bytes = sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _VRAM_HEAPS)
    return vram_bytes or node.properties.get("local_mem_size") or None


def _read_numa_node(node: _Node, pci_folder: Path, cpu_nodes: set[int]) -> int | None:
    numa_node = sysfs.read_number(pci_folder / "numa_node")
    if numa_node is not None and numa_node >= 0:
        return numa_node
    # KFD numbers its CPU nodes as the kernel numbers NUMA nodes, and lists the link to one first.
    for link in range(min(node.properties.get("io_links_count", 1), _MAX_CUS)):
        target = sysfs.read_properties(f"{node.folder}/io_links/{link}").get("node_to")
        if target is None or target in cpu_nodes:
            return target
    return None


def _uuid(unique_id: int) -> str:
    return f"GPU-{unique_id:016x}"


def _name(unique_id: int, pci_address: str, partition: int | None) -> str:
    card = _uuid(unique_id) if unique_id else "PCI-" + pci_address.replace(":", "-")
    return card if partition is None else f"{card}-p{partition}"


def _tell_apart(gpus: list[Gpu]) -> list[Gpu]:
    """Prefer the UUID as a token: it survives renumbering. ROCr ignores one that two GPUs share."""
    unique_ids = Counter(gpu.unique_id for gpu in gpus)
    names = Counter(gpu.id for gpu in gpus)
    return [
        gpu._replace(
            id=gpu.id if names[gpu.id] == 1 else f"{gpu.id}-n{gpu.node}",
            visible_token=_uuid(gpu.unique_id)
            if gpu.unique_id and unique_ids[gpu.unique_id] == 1
            else gpu.visible_token,
        )
        for gpu in gpus
    ]
