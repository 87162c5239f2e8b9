"""The admin's caps on what one user's slices may hold together."""

from collections.abc import Callable

from vgpu.base.options import option
from vgpu.base.units import format_count, format_size
from vgpu.base.users import user_name
from vgpu.errors import NoRoomError
from vgpu.placement.allocation import Allocation, Booking
from vgpu.placement.policy import Policy
from vgpu.placement.room import Allowance, peak_total
from vgpu.request.parse import Request
from vgpu_shim import MIN_LIMIT_BYTES

LOGIN_NAME = "login"


class OverCapError(NoRoomError):
    """The machine has room, but the user's cap does not."""


def find_allowance(uid: int, held: list[Booking], request: Request, policy: Policy) -> Allowance:
    """Raises OverCapError if the request leaves its memory to the allowance, and there is none."""
    caps = policy.caps_for(uid)
    memory_bytes, cores_percent = caps.memory_bytes, caps.cores_percent
    if (cap_bytes := memory_bytes) is not None:
        memory_bytes = (cap_bytes - _total(held, lambda one: one.held_bytes)) // request.gpu_count
        if request.memory is None and memory_bytes < MIN_LIMIT_BYTES:
            fix = "end a slice" if held else "ask the admin"
            if any(booking.slice_name == LOGIN_NAME for booking in held):
                fix = f"give {option('memory')} to take it from the login's slice, or {fix}"
            raise _over_cap(uid, "any memory", format_size(cap_bytes), held, fix)
    if cores_percent is not None:
        cores_percent = (cores_percent * 100 - _total(held, _core_hundredths)) // (100 * request.gpu_count)
    return Allowance(memory_bytes, cores_percent)


def check_caps(uid: int, held: list[Booking], new: list[Booking], policy: Policy) -> None:
    caps = policy.caps_for(uid)
    if caps.slices is not None and len({booking.slice_name for booking in held}) >= caps.slices:
        raise _over_cap(uid, "another slice", format_count(caps.slices, "slice"), held, "end one")
    check_memory_cap(uid, held, new, policy)
    check_cores_cap(uid, held, new, policy)


def check_cores_cap(uid: int, held: list[Booking], new: list[Booking], policy: Policy) -> None:
    caps = policy.caps_for(uid)
    if caps.cores_percent is not None and _total([*held, *new], _core_hundredths) > caps.cores_percent * 100:
        wanted = format_count(sum(booking.allocation.cus for booking in new), "CU")
        raise _over_cap(
            uid, wanted, f"{caps.cores_percent} % of a GPU's CUs", held, f"lower {option('cores')}"
        )


def check_memory_cap(uid: int, held: list[Booking], new: list[Booking], policy: Policy) -> None:
    cap_bytes = policy.caps_for(uid).memory_bytes
    if cap_bytes is not None and _total([*held, *new], lambda one: one.held_bytes) > cap_bytes:
        wanted = format_size(sum(booking.allocation.memory_bytes for booking in new))
        raise _over_cap(uid, wanted, format_size(cap_bytes), held, f"lower {option('memory')}")


def _core_hundredths(allocation: Allocation) -> int:
    """Of a percent, rounded down, so that four quarters are never more than a whole."""
    return allocation.exclusive * allocation.cus * 10000 // (allocation.gpu.cus or 1 << 30)


def _total(bookings: list[Booking], amount: Callable[[Allocation], int]) -> int:
    return peak_total((booking.turn, amount(booking.allocation)) for booking in bookings)


def _over_cap(uid: int, wanted: str, cap: str, held: list[Booking], fix: str) -> OverCapError:
    problem = f"cannot reserve {wanted}: the admin file allows {user_name(uid)} {cap} in all"
    if held:
        names = ", ".join(dict.fromkeys(booking.slice_name for booking in held))
        held_size = format_size(_total(held, lambda one: one.held_bytes))
        held_cus = _total(held, lambda one: one.exclusive * one.cus)
        problem += f", and {held_size} and {format_count(held_cus, 'CU')} are held by {names}"
    return OverCapError(problem, fix)
