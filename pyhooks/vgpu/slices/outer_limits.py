"""What the caller is itself confined to: a slice, ROCm's variables, a dmem cgroup or a Slurm shard."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import vgpu_shim
from vgpu.base import files
from vgpu.base.units import mask_of
from vgpu.errors import VgpuError
from vgpu.hardware import dmem
from vgpu.hardware.geometry import geometry_of
from vgpu.hardware.topology import Gpu
from vgpu.placement.room import Bound
from vgpu.registry.entry import Entry, granted_allocations
from vgpu.registry.folder import inode_of
from vgpu.slices import slurm
from vgpu.slices.environment import LIMIT, MASK, VISIBLE, audit_libraries, parsed, slice_links
from vgpu_shim import UNLIMITED, Grant, ShimError
from vgpu_shim.tuples import NamedTuple


class OuterLimits(NamedTuple):
    bounds: dict[str, Bound] | None
    """None where nothing confines the caller."""
    grant_inode: tuple[int, int] | None = None
    """Of the innermost slice."""
    is_pod: bool = False
    """Whether HAMi's variables alone confine the caller."""
    chooses_gpus: bool = False
    """Whether ROCR_VISIBLE_DEVICES is set, other than by the enclosing slice or pod."""

    @property
    def is_slice(self) -> bool:
        return self.grant_inode is not None

    def parent(self, live: Sequence[Entry]) -> str | None:
        """What slices carved from this one name as their parent."""
        if self.grant_inode is None:
            return None
        # In a container, the enclosing slice's folder is mounted and its registry is not.
        unlisted = "grant-{}-{}".format(*self.grant_inode)
        return next((entry.id for entry in live if entry.grant_inode == self.grant_inode), unlisted)


def find_outer_limits(gpus: Sequence[Gpu], sysroot: Path, environ: Mapping[str, str]) -> OuterLimits:
    listed = environ.get(VISIBLE)
    if links := slice_links(environ):
        return _inside_slice(links, gpus, listed)
    visible = _visible(gpus, listed)
    if not visible:
        raise VgpuError(f"ROCR_VISIBLE_DEVICES={listed!r} selects no GPU", "unset it, or see vgpu devices")
    source = "this machine" if listed is None else f"ROCR_VISIBLE_DEVICES={listed}"
    bounds = {gpu.id: Bound(source) for gpu in visible}
    for name, caps in (
        ("dmem.max", dmem.read_caps(sysroot)),
        (slurm.SHARD_MEMORY, slurm.memory_caps(environ)),
    ):
        for gpu in visible:
            cap_bytes = caps.get(gpu.pci_address or "", caps.get("*"))
            bounds[gpu.id] = _tightened(bounds[gpu.id], name, cap_bytes)
    _apply_variables(bounds, visible, environ)
    is_free = listed is None and all(bound == Bound(source) for bound in bounds.values())
    is_pod = bool(audit_libraries(environ) and (environ.get(LIMIT) or environ.get(f"{LIMIT}_0")))
    return OuterLimits(None if is_free else bounds, None, is_pod, listed is not None and not is_pod)


def slice_bounds(grant: Grant, gpus: Sequence[Gpu]) -> dict[str, Bound]:
    """In the order of `gpus`, which is how the caller counts them."""
    granted = {allocation.gpu.id: allocation for allocation in granted_allocations(grant, gpus)}
    return {
        gpu.id: Bound(
            f"slice {grant.name!r}", one.memory_bytes, one.cu_mask if one.exclusive else None, is_slice=True
        )
        for gpu in gpus
        if (one := granted.get(gpu.id))
    }


def _visible(
    gpus: Sequence[Gpu], listed: str | None, slice_indices: Sequence[int] | None = None
) -> list[Gpu]:
    unique_ids = [gpu.unique_id for gpu in gpus]
    return [gpus[index] for index in vgpu_shim.select_visible(listed, unique_ids, slice_indices)]


def _inside_slice(links: Sequence[Path], gpus: Sequence[Gpu], listed: str | None) -> OuterLimits:
    path = links[0].with_name(vgpu_shim.GRANT_NAME)
    try:
        with files.closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as descriptor:
            grant, inode = vgpu_shim.read_grant(descriptor), inode_of(descriptor)
    except (OSError, ShimError) as error:
        raise VgpuError(
            f"LD_AUDIT names a slice that has ended or is damaged: {path.parent}",
            "start from a shell outside that slice",
        ) from error
    own = [allocation.gpu for allocation in granted_allocations(grant, gpus)]
    counts_own = grant.counts_own_gpus or listed is None
    bounds = slice_bounds(grant, _visible(gpus, listed, [gpu.index for gpu in own] if counts_own else None))
    if not bounds:
        raise VgpuError(
            f"no GPU of the enclosing slice {grant.name!r} is visible here",
            "keep its ROCR_VISIBLE_DEVICES and its VGPU_SIMULATE",
        )
    exported = ",".join(gpu.visible_token for gpu in own)
    return OuterLimits(bounds, inode, chooses_gpus=listed not in (None, exported))


def _apply_variables(bounds: dict[str, Bound], visible: Sequence[Gpu], environ: Mapping[str, str]) -> None:
    """A mask binds by itself. A limit does only under an audit library, as in a HAMi pod."""
    masks = parsed(MASK, text, vgpu_shim.parse_cu_mask) if (text := environ.get(MASK, "").strip()) else {}
    for index, gpu in enumerate(visible):
        if index in masks:
            cu_mask = mask_of(vgpu_shim.repair_cu_set(masks[index], geometry_of(gpu)))
            bounds[gpu.id] = bounds[gpu.id]._replace(source=MASK, cu_mask=cu_mask)
        name = f"{LIMIT}_{index}" if environ.get(f"{LIMIT}_{index}") else LIMIT
        if audit_libraries(environ) and (limit_bytes := _size(name, environ.get(name, ""))) is not None:
            bounds[gpu.id] = _tightened(bounds[gpu.id], name, limit_bytes)


def _size(name: str, text: str) -> int | None:
    size_bytes = parsed(name, text, vgpu_shim.parse_size)
    return None if size_bytes == UNLIMITED else size_bytes


def _tightened(bound: Bound, source: str, cap_bytes: int | None) -> Bound:
    if cap_bytes is None or (bound.memory_bytes is not None and bound.memory_bytes <= cap_bytes):
        return bound
    return bound._replace(source=source, memory_bytes=cap_bytes)
