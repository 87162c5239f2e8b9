"""A test's own machine and state folder, and the ways to start a client on it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import vgpu_shim
from support import DEADLINE_SECONDS, wait_for
from support.client import Client, Route
from support.toolchain import Toolchain
from vgpu.hardware.topology import read_gpus
from vgpu.host import open_host
from vgpu.simulator.load import Load
from vgpu.simulator.runtime import Runtime

SCRIPTS = Path(sys.executable).parent
ACQUIRE_VM = 0x40084B15
STATIC_TLS_TUNABLE = "glibc.rtld.optional_static_tls=4096"
_NOT_INHERITED = (
    "VGPU_",
    "HIP_",
    "HSA_",
    "ROC",
    "LIBHIP_",
    "AMD_",
    "GPU_",
    "CUDA_",
    "SLURM_",
    "LD_",
    "GLIBC_",
)

Variable = str | Path | None


def changed(environment: Mapping[str, str], variables: Mapping[str, Variable]) -> dict[str, str]:
    """None removes a variable."""
    return {name: str(value) for name, value in {**environment, **variables}.items() if value is not None}


def application_bytes(limit_bytes: int) -> int:
    """What a program's own allocations may take of a limit."""
    return limit_bytes - vgpu_shim.reserve_bytes(limit_bytes)


def kfd_vram_bytes(sysroot: Path, gpu_id: int, pids: Iterable[int]) -> int:
    """The driver's books as sysfs shows them, which is all that a real GPU offers."""
    total_bytes = 0
    for pid in set(pids):
        try:
            total_bytes += int((sysroot / f"sys/class/kfd/kfd/proc/{pid}/vram_{gpu_id}").read_text())
        except OSError:
            continue
    return total_bytes


class Launcher:
    """Starts clients in `environment`. Keyword arguments in capitals change that; None removes."""

    def __init__(self, bench: Bench, environment: dict[str, str], ledger_path: Path | None = None) -> None:
        self.bench = bench
        self.environment = environment
        self.ledger_path = ledger_path or Path()

    def usage(self) -> vgpu_shim.Usage:
        with self.ledger_path.open("rb") as file:
            return vgpu_shim.read_ledger(file.fileno())

    def client(
        self, *, program: Path | None = None, launcher: Sequence[str | Path] = (), **variables: Variable
    ) -> Client:
        command = [*launcher, program or self.bench.program]
        return self.bench.start(command, changed(self.environment, variables))

    def light_client(self, **options: Any) -> tuple[Client, Route]:
        """A client that has opened the driver and started no runtime."""
        client = self.client(**options)
        return client, self.bench.open_driver(client)

    def load(self, launcher: Sequence[str | Path] = ()) -> Load:
        """A HIP program whose launches take time on a machine with a clock. It ends with the test."""
        return self.bench.cleanup.enter_context(Load(self.environment, launcher))

    def run(self, *command: str | Path, **variables: Variable) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            env=changed(self.environment, variables),
            cwd=self.bench.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=2 * DEADLINE_SECONDS,
        )


class Slice(Launcher):
    """A slice folder made directly with vgpu_shim: no registry and no supervisor."""

    def __init__(self, bench: Bench, grant: vgpu_shim.Grant, variables: Mapping[str, str]) -> None:
        self.grant = grant
        self.folder = Path(tempfile.mkdtemp(prefix="slice-", dir=bench.folder))
        self.grant_path = self.folder / vgpu_shim.GRANT_NAME
        self.ledger_path = self.folder / vgpu_shim.LEDGER_NAME
        self.link = self.folder / vgpu_shim.LINK_NAME
        with self.grant_path.open("xb+") as grant_file, self.ledger_path.open("xb+") as ledger_file:
            vgpu_shim.write_slice(grant_file.fileno(), ledger_file.fileno(), grant, variables)
        self.link.symlink_to(vgpu_shim.shim_path())
        loading = {"LD_AUDIT": self.link, "GLIBC_TUNABLES": STATIC_TLS_TUNABLE}
        super().__init__(bench, changed(bench.environment, {**variables, **loading}), self.ledger_path)

    def resize(self, limit_bytes: int, position: int = 0) -> None:
        with self.grant_path.open("rb+") as file:
            vgpu_shim.set_limit(file.fileno(), self.grant.gpus[position].gpu_id, limit_bytes)

    def ledger_bytes(self, position: int = 0) -> int:
        """What the shim believes. Compare it with `Bench.used_bytes`."""
        usage = self.usage().gpus.get(self.grant.gpus[position].gpu_id)
        return usage.use.used_bytes if usage else 0


class Bench(Launcher):
    """Its own `client` and `run` have no shim. With no `spec`, the machine is the real one."""

    def __init__(self, spec: str | None, runtime: Runtime, toolchain: Toolchain, folder: Path) -> None:
        self.spec = spec
        self.runtime = runtime
        self.toolchain = toolchain
        self.folder = folder
        self.state = folder / "state"
        self.cleanup = ExitStack()
        self._clients: list[Client] = []
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        # What vgpu's commands get: they add the simulator themselves.
        self.command_environment = changed(
            inherited,
            {
                "PATH": f"{SCRIPTS}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
                "VGPU_STATE_DIR": self.state,
                "VGPU_ROCM_PATH": runtime.prefix,
                "VGPU_ADMIN_FILE": folder / "admin.toml",
                "VGPU_SIMULATE": spec,
            },
        )
        (folder / "admin.toml").touch()
        host = open_host(spec, self.command_environment)
        self.machine = host.machine
        self.sysroot = host.sysroot
        self.gpus = read_gpus(self.sysroot)
        if self.machine:
            super().__init__(self, self.machine.environment(self.command_environment, runtime))
        else:
            libraries = {"LD_LIBRARY_PATH": runtime.library_folder}
            super().__init__(self, changed(self.command_environment, libraries))

    @property
    def program(self) -> Path:
        return self.toolchain.client()

    def start(self, command: Sequence[str | Path], environment: Mapping[str, str], **options: Any) -> Client:
        """Any command that ends in the client. It is killed when the test ends."""
        self._clients.append(Client.start(command, environment, cwd=self.folder, **options))
        return self._clients[-1]

    def make_slice(
        self,
        limit_bytes: int | Sequence[int],
        cus: Iterable[int] | None = None,
        *,
        gpus: Sequence[int] | None = None,
        variables: Mapping[str, str] | None = None,
        **grant_fields: Any,
    ) -> Slice:
        """One limit for each GPU: the first ones, or those in `gpus`. Only `variables` are exported."""
        limits = [limit_bytes] if isinstance(limit_bytes, int) else limit_bytes
        granted = None if cus is None else frozenset(cus)
        shares = tuple(
            vgpu_shim.GpuGrant(self.gpus[index].gpu_id, limit, granted)
            for index, limit in zip(gpus or range(len(limits)), limits, strict=True)
        )
        return Slice(self, vgpu_shim.Grant("test", shares, **grant_fields), variables or {})

    def hami(self, **variables: Variable) -> Launcher:
        """The installed shim and these variables alone, as HAMi's device plugin starts a container."""
        ledger_path = self.folder / "cache"
        base = {"LD_AUDIT": vgpu_shim.shim_path(), "HIP_DEVICE_MEMORY_SHARED_CACHE": ledger_path}
        return Launcher(self, changed(self.environment, {**base, **variables}), ledger_path)

    def hami_client(self, **variables: Variable) -> Client:
        return self.hami(**variables).client()

    def run_client(self, *options: str, **variables: Variable) -> Client:
        """A client under `vgpu-run OPTIONS --`; its `process` is the supervisor."""
        launcher = [SCRIPTS / "vgpu-run", *options, "--"]
        return Launcher(self, self.command_environment).client(launcher=launcher, **variables)

    def run_load(self, *options: str) -> Load:
        """A load under `vgpu-run OPTIONS --`."""
        return Launcher(self, self.command_environment).load([SCRIPTS / "vgpu-run", *options, "--"])

    def vgpu(self, *arguments: str | Path, **variables: Variable) -> subprocess.CompletedProcess[str]:
        return Launcher(self, self.command_environment).run(SCRIPTS / "vgpu", *arguments, **variables)

    def vgpu_run(self, *arguments: str | Path, **variables: Variable) -> subprocess.CompletedProcess[str]:
        return Launcher(self, self.command_environment).run(SCRIPTS / "vgpu-run", *arguments, **variables)

    def open_driver(self, client: Client, gpu: int = 0, kfd: int | None = None) -> Route:
        """VRAM by raw ioctls, with no runtime to start. `route.extra >> 32` is the descriptor of /dev/kfd."""
        kfd = client.open("/dev/kfd") if kfd is None else kfd
        render_node = client.open(f"/dev/dri/renderD{self.gpus[gpu].render_minor}")
        error, _ = client.ioctl(kfd, ACQUIRE_VM, "II", render_node, self.gpus[gpu].gpu_id)
        if error:
            raise OSError(error, f"ACQUIRE_VM failed; stderr:\n{client.stderr}")
        return Route("kfd_allocate", "kfd_free", kfd << 32 | self.gpus[gpu].gpu_id)

    def used_bytes(self, gpu: int = 0) -> int:
        """The driver's figure for this test's processes."""
        if self.machine:
            return self.machine.books().gpus[gpu].vram_bytes
        return kfd_vram_bytes(self.sysroot, self.gpus[gpu].gpu_id, self.pids())

    def room_bytes(self, limit_bytes: int, gpu: int = 0) -> int:
        """What a slice that is alone on the GPU should report as free, by the driver's figure."""
        return (application_bytes(limit_bytes) - self.used_bytes(gpu)) >> 21 << 21

    def peak_bytes(self, gpu: int = 0) -> int:
        """The most that the driver ever held. A real one keeps no peak, so there it is the present use."""
        return self.machine.books().gpus[gpu].peak_vram_bytes if self.machine else self.used_bytes(gpu)

    def wait_for_use(self, expected_bytes: int, gpu: int = 0) -> None:
        wait_for(lambda: self.used_bytes(gpu) == expected_bytes, f"the driver to hold {expected_bytes} bytes")

    def pids(self) -> list[int]:
        return [member.pid for client in self._clients for member in client.family()]

    def close(self) -> None:
        self.cleanup.close()
        for client in self._clients:
            client.close()
        shutil.rmtree(self.folder, ignore_errors=True)
