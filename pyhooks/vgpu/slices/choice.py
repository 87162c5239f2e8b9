"""The GPUs that a command would use without vgpu, and how it gets the same ones in a slice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import vgpu_shim
from vgpu.base.options import option
from vgpu.base.units import format_count
from vgpu.errors import NoRoomError, VgpuError
from vgpu.hardware.topology import Gpu, find_gpu
from vgpu.placement.allocation import Allocation
from vgpu.placement.room import Bound
from vgpu.registry.record import STANDING, Record
from vgpu.request.parse import Request
from vgpu.slices import slurm
from vgpu.slices.environment import CUDA_VISIBLE, DEFAULT_HIP_VISIBLE, HIP_VISIBLE, VISIBLE, index_list
from vgpu.slices.outer_limits import OuterLimits
from vgpu_shim.tuples import NamedTuple

CHOOSING_VARIABLES = (VISIBLE, HIP_VISIBLE, CUDA_VISIBLE)

_Bounds = Mapping[str, Bound] | None


class Choice(NamedTuple):
    gpus: Sequence[Gpu] | None = None
    """In order. None if nothing chooses; empty if every GPU is hidden."""
    source: str = ""
    """What chooses, as the user wrote it."""
    variables: Mapping[str, str] = MappingProxyType({})
    """Those of CHOOSING_VARIABLES that the command was given."""
    deciding: Mapping[str, str] = MappingProxyType({})
    """Those that choose among the GPUs in reach. The caller's ROCR_VISIBLE_DEVICES sets that reach."""
    default_count: int = 1
    """How many GPUs to book if none is named."""
    is_pool: bool = False
    """`gpus` only bounds the choice, as ROCR_VISIBLE_DEVICES by itself does."""

    @property
    def warnings(self) -> list[str]:
        if self.gpus is None or self.gpus:
            return []
        return [f"{self.source} hides every GPU, the slice's too (unset it, or see vgpu devices)"]

    def narrow(self, request: Request, gpus: Sequence[Gpu], bounds: _Bounds) -> tuple[Request, _Bounds]:
        """The request and the bounds with which `place` keeps to the chosen GPUs."""
        has_count = request.gpu_count > 1 or request.asks_for_one_gpu or bool(request.gpu_selectors)
        has_count |= self.is_pool
        if self.gpus is None or not (self.gpus or has_count):
            return request if has_count else request._replace(gpu_count=self.default_count), bounds
        reach = _in_reach(gpus, bounds)
        if request.gpu_selectors:
            chosen = self._named_by(request.gpu_selectors, gpus, reach)
        elif has_count and request.gpu_count > len(self.gpus):
            asked = option("cu_mask") if request.cu_masks else option("gpus", request.gpu_count)
            raise NoRoomError(
                f"{asked} asks for {format_count(request.gpu_count, 'GPU')}, but {self._selects}",
                "leave one out",
            )
        elif has_count and len(set(request.cu_masks)) > 1:
            chosen = self.gpus[: request.gpu_count]
        else:
            chosen = self.gpus
        if outside := next((gpu for gpu in chosen if gpu not in reach), None):
            raise NoRoomError(f"{self._selects}, but {VISIBLE} hides GPU {outside.index}", "leave one out")
        if has_count and request.gpu_count < len(chosen):
            return request, {gpu.id: bounds[gpu.id] if bounds else Bound(self.source) for gpu in chosen}
        return request._replace(gpu_count=len(chosen), gpu_selectors=tuple(gpu.id for gpu in chosen)), bounds

    def in_order(self, request: Request, allocations: Sequence[Allocation]) -> list[Allocation]:
        """Where `place` picked some of the chosen GPUs, puts them in the chosen order."""
        if not self.gpus or request.gpu_selectors:
            return list(allocations)
        return [one for gpu in self.gpus for one in allocations if one.gpu.id == gpu.id]

    def slice_variables(self, record: Record, base: Mapping[str, str]) -> dict[str, str]:
        """The choice, renumbered. A value in `base` that differs from `variables` counts the slice's GPUs."""
        given = {name: base[name] for name in CHOOSING_VARIABLES if name in base}
        own = {name: value for name, value in given.items() if value != self.variables.get(name)}
        inherited = given.keys() - own.keys()
        listed = everything = index_list(range(len(record.allocations)))
        if self.gpus is not None and inherited >= self.deciding.keys():
            if not self.gpus:
                hiding = {name: given[name] for name in inherited - {VISIBLE}}
                return {HIP_VISIBLE: everything, DEFAULT_HIP_VISIBLE: everything, **hiding, **own}
            listed = index_list(self._places_in(record))
        # The caller's own HIP_VISIBLE_DEVICES must go on overruling a program's CUDA_VISIBLE_DEVICES.
        default = "none" if HIP_VISIBLE in self.deciding else listed if self.deciding else everything
        return {
            HIP_VISIBLE: listed,
            DEFAULT_HIP_VISIBLE: default,
            **({CUDA_VISIBLE: listed} if CUDA_VISIBLE in inherited else {}),
            **own,
        }

    @property
    def _selects(self) -> str:
        indices = index_list(gpu.index for gpu in self.gpus or ())
        return f"{self.source} selects {f'GPU {indices}' if indices else 'no GPU'}"

    def _named_by(self, selectors: Sequence[str], gpus: Sequence[Gpu], reach: Sequence[Gpu]) -> Sequence[Gpu]:
        """Indices count the GPUs in reach, or else the machine's, if only that agrees with the choice."""
        for counted in (reach, gpus):
            named = (find_gpu(counted, selector) for selector in selectors)
            chosen = [gpu for gpu in named if gpu and gpu in (self.gpus or ())]
            if len(chosen) == len(selectors):
                return chosen
        asked = option("gpu", ",".join(selectors)[:80])
        raise NoRoomError(f"{asked} is not among the chosen GPUs: {self._selects}", "leave one out")

    def _places_in(self, record: Record) -> Sequence[int]:
        own = [allocation.gpu for allocation in record.allocations]
        places = {gpu.id: place for place, gpu in enumerate(own)}
        chosen = self.gpus or ()
        shared = [places[gpu.id] for gpu in chosen if gpu.id in places]
        if record.kind != STANDING:
            return shared if self.deciding else range(len(own))
        # HIP_VISIBLE_DEVICES=0 means a standing slice's first GPU, unless the machine's first is in it.
        counted = [places[gpu.id] for gpu in select_gpus(own, self.deciding)] if self.deciding else []
        if len(shared) < len(chosen) and len(counted) > len(shared):
            return counted
        if not shared:
            where = index_list(gpu.index for gpu in own)
            raise VgpuError(f"slice {record.name!r} is on GPU {where}, but {self._selects}", "leave that out")
        return shared


def callers_choice(gpus: Sequence[Gpu], outer: OuterLimits, environ: Mapping[str, str]) -> Choice:
    """What an enclosing slice or pod exported by itself is no choice."""
    reach = _in_reach(gpus, outer.bounds)
    variables = {name: environ[name] for name in CHOOSING_VARIABLES if name in environ}
    chosen = dict(variables)
    exported = index_list(range(len(reach))) if outer.is_slice or outer.is_pod else None
    if chosen.get(HIP_VISIBLE) == environ.get(DEFAULT_HIP_VISIBLE, exported):
        chosen.pop(HIP_VISIBLE, None)
    if not outer.chooses_gpus:
        chosen.pop(VISIBLE, None)
    chosen = in_force(chosen)
    deciding = {name: value for name, value in chosen.items() if name != VISIBLE}
    selected = select_gpus(reach, deciding) if chosen else None
    # Slurm sets every vendor's variable, and a job's tasks may each book a part of its GPUs.
    is_pool = selected == reach and VISIBLE in chosen and (not deciding or slurm.has_gpus(environ))
    return Choice(selected, spelled(chosen), variables, deciding, is_pool=is_pool)


def in_force(variables: Mapping[str, str]) -> dict[str, str]:
    """HIP reads CUDA_VISIBLE_DEVICES only where HIP_VISIBLE_DEVICES is unset."""
    names = (VISIBLE, HIP_VISIBLE if HIP_VISIBLE in variables else CUDA_VISIBLE)
    return {name: variables[name] for name in names if name in variables}


def spelled(variables: Mapping[str, str]) -> str:
    return " with ".join(f"{name}={value[:80] or repr('')}" for name, value in variables.items())


def select_gpus(gpus: Sequence[Gpu], variables: Mapping[str, str]) -> list[Gpu]:
    """The devices of a HIP program that can open `gpus` and has these variables."""
    indices = vgpu_shim.select_visible(variables.get(VISIBLE), [gpu.unique_id for gpu in gpus])
    listed = [gpus[index] for index in indices]
    text = variables.get(HIP_VISIBLE, variables.get(CUDA_VISIBLE))
    return listed if text is None else _select_as_hip(listed, text)


def _select_as_hip(gpus: Sequence[Gpu], text: str) -> list[Gpu]:
    """An item is an index or the start of a UUID. A wrong one ends the list, and a repeat is skipped."""
    quoted = text.strip(" ")
    if len(quoted) > 1 and quoted[0] == quoted[-1] == '"':
        text = quoted[1:-1]
    by_index = {str(index): gpu for index, gpu in enumerate(gpus)}
    selected: list[Gpu] = []
    for item in text.split(","):
        by_uuid = (gpu for gpu in gpus if item.startswith("GPU-") and _uuid(gpu).startswith(item))
        if (gpu := by_index.get(item) or next(by_uuid, None)) is None:
            break
        if gpu not in selected:
            selected.append(gpu)
    return selected


def _uuid(gpu: Gpu) -> str:
    return f"GPU-{gpu.unique_id:016x}" if gpu.unique_id else "GPU-XX"


def _in_reach(gpus: Sequence[Gpu], bounds: _Bounds) -> list[Gpu]:
    by_id = {gpu.id: gpu for gpu in gpus}
    return list(gpus) if bounds is None else [by_id[name] for name in bounds]
