"""`./build.sh demo`. Two tenants on one GPU: one hits its limit, and the other carries on. Then lending."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from typing import Any

import vgpu
from vgpu.base.units import GIB, MIB, format_cu_list, format_size, mask_of
from vgpu.cli import main as vgpu_main
from vgpu.cli.demo_lending import show_lending
from vgpu.cli.frame import guarded
from vgpu.diagnosis.hip import Hip
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.simulator.errors import NoRuntimeError

_MODEL = "mi300x"
_CORES_PERCENT = 25
_STORY = [("steady", "look"), ("greedy", "look"), ("steady", "work"), ("greedy", "fill"), ("steady", "work")]


def demo() -> int:
    host = open_host()
    if not host.gpus():
        print("There is no AMD GPU here.", flush=True)
        host = open_host(_MODEL)
    spec = host.machine.spec if host.machine else None
    try:
        runtime = host.runtime()
    except NoRuntimeError as error:
        print(f"Running `vgpu sim fetch`, because {error.problem}.", flush=True)
        if status := vgpu_main.main(["sim", "fetch"]):
            return status
        runtime = host.runtime()
    devices = vgpu.devices(simulate=spec)
    chosen = [devices[gpu.index] for gpu in host.choice().gpus or ()]
    device = max(chosen or devices, key=lambda device: device.free_memory_bytes)
    limit_bytes = min(16 * GIB, device.free_memory_bytes // 4 // (256 * MIB) * 256 * MIB) or 256 * MIB
    print(
        f"Using {'a simulated' if host.machine else 'the real'} {device.model or device.gfx}"
        f" ({format_size(device.memory_bytes or 0)}, {device.cus} CUs)"
        f" with the real {runtime.name} runtime.\n"
    )

    print(f"Two tenants, as under `vgpu-run --memory {limit_bytes // MIB}M --cores {_CORES_PERCENT}`:\n")
    with contextlib.ExitStack() as stack:
        slices, tenants = {}, {}
        for name in ("steady", "greedy"):
            slices[name] = stack.enter_context(
                vgpu.reserve(memory=limit_bytes, cores=_CORES_PERCENT, gpu=device.id, simulate=spec)
            )
            command = [sys.executable, "-m", "vgpu.cli.demo", "tenant"]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            tenants[name] = stack.enter_context(slices[name].popen(command, **pipes))
        for name, action in _STORY:
            print(f"  {name}  {_ask(tenants[name], action)}", flush=True)
        print(f"\n  {'TENANT':8}{'CUS':10}{'LIMIT':11}{'USED':11}REFUSALS")
        for name, held in slices.items():
            _print_usage(name, held.gpus[0], held.usage()[0])
    show_lending(runtime)
    simulate = f" --simulate {spec}" if spec else ""
    print(f"\nNext: {os.path.dirname(sys.executable)}/vgpu-run{simulate} --memory 4G --cores 25 -- COMMAND")
    return 0


def _ask(tenant: subprocess.Popen[str], action: str) -> str:
    assert tenant.stdin is not None
    assert tenant.stdout is not None
    with contextlib.suppress(BrokenPipeError):
        print(action, file=tenant.stdin, flush=True)
    if answer := tenant.stdout.readline().strip():
        return answer
    raise VgpuError(f"a tenant ended with status {tenant.wait()}", "run vgpu doctor")


def _print_usage(name: str, share: vgpu.SliceGpu, usage: vgpu.Usage) -> None:
    bar = ("#" * round(20 * usage.used_bytes / share.memory_bytes)).ljust(20, ".")
    sizes = f"{format_size(share.memory_bytes):11}{format_size(usage.used_bytes):11}"
    print(f"  {name:8}{format_cu_list(mask_of(share.cus)):10}{sizes}{usage.refusals:<10}[{bar}]")


def tenant() -> int:
    """An ordinary HIP program, which does as its stdin says."""
    hip = Hip(open_host().runtime().hip_library)
    hip.start_stream()
    total_bytes = hip.free_and_total_bytes()[1]
    for action in map(str.strip, sys.stdin):
        if action == "look":
            print(f"sees a card of {format_size(total_bytes)} with {hip.processor_count()} multiprocessors")
        elif action == "fill":
            had_bytes, refused = hip.fill(total_bytes)
            if not refused:
                raise VgpuError("the limit is not enforced", "run vgpu doctor")
            print(f"allocates all it can: {format_size(had_bytes)}, then hipErrorOutOfMemory")
        elif hip.allocate(total_bytes // 4):
            hip.check_copy()
            print(f"allocates {format_size(total_bytes // 4)}, and copies data there and back")
        else:
            raise VgpuError("the card has no memory left", "something outside any slice is using it")
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    sys.exit(
        guarded("vgpu", tenant if sys.argv[1:] == ["tenant"] else demo, failure_status=1, usage_status=2)
    )
