"""Where the native libraries are, and a typed face for the code that Python shares with the shim."""

from __future__ import annotations

from pathlib import Path

from .changes import set_limit, set_overdraft
from .errors import NewerRegionError, ParseError, RegionError, ShimError
from .grant import (
    GRANT_NAME,
    LEDGER_NAME,
    LINK_NAME,
    MAX_GPUS,
    MAX_NESTING,
    GpuGrant,
    Grant,
    hold,
    is_held,
    read_grant,
    write_slice,
)
from .ledger import (
    LEDGER_MAPPING_BYTES,
    MAX_PROCESSES,
    EnvironmentGrant,
    GpuUsage,
    ProcessUsage,
    Refusal,
    Usage,
    Use,
    ledger_bytes,
    read_environment_grant,
    read_ledger,
)
from .parsing import (
    MIN_LIMIT_BYTES,
    OVERDRAFT_BYTES,
    UNLIMITED,
    Geometry,
    cu_set_problem,
    format_cu_list,
    parse_cu_list,
    parse_cu_mask,
    parse_size,
    parse_switch,
    parse_task_priority,
    repair_cu_set,
    reserve_bytes,
    select_visible,
)
from .tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from .grant import Priority
else:

    def __getattr__(name: str) -> object:
        if name != "Priority":
            raise AttributeError(f"module 'vgpu_shim' has no attribute {name!r}")
        from typing import Literal  # too slow to import at every start

        return Literal["high", "low"]


__all__ = [
    "GRANT_NAME",
    "LEDGER_MAPPING_BYTES",
    "LEDGER_NAME",
    "LINK_NAME",
    "MAX_GPUS",
    "MAX_NESTING",
    "MAX_PROCESSES",
    "MIN_LIMIT_BYTES",
    "OVERDRAFT_BYTES",
    "UNLIMITED",
    "EnvironmentGrant",
    "Geometry",
    "GpuGrant",
    "GpuUsage",
    "Grant",
    "NewerRegionError",
    "ParseError",
    "Priority",
    "ProcessUsage",
    "Refusal",
    "RegionError",
    "ShimError",
    "Usage",
    "Use",
    "cu_set_problem",
    "format_cu_list",
    "hold",
    "is_held",
    "ledger_bytes",
    "parse_cu_list",
    "parse_cu_mask",
    "parse_size",
    "parse_switch",
    "parse_task_priority",
    "preload_path",
    "read_environment_grant",
    "read_grant",
    "read_ledger",
    "repair_cu_set",
    "reserve_bytes",
    "select_visible",
    "set_limit",
    "set_overdraft",
    "shim_path",
    "simulator_path",
    "write_slice",
]


def shim_path() -> Path:
    """The LD_AUDIT library."""
    return Path(__file__).resolve().with_name("libvgpu.abi3.so")


def preload_path() -> Path:
    """The library for a container's /etc/ld.so.preload, which brings back a lost LD_AUDIT."""
    return Path(__file__).resolve().with_name("libvgpupreload.abi3.so")


def simulator_path() -> Path:
    """The LD_PRELOAD library that stands in for the kernel driver."""
    return Path(__file__).resolve().with_name("libvgpusim.abi3.so")
