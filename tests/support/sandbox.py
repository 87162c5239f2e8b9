"""A throwaway machine for container engines and kubelets: namespaces and cgroups of its own.

Inside, the host's files are read-only but for the folders that the test names; /etc, /run, /var/lib and
a few more are private and writable; and the network has no way out. Closing it ends every process in it.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from support import DEADLINE_SECONDS, lacking, need_program, need_root, wait_for

HOSTNAME = "node1"
ADDRESS = "10.250.0.1"  # a kubelet refuses a loopback address
_NAMESPACES = ("--cgroup", "--mount", "--net", "--pid", "--uts", "--ipc")
_PRIVATE_FOLDERS = ("/run", "/var/lib", "/var/log", "/var/tmp", "/opt", "/dev/shm")
# A kubelet insists on these. It reads plain files mounted over them, and the kernel's stay as they are.
_SHOWN_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


class _Hierarchy(NamedTuple):
    controllers: str  # empty for cgroup v2
    mount_point: Path
    own_cgroup: Path


def _hierarchies() -> list[_Hierarchy]:
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    found = []
    for _, controllers, path in lines:
        name = controllers.removeprefix("name=") or ("unified" if len(lines) > 1 else "")
        mount_point = Path("/sys/fs/cgroup", name)
        found.append(_Hierarchy(controllers, mount_point, mount_point / path.lstrip("/")))
    return found


class Sandbox:
    """Use it in a `with`. Commands enter through `run`, `start` or `command`; files through `path`."""

    def __init__(self, writable: Iterable[Path] = (), search_path: Iterable[Path] = ()) -> None:
        need_root()
        for program in ("unshare", "nsenter", "ip"):
            need_program(program)
        path = [*map(str, search_path), str(Path(sys.executable).parent), "/usr/sbin:/usr/bin:/sbin:/bin"]
        self.environment = {"PATH": ":".join(path), "HOME": "/run/home", "TMPDIR": "/run/tmp"}
        self.pid = 0
        """Of its first process, as the host sees it."""
        self._cgroups: list[Path] = []
        self._init: subprocess.Popen[bytes] | None = None
        try:
            self._boot([str(folder) for folder in writable])
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def command(self, *words: str | Path) -> list[str]:
        """`words`, prefixed so as to run inside, in the root folder. A signal to it is not passed on."""
        enter = [need_program("nsenter"), f"--target={self.pid}", *_NAMESPACES, "--"]
        return [*self._joining_cgroups(), *enter, *map(str, words)]

    def run(
        self, *words: str | Path, env: Mapping[str, str] | None = None, check: bool = False, **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """`env` adds to `environment`."""
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        options.setdefault("timeout", 2 * DEADLINE_SECONDS)
        environment = {**self.environment, **(env or {})}
        done = subprocess.run(
            self.command(*words), env=environment, capture_output=True, text=True, errors="replace", **options
        )
        assert not (check and done.returncode), f"{words} gave {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def start(
        self, *words: str | Path, log: Path, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """A daemon, in a process group of its own for os.killpg. It ends with the sandbox at the latest."""
        with log.open("ab") as output:
            return subprocess.Popen(
                self.command(*words),
                env={**self.environment, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def path(self, inside: str | Path) -> Path:
        """A file of the sandbox, for this process to read or write."""
        return Path(f"/proc/{self.pid}/root", str(inside).lstrip("/"))

    def close(self) -> None:
        if self._init is not None:
            self._init.communicate(timeout=DEADLINE_SECONDS)
            self._init = None
        while self._cgroups:
            wait_for(lambda: _remove_cgroup(self._cgroups[-1]), "the sandbox's cgroups to empty")
            self._cgroups.pop()

    def _joining_cgroups(self) -> list[str]:
        script = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'
        return ["/bin/sh", "-c", script, "sandbox", *map(str, self._cgroups), "--"]

    def _boot(self, writable: list[str]) -> None:
        name = f"vgpu-test-{os.urandom(4).hex()}"
        for hierarchy in _hierarchies():
            cgroup = hierarchy.own_cgroup / name
            try:
                cgroup.mkdir()
            except OSError as error:
                lacking(f"writable cgroups ({error})")
            self._cgroups.append(cgroup)
            for file in ("cpuset.cpus", "cpuset.mems") if hierarchy.controllers == "cpuset" else ():
                (cgroup / file).write_text((cgroup.parent / file).read_text())
        unshare = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "--propagation=private"]
        self._init = subprocess.Popen(
            [*self._joining_cgroups(), *unshare, sys.executable, "-m", "support.sandbox", *writable],
            env={**self.environment, "PYTHONPATH": str(Path(__file__).parents[1])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._init.stdout.readline() == b"ready\n", "the sandbox did not start"
        self.pid = int(Path(f"/proc/{self._init.pid}/task/{self._init.pid}/children").read_text())


def _remove_cgroup(cgroup: Path) -> bool:
    for folder, _, _ in os.walk(cgroup, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not cgroup.exists()


def _mount(*words: str | Path) -> None:
    subprocess.run(["mount", "--no-mtab", *words], check=True)


def _mount_cgroups() -> None:
    subprocess.run(["umount", "--no-mtab", "--lazy", "/sys"], check=True)
    _mount("-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    _mount("-t", "tmpfs", "tmpfs", "/sys/fs/cgroup")
    for controllers, mount_point, _ in _hierarchies():
        mount_point.mkdir(exist_ok=True)
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        _mount(*(["-t", "cgroup", "-o", options] if controllers else ["-t", "cgroup2"]), "none", mount_point)


def _mount_files(writable: list[str]) -> None:
    for folder in writable:
        _mount("--bind", folder, folder)
    for folder in _PRIVATE_FOLDERS:
        _mount("-t", "tmpfs", "tmpfs", folder)
    for folder in ("etc-changes", "etc-work", "home", "tmp", "sysctls"):
        Path("/run", folder).mkdir()
    _mount(
        "-t", "overlay", "-o", "lowerdir=/etc,upperdir=/run/etc-changes,workdir=/run/etc-work", "etc", "/etc"
    )
    _mount("-o", "remount,bind,ro", "/")
    # Only the network's sysctls are the sandbox's own.
    for folder in ("/proc/sys", "/proc/sys/net"):
        _mount("--bind", folder, folder)
    _mount("-o", "remount,bind,ro", "/proc/sys")
    for name, value in _SHOWN_SYSCTLS.items():
        shown = Path("/run/sysctls", name.replace("/", "."))
        shown.write_text(f"{value}\n")
        _mount("--bind", shown, f"/proc/sys/{name}")
    _mount("--bind", "/dev/null", "/dev/kmsg")
    _mount("--make-rshared", "/")


def _set_up_network() -> None:
    socket.sethostname(HOSTNAME)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", f"{ADDRESS}/32", "dev", "lo"], check=True)
    for name, text in (("resolv.conf", ""), ("hosts", f"127.0.0.1 localhost {HOSTNAME}\n")):
        Path("/etc", name).unlink(missing_ok=True)
        Path("/etc", name).write_text(text)


def _be_init(writable: list[str]) -> None:
    """The sandbox's first process. It ends, and so all others do, when the test closes its stdin."""
    assert os.getpid() == 1, "this must run only in new namespaces"
    _mount_cgroups()
    _mount_files(writable)
    _set_up_network()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps orphans
    print("ready", flush=True)
    select.select([sys.stdin], [], [])


if __name__ == "__main__":
    _be_init(sys.argv[1:])
