"""A simulated machine: a folder that all of its processes share, with no daemon behind it."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vgpu_shim
from vgpu.hardware import catalogue
from vgpu.simulator import layout
from vgpu.simulator.errors import NoRuntimeError, SimulatorError
from vgpu.simulator.libraries import link_folder, search_folder
from vgpu.simulator.runtime import FETCHED_VERSION, Runtime, find_runtime
from vgpu.simulator.spec import parse_spec

# Every vgpu-run imports this module, so ctypes and the tree builder are imported only where needed.
if TYPE_CHECKING:
    from vgpu.simulator.books import Allocation, Books

_ONLY_IF_IDLE, _EVEN_IF_IN_USE = False, True


class Machine:
    """`spec` names it from any working folder, and `sysroot` holds its sys/ and dev/."""

    def __init__(self, spec: str, folder: Path) -> None:
        self.spec = spec
        self.folder = folder
        self.name = folder.name
        self.sysroot = folder / layout.SYSROOT

    def __repr__(self) -> str:
        return f"Machine({self.spec!r}, {self.folder!r})"

    @property
    def has_clock(self) -> bool:
        """Whether launches take time, as on `mi300x+clock`."""
        return (self.folder / layout.CLOCK).exists()

    def environment(
        self, base: Mapping[str, str], runtime: Runtime | None = None, hidden_gpus: Iterable[int] = ()
    ) -> dict[str, str]:
        """`base`, changed so that a program finds this machine and a ROCm runtime that knows its GPUs."""
        runtime = self.find_runtime(base) if runtime is None else self._checked(runtime)
        environment = self.driver_environment(base, hidden_gpus)
        if not runtime.is_system_wide:
            folder = str(search_folder(runtime, self.folder))
            others = [
                entry for entry in base.get("LD_LIBRARY_PATH", "").split(":") if entry not in ("", folder)
            ]
            environment["LD_LIBRARY_PATH"] = ":".join([*others, folder])
        return environment

    def driver_environment(self, base: Mapping[str, str], hidden_gpus: Iterable[int] = ()) -> dict[str, str]:
        """As `environment`, for a program that brings its own runtime or needs none."""
        library = vgpu_shim.simulator_path()
        if not library.is_file():
            raise SimulatorError(f"the simulated driver {library} is missing", "reinstall vgpu")
        # It goes last: it stands in for the kernel, and other preloaded libraries pass calls on to it.
        preloaded = base.get("LD_PRELOAD", "").replace(":", " ").split()
        others = [entry for entry in preloaded if os.path.basename(entry) != library.name]
        environment = {
            **base,
            "LD_PRELOAD": ":".join([*others, self._preloadable(library)]),
            "VGPU_SIM_MACHINE": str(self.folder),
        }
        if hidden := [str(self._gpu_records()[gpu][1]) for gpu in hidden_gpus]:
            environment["VGPU_SIM_HIDDEN"] = ",".join(hidden)
        return environment

    def find_runtime(self, environ: Mapping[str, str] = os.environ) -> Runtime:
        """A runtime that knows this machine's GPUs."""
        model = self._newest_model()
        return self._checked(find_runtime(environ, model.oldest_rocm if model else ()))

    def books(self) -> Books:
        from vgpu.simulator import books, driver

        return books.parse_books(driver.read_records(self.folder, "write_books"))

    def allocations(self) -> list[Allocation]:
        """Every buffer of every live process."""
        from vgpu.simulator import books, driver

        return [books.Allocation(*fields) for _, *fields in driver.read_records(self.folder, "write_buffers")]

    def refresh_sysfs(self) -> None:
        """Bring the usage files under `sysroot` up to date. A program on the machine needs no such call."""
        self._check("refresh_sysfs")

    def reset(self) -> None:
        """Forget peaks, past queues, graphics memory, injected faults and failed resets."""
        from vgpu.simulator import resets

        self._check("reset", _ONLY_IF_IDLE)
        resets.revive(self.folder, set(self.card_addresses()))

    def reset_peaks(self) -> None:
        self._check("reset_peaks")

    def hold_for_graphics(self, gpu: int, size_bytes: int) -> None:
        """Set how much VRAM a desktop holds. KFD's figure of free memory does not see it."""
        self._check("hold_for_graphics", gpu, size_bytes)

    def fail_next(self, call: str, error: int, count: int = 1) -> None:
        """Fail the next ioctls of a name, in any process. Of ALLOC_MEMORY_OF_GPU, only VRAM requests."""
        self._check("fail", call.encode(), error, count)

    def delay(self, call: str, seconds: float) -> None:
        """Make every ioctl of a name sleep before it acts; 0 ends that."""
        self._check("delay", call.encode(), round(seconds * 1e9))

    def switch_partition(self, gpu: int, mode: str) -> None:
        """As a write to `current_compute_partition` of this GPU's card, with the kernel's OSErrors."""
        from vgpu.simulator import partitions

        partitions.switch(self, self.card_addresses()[gpu], mode)

    def hang(self, gpu: int, locks_kfd: bool = True) -> None:
        """Begin a reset of this GPU's card and its xGMI hive. Unless `recover` follows, it has failed.

        Linux 7.2 leaves KFD locked after that, for all GPUs. Linux 6.12 may unlock it.
        """
        from vgpu.simulator import resets

        resets.hang(self.folder, self.card_addresses()[gpu], locks_kfd)

    def recover(self, gpu: int) -> dict[str, str]:
        """End a reset well. Returns the one uevent that the kernel would send."""
        from vgpu.simulator import resets

        return resets.recover(self.folder, self.card_addresses()[gpu])

    def card_addresses(self) -> list[str]:
        """Each GPU's PCI address, in KFD's order."""
        return [record[7].rstrip(b"\0").decode() for record in self._gpu_records()]

    def _check(self, name: str, *arguments: int | bytes) -> None:
        from vgpu.simulator import driver

        error = driver.call(self.folder, name, *arguments)
        if error == errno.ENOSYS and arguments and isinstance(arguments[0], bytes):
            raise SimulatorError(f"the simulated driver has no ioctl named {arguments[0].decode()!r}")
        if error == errno.EBUSY:
            pids = ", ".join(str(process.pid) for process in self.books().processes[:10])
            raise SimulatorError(f"the simulated {self.spec} is in use", f"end its processes first: {pids}")
        if error:
            raise SimulatorError(f"cannot {name.replace('_', ' ')} on {self.spec}: {os.strerror(error)}")

    def _clear_if_stale(self) -> None:
        stamp = layout.current_stamp()
        if (self.folder / layout.STAMP).read_bytes() == stamp:
            return
        with open(os.open(self.folder / layout.STAMP, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if file.read() != stamp:
                self._check("reset", _EVEN_IF_IN_USE)
                file.seek(0)
                file.write(stamp)
                file.truncate()

    def _gpu_records(self) -> list[tuple[Any, ...]]:
        return list(layout.GPU_RECORD.iter_unpack((self.folder / layout.GPUS).read_bytes()))

    def _newest_model(self) -> catalogue.Model | None:
        chips = {(record[2], record[3]) for record in self._gpu_records()}
        candidates = [
            (model.oldest_rocm, device_id in model.device_ids, model)
            for model in catalogue.models()
            for version, device_id in chips
            if version == model.gfx_target_version
        ]
        return max(candidates, key=lambda candidate: candidate[:2])[2] if candidates else None

    def _checked(self, runtime: Runtime) -> Runtime:
        model = self._newest_model()
        if model is None or not runtime.is_older_than(model.oldest_rocm):
            return runtime
        needed = ".".join(map(str, model.oldest_rocm))
        fix = "run vgpu sim fetch, or set" if model.oldest_rocm <= FETCHED_VERSION else "set"
        raise NoRuntimeError(
            f"{runtime.name} in {runtime.prefix} is too old for the {model.name} ({model.gfx}), "
            f"which needs {needed} or later",
            f"{fix} VGPU_ROCM_PATH to a newer ROCm; vgpu devices and vgpu plan need none",
        )

    def _preloadable(self, library: Path) -> str:
        """LD_PRELOAD cannot quote a space or a colon, so such a path is reached through a link."""
        if not any(character in str(library) for character in " :"):
            return str(library)
        link = link_folder(self.folder, str(library), lambda: [library]) / library.name
        if any(character in str(link) for character in " :"):
            raise SimulatorError(
                f"LD_PRELOAD cannot name {library}", "install vgpu under a path with no space or colon"
            )
        return str(link)


def open_machine(spec: str, parent_folder: Path | str) -> Machine:
    """Make the machine that `spec` names under `parent_folder`, or join it if it is there."""
    parsed = parse_spec(spec)
    machine = Machine(parsed.text, Path(os.path.realpath(parent_folder), parsed.name))
    try:
        if not machine.folder.is_dir():
            from vgpu.simulator.tree import build_machine

            with layout.published(machine.folder) as draft:
                build_machine(parsed, draft)
        machine._clear_if_stale()
    except OSError as error:
        raise SimulatorError(
            f"cannot set up the simulated machine in {machine.folder}: {error.strerror}",
            "remove that folder, or set VGPU_STATE_DIR to one that you can write",
        ) from error
    return machine
