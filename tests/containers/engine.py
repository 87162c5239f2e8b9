"""Podman with the tests' images, and a simulated machine to use it on."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from support import need_prefix, need_program, new_public_folder, podman
from support.bench import Bench
from support.client import Client
from support.images import CLIENT, Image
from support.sandbox import Sandbox
from support.toolchain import Toolchain
from vgpu.simulator.runtime import Runtime

WORK, OWN_PRELOAD, STATIC, MUSL = (f"localhost/{name}:1" for name in ("work", "preload", "static", "musl"))
MUSL_LOADER = "/lib/ld-musl-x86_64.so.1"
_HELLO = '#include <stdio.h>\nint main(void) { puts("hello"); return 0; }\n'
_MARKER = """#include <stdlib.h>
#include <unistd.h>
__attribute__((constructor)) static void mark(void) { if (getenv("MARK")) write(1, "marked\\n", 7); }
"""


class Engine(Sandbox):
    """`docker` is podman under that name, as Debian's podman-docker has it."""

    def __init__(self, folder: Path, toolchain: Toolchain, runtime: Runtime) -> None:
        self.folder, self.toolchain, self.runtime = folder, toolchain, runtime
        prefix = need_prefix("podman")
        archives = self._make_images(prefix)
        (folder / "bin").mkdir()
        for name in ("podman", "docker"):
            (folder / "bin" / name).symlink_to(prefix / "bin/podman")
        # For a read-only root, runc needs a scratch folder in /tmp.
        super().__init__([Path("/tmp"), folder], [folder / "bin"])
        try:
            self.environment |= podman.configure(self.path("/etc"), runtime="runc", cgroups="enabled")
            # A user namespace may mount /proc only where one with nothing mounted over it is in view.
            self.run("mount", "--mkdir", "-t", "proc", "proc", "/run/whole-proc", check=True)
            for archive in archives:
                self.run("podman", "load", "--quiet", "--input", archive, check=True)
        except BaseException:
            self.close()
            raise

    def _make_images(self, prefix: Path) -> list[Path]:
        hello, marker = self.folder / "hello.c", self.folder / "marker.c"
        hello.write_text(_HELLO)
        marker.write_text(_MARKER)
        static, musl, work = (Image(self.folder / name) for name in ("static", "musl", "work"))
        musl.copy(self.toolchain.build("hello", hello, compiler=need_program("musl-gcc")), "/usr/bin/hello")
        musl.copy(MUSL_LOADER, MUSL_LOADER)
        musl.write("/bin/script", "#!/usr/bin/hello\n", 0o755)
        work.add_client(self.toolchain, self.runtime)
        work.add_libraries_of(prefix / "bin/sshd", but_under=prefix)
        work.add_libraries_of(prefix / "bin/ssh", but_under=prefix)
        work.add_program(need_program("su"))
        (work.root / "bin/su").chmod(0o4755)
        work.add_program("/lib/x86_64-linux-gnu/security/pam_permit.so", "/lib/security/pam_permit.so")
        rules = (f"{step} required /lib/security/pam_permit.so\n" for step in ("auth", "account", "session"))
        work.write("/etc/pam.d/other", "".join(rules))
        archives = [
            static.save(self.folder / "static.tar", STATIC),
            musl.save(self.folder / "musl.tar", MUSL, ["hello"]),
            work.save(self.folder / "work.tar", WORK),
        ]
        work.copy(self.toolchain.library("libmarker.so", marker, "-w"), "/lib/libmarker.so")
        work.write("/etc/ld.so.preload", "/lib/libmarker.so\n")
        return [*archives, work.save(self.folder / "preload.tar", OWN_PRELOAD)]


class Station:
    """A bench whose commands run in the sandbox."""

    def __init__(self, engine: Engine, spec: str) -> None:
        self.engine = engine
        folder = new_public_folder(engine.folder)
        self.bench = Bench(spec, engine.runtime, engine.toolchain, folder)
        self.environment = {
            name: value for name, value in self.bench.command_environment.items() if name.startswith("VGPU_")
        }

    def run(
        self, *words: str | Path, check: bool = False, **variables: str
    ) -> subprocess.CompletedProcess[str]:
        return self.engine.run(*words, env={**self.environment, **variables}, check=check)

    def create(self, name: str, *options: str) -> list[str]:
        """Makes a standing slice, and returns podman's flag for it."""
        self.run("vgpu", "create", name, *options, "--cdi-dir", "/etc/cdi", check=True)
        return ["--device", f"amd.com/vgpu={name}"]

    def arguments(self, name: str, *options: str) -> list[str]:
        """As a shell splits `$(vgpu container-args NAME)`."""
        return self.run("vgpu", "container-args", name, *options, check=True).stdout.split()

    def simulator(self) -> list[str]:
        """NAME=VALUE words that bring the simulated driver back after `env -i`."""
        names = ("LD_PRELOAD", "LD_LIBRARY_PATH", "VGPU_SIM_MACHINE")
        return [f"{name}={value}" for name, value in self.bench.environment.items() if name in names]

    def client(self, *start: str, inside: tuple[str, ...] = (), program: str = CLIENT) -> Client:
        """The HIP client in a new container. `start` is the command up to the image's name."""
        return self._attach([*start, WORK, *inside], program)

    def client_in(self, container: str) -> Client:
        """The HIP client in a running container. `podman exec` gives it none of a CDI spec's variables."""
        return self._attach(["podman", "exec", container, "env", *self.simulator()], CLIENT)

    def _attach(self, words: list[str], program: str) -> Client:
        position = next(at for at, word in enumerate(words) if word in ("run", "exec")) + 1
        words = [*words[:position], "--preserve-fds=1", *words[position:]]
        words += ["/bin/sh", "-c", f"exec {program} <&3"]
        command = self.engine.command(*podman.STDIN_AS_FD_3, *words)
        return self.bench.start(command, {**self.engine.environment, **self.environment})

    def close(self) -> None:
        self.run("podman", "rm", "--all", "--force", "--time=0")
        shutil.rmtree(self.engine.path("/etc/cdi"), ignore_errors=True)
        self.bench.close()
