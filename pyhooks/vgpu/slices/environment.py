"""The variables that put a program in a slice, and those of the caller that a new slice takes over."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import vgpu_shim
from vgpu.base.options import option
from vgpu.base.units import MIB, format_cu_list
from vgpu.errors import VgpuError
from vgpu.placement.allocation import Allocation
from vgpu.placement.policy import Policy
from vgpu.registry.locations import LOGIN_SHIM
from vgpu.registry.record import Record
from vgpu_shim.tuples import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import TypeVar

    _T = TypeVar("_T")

LIMIT = "HIP_DEVICE_MEMORY_LIMIT"
MASK = "HSA_CU_MASK"
VISIBLE = "ROCR_VISIBLE_DEVICES"
HIP_VISIBLE = "HIP_VISIBLE_DEVICES"
CUDA_VISIBLE = "CUDA_VISIBLE_DEVICES"
# While HIP_VISIBLE_DEVICES has this value, no program chose it, and the shim makes it follow the other two.
DEFAULT_HIP_VISIBLE = "VGPU_DEFAULT_HIP_VISIBLE_DEVICES"

_QUEUES = "GPU_MAX_HW_QUEUES"
_HIP_DEFAULT_QUEUES = 4
_RUNTIME_QUEUES = 1  # ROCr opens one for itself
_TLS_TUNABLE = "glibc.rtld.optional_static_tls"
# Enough for jemalloc. It comes out of every thread's stack, so more would break small ones.
_TLS_BYTES = 4096


def grant_variables(allocations: Sequence[Allocation]) -> dict[str, str]:
    """The variables that spell a grant."""
    limits = [f"{allocation.memory_bytes // MIB}m" for allocation in allocations]
    variables = {
        VISIBLE: ",".join(allocation.gpu.visible_token for allocation in allocations),
        LIMIT: limits[0],
    }
    if len(set(limits)) > 1:
        variables.update((f"{LIMIT}_{position}", limit) for position, limit in enumerate(limits))
    masks = [
        f"{position}:{format_cu_list(allocation.cu_mask)}"
        for position, allocation in enumerate(allocations)
        if allocation.cu_mask not in (0, allocation.gpu.all_cus_mask)
    ]
    if masks:
        variables[MASK] = ";".join(masks)
    return variables


def slice_variables(record: Record, policy: Policy, base: Mapping[str, str]) -> dict[str, str]:
    """All that a slice adds to the environment `base`, apart from the shim."""
    # Ray refuses to start where only ROCR_VISIBLE_DEVICES is set.
    variables = {**record.variables, HIP_VISIBLE: index_list(range(len(record.allocations)))}
    # A GPU's queue slots serve all its tenants, so a small slice takes only its share of them.
    queues = min(one.gpu.queue_slots * one.cus // one.gpu.cus for one in record.allocations) - _RUNTIME_QUEUES
    if queues < _HIP_DEFAULT_QUEUES and not base.get(_QUEUES):
        variables[_QUEUES] = str(max(1, queues))
    if record.report_cus is not None:
        variables["VGPU_REPORT_CUS"] = record.report_cus
    if policy.card_cus_for:
        names = [*policy.card_cus_for, *filter(None, base.get("VGPU_CARD_CUS_FOR", "").split(","))]
        variables["VGPU_CARD_CUS_FOR"] = ",".join(dict.fromkeys(names))
    return variables


def index_list(indices: Iterable[int]) -> str:
    return ",".join(map(str, indices))


def without_grant_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Drop an inherited mask and limits: their indices count the GPUs of the caller, not of the slice."""
    return {
        name: value
        for name, value in environ.items()
        if name != MASK and name.rstrip("0123456789") not in (LIMIT, f"{LIMIT}_")
    }


def shim_variables(link: Path, caller: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    """The caller's audit libraries stay whatever `base` says: they hold it to the slices that it is in."""
    libraries = [str(link), *audit_libraries(caller), *audit_libraries(base)]
    return {
        "LD_AUDIT": ":".join(dict.fromkeys(libraries)),
        "GLIBC_TUNABLES": with_static_tls(base.get("GLIBC_TUNABLES", "")),
    }


def slice_links(environ: Mapping[str, str]) -> list[Path]:
    """The slices in LD_AUDIT, innermost first."""
    return [path for path in map(Path, audit_libraries(environ)) if path.name == vgpu_shim.LINK_NAME]


def parsed(name: str, text: str, parse: Callable[[str], _T]) -> _T:
    """A variable's value, by one of the shim's own parsers, so that both take it to mean the same."""
    try:
        return parse(text)
    except vgpu_shim.ShimError as error:
        raise VgpuError(f"{name}: {error.problem}", error.hint) from error


def inherited_priority(environ: Mapping[str, str]) -> vgpu_shim.Priority | None:
    """Inside a slice only the grant counts, so HAMi's variable is carried into it."""
    return parsed("AMD_TASK_PRIORITY", environ.get("AMD_TASK_PRIORITY", ""), vgpu_shim.parse_task_priority)


def inherited_oversubscribe(environ: Mapping[str, str]) -> bool:
    return bool(parsed("HIP_OVERSUBSCRIBE", environ.get("HIP_OVERSUBSCRIBE", ""), vgpu_shim.parse_switch))


def ignored_limit_warnings(environ: Mapping[str, str]) -> list[str]:
    """HAMi's variable has no force without an audit library."""
    value = environ.get(LIMIT, "").strip()
    is_ignored = value and not audit_libraries(environ)
    return [f"ignoring {LIMIT}={value} (set the limit with {option('memory')})"] if is_ignored else []


def with_static_tls(tunables: str) -> str:
    """Under any auditor glibc keeps too little static TLS for jemalloc. A larger setting is left alone."""
    settings = [setting for setting in tunables.split(":") if setting]
    kept = [setting for setting in settings if setting.partition("=")[0] != _TLS_TUNABLE]
    for setting in reversed(settings):
        if setting not in kept:
            with contextlib.suppress(ValueError):
                if int(setting.partition("=")[2], 0) >= _TLS_BYTES:
                    return tunables
            break
    return ":".join([*kept, f"{_TLS_TUNABLE}={_TLS_BYTES}"])


def is_login(environ: Mapping[str, str]) -> bool:
    """Whether `vgpu setup --all-users` has set the variables, and no slice has since."""
    return environ.get("LD_AUDIT") == str(LOGIN_SHIM)


def audit_libraries(environ: Mapping[str, str]) -> list[str]:
    """Without the login's shim: a slice that is booked from a login lies beside the login's, not in it."""
    return [path for path in environ.get("LD_AUDIT", "").split(":") if path not in ("", str(LOGIN_SHIM))]
