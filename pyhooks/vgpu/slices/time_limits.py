"""A slice's time limit and idle timeout, from its request and the admin file. countdown.py acts on them."""

from __future__ import annotations

import math

from vgpu.base.options import option
from vgpu.base.units import format_duration
from vgpu.base.users import user_name
from vgpu.errors import VgpuError
from vgpu.placement.policy import UserCaps
from vgpu.registry.record import Record
from vgpu_shim.tuples import NamedTuple


class TimeLimits(NamedTuple):
    """What a user asked for. None says nothing, and infinity is no limit."""

    time_seconds: float | None = None
    idle_timeout_seconds: float | None = None


def parse_time_limits(time: object, idle_timeout: object) -> TimeLimits:
    if time is None and idle_timeout is None:
        return TimeLimits()
    from vgpu.request.durations import parse_duration

    return TimeLimits(
        None if time is None else parse_duration(time, option("time"), least_seconds=1),
        None if idle_timeout is None else parse_duration(idle_timeout, option("idle_timeout"), 1),
    )


def with_defaults(asked: TimeLimits, caps: UserCaps) -> TimeLimits:
    return TimeLimits(
        asked.time_seconds or min(caps.time_seconds, caps.max_time_seconds),
        asked.idle_timeout_seconds or min(caps.idle_timeout_seconds, caps.max_idle_timeout_seconds),
    )


def check_maxima(asked: TimeLimits, caps: UserCaps, uid: int) -> None:
    for name, seconds, most_seconds in (
        ("time", asked.time_seconds, caps.max_time_seconds),
        ("idle_timeout", asked.idle_timeout_seconds, caps.max_idle_timeout_seconds),
    ):
        if seconds is not None and seconds > most_seconds:
            wanted = "unlimited" if seconds == math.inf else format_duration(seconds)
            raise VgpuError(
                f"cannot use {option(name, wanted)}: the admin file allows {user_name(uid)}"
                f" {format_duration(most_seconds)} at most",
                "lower it, or ask the admin",
            )


def with_time_limits(content: Record, asked: TimeLimits) -> Record:
    def chosen(seconds: float | None, present_seconds: float | None) -> float | None:
        return None if seconds == math.inf else seconds or present_seconds

    return content._replace(
        time_limit_seconds=chosen(asked.time_seconds, content.time_limit_seconds),
        idle_timeout_seconds=chosen(asked.idle_timeout_seconds, content.idle_timeout_seconds),
    )
