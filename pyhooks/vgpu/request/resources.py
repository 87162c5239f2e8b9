"""Requests written as Kubernetes resources, with the meanings and defaults that HAMi gives them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from vgpu.base.text import closest
from vgpu.base.units import MIB, WHOLE, Share, format_size
from vgpu.request.values import RequestError, bad_value, parse_size, show
from vgpu_shim import MIN_LIMIT_BYTES
from vgpu_shim.tuples import NamedTuple

_AMD_COUNT = "amd.com/gpu"
_AMD_MEMORY = "amd.com/gpumem"
_AMD_MEMORY_PERCENT = "amd.com/gpumem-percentage"
_AMD_CORES = "amd.com/gpucores"
_MT_COUNT = "mthreads.com/vgpu"
_MT_MEMORY = "mthreads.com/sgpu-memory"
_MT_CORES = "mthreads.com/sgpu-core"
RESOURCES = (_AMD_COUNT, _AMD_MEMORY, _AMD_MEMORY_PERCENT, _AMD_CORES, _MT_COUNT, _MT_MEMORY, _MT_CORES)

_MT_UNIT_BYTES = 512 * MIB
_MT_CORES_PER_GPU = 16
_SUSPECT_BYTES = 100 * MIB  # so little that the writer may have meant GiB
_IMPLAUSIBLE_BYTES = 1 << 40  # more than any GPU: the writer meant a size, not a count of units
_DECIMAL_EXPONENTS = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = r"([+-]?)([0-9]{0,30})(?:\.([0-9]{0,30}))?(?:([KMGTPE])i|[eE]([+-]?[0-9]{1,2})|([numkMGTPE]?))"


class Sizing(NamedTuple):
    """The part of a request that resources can state. None is not stated."""

    gpu_count: int | None = None
    memory: int | Share | None = None
    cores: Share | None = None
    notes: tuple[str, ...] = ()


def is_amd_resource(name: str) -> bool:
    return name.lower().startswith(("amd.", "mthreads."))


def is_gpu_resource(name: str) -> bool:
    """Whether a resource is ours to understand, also if it is misspelt. AMD has others, such as its NICs."""
    if is_amd_resource(name):
        return re.search("gp|gu|mem|core", name.lower()) is not None
    return "/" in name and closest(name, RESOURCES, 0.9) is not None


def read_resources(limits: Mapping[str, object]) -> Sizing:
    """What `limits` state, before defaults. A `gpu_count` of 0 asks for no GPU."""
    for name in limits:
        if name not in RESOURCES:
            meant = closest(name, RESOURCES, 0.75)
            fix = f"did you mean {meant}?" if meant else f"choose from {', '.join(RESOURCES)}"
            raise RequestError(f"unknown resource {show(name)}", fix)
    if len({name.partition("/")[0] for name in limits}) > 1:
        raise RequestError("amd.com and mthreads.com resources are mixed", "keep one family")
    sizing = _read_mthreads(limits) if _is_mthreads(limits) else _read_amd(limits)
    if sizing.gpu_count == 0 and (sizing.memory or sizing.cores):
        count_name = _MT_COUNT if _is_mthreads(limits) else _AMD_COUNT
        raise RequestError(f"{count_name} is 0, but memory or cores are asked for", f"set {count_name} to 1")
    return sizing


def with_defaults(sizing: Sizing, limits: Mapping[str, object]) -> Sizing:
    """HAMi gives all of whatever is left out, except that Moore Threads' memory alone holds no cores."""
    if not _is_mthreads(limits):
        return sizing._replace(memory=sizing.memory or WHOLE, cores=sizing.cores or WHOLE)
    if _MT_COUNT in limits and ((sizing.gpu_count or 0) > 1 or sizing.memory is None):
        ignored = [name for name in (_MT_MEMORY, _MT_CORES) if name in limits]
        if ignored:
            why = f"{_MT_COUNT} is above 1" if sizing.gpu_count != 1 else f"{_MT_MEMORY} is not given"
            note = f"ignoring {' and '.join(ignored)}: as in HAMi, GPUs are given whole when {why}"
            return sizing._replace(memory=WHOLE, cores=WHOLE, notes=(note,))
    return sizing if sizing.memory else sizing._replace(memory=WHOLE, cores=sizing.cores or WHOLE)


def parse_quantity(value: object, rounds_up: bool = False) -> int | None:
    """A Kubernetes quantity (`16k`, `4Ki`, `1e3`, `2000m`) that is or becomes a whole number, else None."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    match = re.fullmatch(_QUANTITY, str(value).strip()) if isinstance(value, (str, float)) else None
    if not match or not (match[2] or match[3]):
        return None
    sign, integer, fraction, binary, exponent, decimal = match.groups("")
    power = (int(exponent) if exponent else _DECIMAL_EXPONENTS[decimal]) - len(fraction)
    digits = int(sign + integer + fraction) << (10 * " KMGTPE".index(binary or " "))
    number, remainder = divmod(digits * 10 ** max(power, 0), 10 ** max(-power, 0))
    return None if remainder and not rounds_up else int(number) + bool(remainder)


def _is_mthreads(limits: Mapping[str, object]) -> bool:
    return any(name.startswith("mthreads.com/") for name in limits)


def _read_amd(limits: Mapping[str, object]) -> Sizing:
    memory_percent = _number(limits, _AMD_MEMORY_PERCENT, 1, 100, "a percentage")
    cores = _number(limits, _AMD_CORES, 1, 100, "a percentage")
    memory_bytes = _memory_bytes(limits, _AMD_MEMORY, MIB, "MiB")
    notes = []
    if memory_bytes and memory_percent:
        notes.append(f"ignoring {_AMD_MEMORY_PERCENT}: {_AMD_MEMORY} wins")
    if 0 < memory_bytes < _SUSPECT_BYTES:
        units = memory_bytes // MIB
        notes.append(
            f"{_AMD_MEMORY} counts MiB, so this is {units} MiB (write {units << 10} for {units} GiB)"
        )
    return Sizing(
        gpu_count=_gpu_count(limits, _AMD_COUNT),
        memory=memory_bytes or (Share(memory_percent) if memory_percent else None),
        cores=Share(cores) if cores else None,
        notes=tuple(notes),
    )


def _read_mthreads(limits: Mapping[str, object]) -> Sizing:
    gpu_count = _gpu_count(limits, _MT_COUNT)
    # HAMi's webhook rewrites a request for several cards to their total.
    cores = _number(limits, _MT_CORES, 0, _MT_CORES_PER_GPU * (gpu_count or 1), "sixteenths of a GPU")
    return Sizing(
        gpu_count=gpu_count,
        memory=_memory_bytes(limits, _MT_MEMORY, _MT_UNIT_BYTES, "units of 512 MiB") or None,
        cores=Share(cores, _MT_CORES_PER_GPU) if cores else None,
    )


def _gpu_count(limits: Mapping[str, object], name: str) -> int | None:
    if name not in limits:
        return None
    count = parse_quantity(limits[name])
    if count is None or not 0 <= count < 1 << 31:
        parts = f"{_AMD_MEMORY} and {_AMD_CORES}" if name == _AMD_COUNT else f"{_MT_MEMORY} and {_MT_CORES}"
        raise bad_value(
            name, limits[name], "it counts whole GPUs", f"for part of one, write 1 and add {parts}"
        )
    return count


def _number(limits: Mapping[str, object], name: str, least: int, most: int, meaning: str) -> int | None:
    if name not in limits:
        return None
    number = parse_quantity(limits[name])
    if number is None or not least <= number <= most:
        why = f"it is {meaning}, a bare whole number from {least} to {most}"
        raise bad_value(name, limits[name], why, f"write {most // 4} for a quarter")
    return number


def _memory_bytes(limits: Mapping[str, object], name: str, unit_bytes: int, unit: str) -> int:
    """0 where it is absent or 0, both of which mean all."""
    value = limits.get(name, 0)
    units = parse_quantity(value)
    if units is not None and (units == 0 or MIN_LIMIT_BYTES <= units * unit_bytes < _IMPLAUSIBLE_BYTES):
        return units * unit_bytes
    why = f"it is a whole number of {unit}"
    meant_bytes = 16 << 30
    if units is not None and 0 < units < 1 << 64:
        why = f"it counts {unit}, so this is {format_size(units * unit_bytes)}"
    if units is not None and 0 < units * unit_bytes < MIN_LIMIT_BYTES:
        why += ", too little to start the runtime"
        meant_bytes = units << 30
    elif isinstance(value, (str, int)):
        try:
            meant_bytes = parse_size(value, name) or meant_bytes
        except RequestError:
            if units is not None and 0 < units * MIB < _IMPLAUSIBLE_BYTES:
                meant_bytes = units * MIB
    meant_units = max(1, meant_bytes // unit_bytes)
    raise bad_value(name, value, why, f"write {meant_units} for {format_size(meant_units * unit_bytes)}")
