"""Sizes, CU sets and device lists, by the same code that the shim runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from ._core import ffi, lib
from .errors import ParseError, from_c, quoted, to_c
from .tuples import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing import Any, Literal

UNLIMITED: int = lib.VGPU_UNLIMITED
MIN_LIMIT_BYTES: int = lib.VGPU_MIN_LIMIT_BYTES
OVERDRAFT_BYTES: int = lib.VGPU_OVERDRAFT_BYTES
_MASK_BYTES: int = lib.VGPU_MASK_BITS // 8


class Geometry(NamedTuple):
    """What decides whether a GPU honours a CU set."""

    cu_count: int
    xcd_count: int
    paired: bool


def parse_size(text: str) -> int | None:
    """Bytes; UNLIMITED for ``0``, which is the whole GPU; None for an empty string."""
    size_bytes = ffi.new("uint64_t *")
    result = lib.vgpu_size_parse(to_c(text), size_bytes)
    if result == lib.VGPU_SIZE_UNSET:
        return None
    if result in (lib.VGPU_SIZE_OK, lib.VGPU_SIZE_WHOLE_GPU):
        return int(size_bytes[0])
    hint = ffi.new("char[128]")
    lib.vgpu_size_hint(to_c(text), hint, len(hint))
    raise ParseError(f"{quoted(text)} {from_c(lib.vgpu_size_problem(result))}", from_c(hint))


def parse_switch(text: str) -> bool | None:
    """None for a blank string."""
    is_on = ffi.new("bool *")
    if not text.strip():
        return None
    if not lib.vgpu_parse_switch(to_c(text), is_on):
        raise ParseError(f"{quoted(text)} is neither on nor off", "write true or false")
    return bool(is_on[0])


def parse_task_priority(text: str) -> Literal["high", "low"] | None:
    """The value of AMD_TASK_PRIORITY. None for a blank string."""
    priority = ffi.new("uint32_t *")
    if not text.strip():
        return None
    if not lib.vgpu_parse_priority(to_c(text), priority):
        raise ParseError(f"{quoted(text)} is not a priority", "write 0 for high or 1 for low")
    return "high" if priority[0] == lib.VGPU_PRIORITY_HIGH else "low"


def reserve_bytes(limit_bytes: int) -> int:
    """The part of a limit that only the ROCm runtime's own allocations may use."""
    return int(lib.vgpu_reserve_bytes(limit_bytes))


def mask_to_c(cus: Iterable[int]) -> Any:
    bits = 0
    for cu in cus:
        if not 0 <= cu < lib.VGPU_MASK_BITS:
            raise ParseError(f"there is no CU {cu}", f"CUs are numbered from 0 to {lib.VGPU_MASK_BITS - 1}")
        bits |= 1 << cu
    return bits_to_c(bits)


def bits_to_c(cu_mask: int) -> Any:
    mask = ffi.new("struct vgpu_mask *")
    ffi.memmove(mask, cu_mask.to_bytes(_MASK_BYTES, "little"), _MASK_BYTES)
    return mask


@lru_cache(maxsize=256)
def cus_of(cu_mask: int) -> frozenset[int]:
    """The CUs of an int whose bit k is CU k. A machine's slices have few distinct masks."""
    return frozenset(cu for cu, digit in enumerate(reversed(bin(cu_mask))) if digit == "1")


def mask_from_c(mask: Any) -> frozenset[int]:
    return cus_of(int.from_bytes(ffi.buffer(mask.words), "little"))


def _check_syntax(result: int, text: str, example: str) -> None:
    if result != lib.VGPU_MASK_OK:
        problem = from_c(lib.vgpu_mask_problem(result))
        raise ParseError(f"{quoted(text)} {problem}", f"write it like {example}")


def parse_cu_list(text: str) -> frozenset[int]:
    """The CUs of ``0-75,80`` or ``0xff``."""
    cus = ffi.new("struct vgpu_mask *")
    _check_syntax(lib.vgpu_mask_parse_list(to_c(text), cus), text, "0-75 or 0xff")
    return mask_from_c(cus)


def parse_cu_mask(text: str) -> dict[int, frozenset[int]]:
    """The CUs of each GPU index in an HSA_CU_MASK value. What ROCr would silently drop is an error."""
    raw = to_c(text)
    cus, gpus = ffi.new("struct vgpu_mask *"), ffi.new("struct vgpu_mask *")
    _check_syntax(lib.vgpu_mask_parse(raw, 0, cus, gpus), text, "0:0-75 or 0:0-75;1:76-151")
    masks = {}
    for index in sorted(mask_from_c(gpus)):
        lib.vgpu_mask_parse(raw, index, cus, gpus)
        masks[index] = mask_from_c(cus)
    return masks


def format_cu_list(cus: Iterable[int]) -> str:
    """``0-75,80``; empty for no CUs."""
    text = ffi.new("char[]", 4 * lib.VGPU_MASK_BITS)
    lib.vgpu_mask_format(mask_to_c(cus), text, len(text))
    return from_c(text)


def cu_set_problem(cus: Iterable[int], geometry: Geometry) -> str | None:
    """Why the hardware would not honour this set, worded to follow its name; None if it would."""
    result = lib.vgpu_mask_check(mask_to_c(cus), ffi.new("struct vgpu_geometry *", geometry))
    return None if result == lib.VGPU_MASK_OK else from_c(lib.vgpu_mask_problem(result))


def repair_cu_set(
    cus: Iterable[int], geometry: Geometry, within: Iterable[int] | None = None
) -> frozenset[int]:
    """The nearest valid subset of ``within``, which must be valid and is by default the whole GPU."""
    mask = mask_to_c(cus)
    bound = mask_to_c(range(geometry.cu_count) if within is None else within)
    lib.vgpu_mask_confine(mask, bound, ffi.new("struct vgpu_geometry *", geometry))
    return mask_from_c(mask)


def select_visible(
    text: str | None, unique_ids: Sequence[int], slice_indices: Sequence[int] | None = None
) -> list[int]:
    """The indices that this ROCR_VISIBLE_DEVICES selects among GPUs with these KFD unique IDs (0: none).

    With `slice_indices`, it is read as the shim reads it in a slice of those GPUs.
    """
    selected = ffi.new("uint32_t[]", len(unique_ids))
    machine = (ffi.NULL if text is None else to_c(text), list(unique_ids), len(unique_ids))
    if slice_indices is None:
        count = lib.vgpu_visible_select(*machine, selected)
    else:
        own = [index for index in slice_indices if 0 <= index < len(unique_ids)]
        count = lib.vgpu_visible_select_in_slice(*machine, own, len(own), selected)
    return list(selected[0:count])
