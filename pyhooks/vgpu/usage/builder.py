"""Builds one snapshot: matches ledger slots with processes, and compares both with the driver's figures."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

from vgpu.hardware import readings
from vgpu.hardware.pids import PidMap
from vgpu.hardware.readings import KfdProcesses
from vgpu.hardware.topology import Gpu
from vgpu.placement.room import peak_total
from vgpu.registry import record
from vgpu.registry.entry import full_name
from vgpu.usage import nested, processes, unregistered, untrusted
from vgpu.usage.activity import BusyMeter
from vgpu.usage.snapshot import GpuState, Problem, Process, ProcessGpu, Refusal, Slice, SliceGpu, Snapshot
from vgpu.usage.sources import Source
from vgpu_shim import GpuUsage, ProcessUsage, Usage, Use
from vgpu_shim.ledger import Activity

_UNOPENED = GpuUsage(Use(), 0, 0, 0)
_UNOPENED.activity = Activity()


def _counted(use: Use, whole: GpuUsage) -> Activity | None:
    """A process's record is fresh from the moment that it joins, also if its first tick never comes."""
    return use.tick.activity if use.tick and use.tick.is_fresh and whole.activity else None


def _key(source: Source, slot: ProcessUsage, gpu_id: int) -> Hashable:
    return source.id, gpu_id, slot.pid, slot.joined_at_ns


class Builder:
    """`add` every slice, then ask for the `snapshot`."""

    def __init__(
        self, sysroot: Path, gpus: Mapping[str, Gpu], kfd: KfdProcesses, pids: PidMap, meter: BusyMeter
    ) -> None:
        self.kfd = kfd
        self.sources: dict[str, Source] = {}
        self.sliced_pids: set[int] = set()
        self.settled_pids: set[int] = set()
        """Processes whose outermost slice is known."""
        self._sysroot = sysroot
        self.gpus = gpus
        self._names = {gpu.gpu_id: gpu.id for gpu in gpus.values() if gpu.gpu_id}
        self._pids = pids
        self._meter = meter
        # Taken before the ledgers are read, so that a slow snapshot does not make busy slices look idle.
        meter.start_snapshot(time.time())
        self._borrowed_cu_masks: defaultdict[str, int] = defaultdict(int)
        self._driver_bytes: dict[int, dict[int, int]] = {}
        self._card_bytes = {gpu.id: readings.card_used_bytes(sysroot, gpu) for gpu in gpus.values()}
        # By GPU and process, because a process in nested slices is in the ledger of each.
        self._held_bytes: defaultdict[int, dict[object, int]] = defaultdict(dict)
        self._users: defaultdict[int, set[int]] = defaultdict(set)
        self._bare_slices: dict[tuple[int, int], str] = {}
        self._unenforced_in: dict[int, str] = {}
        self._unenforced_bytes: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._unmatched: set[str] = set()
        """Slices with a slot that we could not match with any of KFD's processes."""

    def add(self, source: Source) -> None:
        self.sources[source.id] = source
        for share in source.outline.gpus:
            self._borrowed_cu_masks[share.gpu] |= share.borrowed_cu_mask or 0
        for place, slot in enumerate(source.usage.processes if source.usage else ()):
            candidates = self._pids.candidates(slot.pid_namespace_inode, slot.pid)
            self.sliced_pids.update(candidates)
            if source.outline.parent is None and not source.is_capped and len(candidates) == 1:
                self.settled_pids.update(candidates)
            if self.kfd.inodes.keys().isdisjoint(candidates):
                self._unmatched.add(source.id)
            key = (slot.pid_namespace_inode, slot.pid) if slot.pid_namespace_inode else (source.id, place)
            if source.outline.kind == unregistered.KIND:
                self._bare_slices[slot.pid_namespace_inode, slot.pid] = source.id
            for gpu_id, use in slot.gpus.items():
                held = self._held_bytes[gpu_id]
                held[key] = max(held.get(key, 0), use.application_bytes + use.runtime_bytes)
                self._users[gpu_id].update(candidates)

    def driver_bytes(self, pid: int) -> dict[int, int]:
        """What KFD says that a process holds, on the GPUs where it holds any."""
        if pid not in self._driver_bytes:
            figures = ((gpu_id, self.kfd.vram_bytes(pid, gpu_id)) for gpu_id in self._names)
            self._driver_bytes[pid] = {gpu_id: held for gpu_id, held in figures if held > 0}
        return self._driver_bytes[pid]

    def snapshot(self, with_processes: bool, resets: Mapping[str, int] | None) -> Snapshot:
        sources = list(self.sources.values())
        names = _unique_names(sources)
        outside_pids = sorted(filter(self.driver_bytes, self.kfd.inodes.keys() - self.sliced_pids))
        for pid in outside_pids:
            if slice_id := self._container_slice(pid):
                self._unenforced_in[pid] = names[slice_id]
                self._unenforced_bytes[slice_id].update(self.driver_bytes(pid))
        slices = [self._slice(source, names, with_processes) for source in sources]
        if with_processes:  # no metric needs these
            full_names = _full_names(sources, names)
            slices = [
                _with_end(slice_, source.usage)._replace(full_name=full_names.get(source.id))
                for source, slice_ in zip(sources, slices, strict=True)
            ]
        shares = defaultdict(list)
        for source, slice_ in zip(sources, slices, strict=True):
            for share in slice_.gpus if slice_.parent is None else ():
                shares[share.gpu].append((source, share))
        gpus = tuple(self._gpu(gpu, shares[gpu.id], outside_pids, resets) for gpu in self.gpus.values())
        outsiders = self._outsiders(outside_pids, gpus)
        return Snapshot(
            taken_at=time.time(),
            gpus=gpus,
            slices=tuple(sorted(slices, key=lambda slice_: slice_.name)),
            outside_processes=tuple(outsiders) if with_processes and self.kfd.is_listed else None,
            errors=tuple(Problem(names[source.id], *source.problem) for source in sources if source.problem),
        )

    def _container_slice(self, pid: int) -> str | None:
        """The slice of this process's container, if the process is certainly not in its ledger."""
        for slice_id in self._pids.mounted_slices(pid):
            source = self.sources.get(slice_id)
            if source and source.usage is not None and slice_id not in self._unmatched:
                return slice_id
        return None

    def _parent(self, source: Source, names: Mapping[str, str]) -> str | None:
        """None also if we cannot see the parent, so that the slice counts as an outermost one."""
        parent = source.outline.parent
        if parent is None and source.is_capped and source.usage:
            members = ((slot.pid_namespace_inode, slot.pid) for slot in source.usage.processes)
            parent = next(filter(None, map(self._bare_slices.get, members)), None)
        return names.get(parent) if parent and parent != source.id else None

    def _slice(self, source: Source, names: Mapping[str, str], with_processes: bool) -> Slice:
        outline = source.outline._replace(name=names[source.id], parent=self._parent(source, names))
        if source.outline.parent in self.sources:
            outline = outline._replace(gpus=nested.shares_in_force(source, self.sources, self.gpus))
        if outline.lends is not None:
            outline = outline._replace(gpus=tuple(map(self._with_lent_cus, outline.gpus)))
        if (usage := source.usage) is None:
            return outline
        occupied: Counter[int] = Counter()
        # A process with no ticks may be busy at any time, and so may one without the shim.
        uncounted = set(self._unenforced_bytes[source.id])
        listed = []
        for slot in usage.processes:
            pid = self._host_pid(slot.pid_namespace_inode, slot.pid)
            samples = {}
            for gpu_id, use in slot.gpus.items():
                if (cus := self.kfd.occupied_cus(pid, gpu_id)) is not None:
                    samples[gpu_id] = cus
                    occupied[gpu_id] += cus
                counted = _counted(use, usage.gpus[gpu_id])
                if counted is None and use.used_bytes:
                    uncounted.add(gpu_id)
                self._meter.note(_key(source, slot, gpu_id), counted, cus)
            if with_processes:
                listed.append(self._process(source, usage, slot, pid, samples))
        return outline._replace(
            gpus=tuple(self._with_use(share, source, usage, occupied, uncounted) for share in outline.gpus),
            process_count=len(usage.processes),
            processes=tuple(listed) if with_processes else None,
            recent_refusals=self._refusals(usage) if with_processes else None,
        )

    def _with_lent_cus(self, share: SliceGpu) -> SliceGpu:
        return share._replace(lent_cu_mask=share.cu_mask & self._borrowed_cu_masks[share.gpu])

    def _with_use(
        self, share: SliceGpu, source: Source, usage: Usage, occupied: Mapping[int, int], uncounted: set[int]
    ) -> SliceGpu:
        gpu = self.gpus.get(share.gpu)
        if gpu is None or gpu.gpu_id is None:
            return share
        ledger = usage.gpus.get(gpu.gpu_id, _UNOPENED)
        counted = None if gpu.gpu_id in uncounted else ledger.activity
        key, cus = (source.id, gpu.gpu_id), occupied.get(gpu.gpu_id)
        self._meter.note(key, counted, cus)
        # A standing slice's ledger may have been reset, and have lost the time of its last work.
        began_at = max([source.outline.created_at or 0, *(one.joined_at_ns / 1e9 for one in usage.processes)])
        busy = self._meter.measure(key, counted, cus, began_at)
        return share._replace(
            used_bytes=ledger.use.used_bytes,
            application_bytes=ledger.use.application_bytes,
            runtime_bytes=ledger.use.runtime_bytes,
            managed_bytes=ledger.use.managed_bytes,
            overdraft_bytes=ledger.use.overdraft_bytes,
            peak_bytes=ledger.peak_bytes,
            refusals=ledger.refusal_count,
            occupied_cus=cus,
            unenforced_bytes=self._unenforced_bytes[source.id].get(gpu.gpu_id),
            spilled_bytes=ledger.use.spilled_bytes,
            peak_spilled_bytes=ledger.peak_spilled_bytes,
            busy_ratio=busy.ratio,
            busy_seconds=busy.seconds,
            idle_seconds=busy.idle_seconds,
        )

    def _host_pid(self, namespace_inode: int, pid: int) -> int | None:
        candidates = self._pids.candidates(namespace_inode, pid)
        return candidates[0] if len(candidates) == 1 else None

    def _process(
        self, source: Source, usage: Usage, slot: ProcessUsage, pid: int | None, occupied: Mapping[int, int]
    ) -> Process:
        name, user = processes.describe(pid)
        joined_at = untrusted.moment(slot.joined_at_ns / 1e9)
        uses = tuple(
            ProcessGpu(
                self._names[gpu_id],
                use.used_bytes,
                use.application_bytes,
                use.runtime_bytes,
                use.managed_bytes,
                occupied.get(gpu_id),
                use.spilled_bytes,
                *self._meter.measure(
                    _key(source, slot, gpu_id),
                    _counted(use, usage.gpus[gpu_id]),
                    occupied.get(gpu_id),
                    joined_at,
                ),
            )
            for gpu_id, use in slot.gpus.items()
        )
        inner_pid = slot.pid if self._pids.is_foreign(slot.pid_namespace_inode) else None
        return Process(pid, inner_pid, name or slot.name, user, uses, slot.pinned_host_bytes)

    def _refusals(self, usage: Usage) -> tuple[Refusal, ...]:
        return tuple(
            Refusal(
                at,
                self._names[refusal.gpu_id],
                self._host_pid(refusal.pid_namespace_inode, refusal.pid),
                refusal.request_bytes,
                refusal.used_bytes,
                refusal.limit_bytes,
            )
            for refusal in usage.recent_refusals
            if refusal.gpu_id in self._names and (at := untrusted.moment(refusal.at_ns / 1e9))
        )

    def _outsiders(self, outside_pids: Sequence[int], gpus: Sequence[GpuState]) -> Iterator[Process]:
        """Leaves out GPUs whose whole use is in slices: a process there belongs to an unmatched slot."""
        accounted = {gpu.id for gpu in gpus if gpu.outside_bytes == 0}
        for pid in outside_pids:
            uses = tuple(
                self._outside_use(pid, gpu_id, held)
                for gpu_id, held in self.driver_bytes(pid).items()
                if self._names[gpu_id] not in accounted
            )
            if uses:
                name, user = processes.describe(pid)
                unenforced_in, has_escaped = self._unenforced_in.get(pid), processes.should_be_limited(pid)
                yield Process(pid, None, name, user, uses, None, unenforced_in, has_escaped)

    def _outside_use(self, pid: int, gpu_id: int, held_bytes: int) -> ProcessGpu:
        cus = self.kfd.occupied_cus(pid, gpu_id)
        return ProcessGpu(self._names[gpu_id], held_bytes, occupied_cus=cus, idle_seconds=0 if cus else None)

    def _gpu(
        self,
        gpu: Gpu,
        shares: Sequence[tuple[Source, SliceGpu]],
        outside_pids: Sequence[int],
        resets: Mapping[str, int] | None,
    ) -> GpuState:
        used_bytes, slices_bytes, outside_bytes = self._memory(gpu, outside_pids)
        if any(source.usage is None for source, _ in shares):
            slices_bytes = outside_bytes = None
        booked_cu_mask = 0
        for _, share in shares:
            booked_cu_mask |= share.cu_mask | (share.still_held_cu_mask or 0)
        return GpuState(
            index=gpu.index,
            id=gpu.id,
            model=gpu.model.product if gpu.model else gpu.gfx,
            pci_address=gpu.pci_address,
            cus=gpu.cus,
            xcds=gpu.xcds,
            booked_cus=(booked_cu_mask & gpu.all_cus_mask).bit_count(),
            memory_bytes=gpu.memory_bytes,
            booked_bytes=peak_total((source.turn, share.limit_bytes or 0) for source, share in shares),
            used_bytes=used_bytes,
            slices_bytes=slices_bytes,
            outside_bytes=outside_bytes,
            **readings.read_sensors(self._sysroot, gpu)._asdict(),
            resets=None if resets is None else resets.get(gpu.pci_address or "", 0),
            borrowed_bytes=sum(share.borrowed_bytes or 0 for _, share in shares),
            borrowed_cus=(self._borrowed_cu_masks[gpu.id] & gpu.all_cus_mask).bit_count(),
        )

    def _memory(self, gpu: Gpu, outside_pids: Sequence[int]) -> tuple[int | None, int | None, int | None]:
        """Bytes used in all, in slices, and outside them."""
        gpu_id = gpu.gpu_id or 0
        slices_bytes = sum(self._held_bytes[gpu_id].values())
        unsliced_bytes = sum(self.driver_bytes(pid).get(gpu_id, 0) for pid in outside_pids)
        # Memory of processes in no ledger always counts as outside, unless some slot is unmatched.
        least_bytes = 0 if self._unmatched else unsliced_bytes
        before, after = self._card_bytes[gpu.id], readings.card_used_bytes(self._sysroot, gpu)
        if before is not None and after is not None:
            # The ledgers were read in between. The lower figure keeps a busy slice from seeming to escape.
            return after, slices_bytes, max(min(before, after) - slices_bytes, least_bytes)
        if not self.kfd.is_listed or not gpu_id:
            return None, slices_bytes, None
        members_bytes = sum(self.kfd.vram_bytes(pid, gpu_id) for pid in self._users[gpu_id])
        outside_bytes = max(members_bytes + unsliced_bytes - slices_bytes, least_bytes)
        return slices_bytes + outside_bytes, slices_bytes, outside_bytes


def _with_end(slice_: Slice, usage: Usage | None) -> Slice:
    """As slices/countdown.py counts: a process that opens the GPU starts the idle timeout again."""
    ends = []
    if slice_.time_limit_seconds and slice_.created_at:
        ends.append((slice_.created_at + slice_.time_limit_seconds, record.TIME_LIMIT))
    idle = [share.idle_seconds for share in slice_.gpus if share.idle_seconds is not None]
    if slice_.idle_timeout_seconds and usage and idle and len(idle) == len(slice_.gpus):
        now = time.time()
        active_at = max([now - min(idle), *(slot.joined_at_ns / 1e9 for slot in usage.processes)])
        ends.append((min(active_at, now) + slice_.idle_timeout_seconds, record.IDLE_TIMEOUT))
    if not ends:
        return slice_
    ends_at, ends_by = min(ends)
    return slice_._replace(ends_at=round(ends_at, 3), ends_by=ends_by)


def _full_names(sources: Sequence[Source], names: Mapping[str, str]) -> dict[str, str]:
    """By id, for the slices whose own name is not unique, and which USER/NAME tells apart."""
    full_names = {
        source.id: full_name(source.outline.name, source.entry.uid)
        for source in sources
        if source.entry and names[source.id] != source.outline.name
    }
    counts = Counter(full_names.values())
    return {slice_id: name for slice_id, name in full_names.items() if counts[name] == 1}


def _unique_names(sources: Sequence[Source]) -> dict[str, str]:
    """By id. Slices of different users can have the same name, and are then named by their ids."""
    counts = Counter(source.outline.name for source in sources)
    taken = {name for name, count in counts.items() if count == 1}
    names = {}
    for source in sources:
        name = source.outline.name
        if counts[name] > 1:
            name = untrusted.text(source.id)
            while name in taken:
                name += "'"
            taken.add(name)
        names[source.id] = name
    return names
