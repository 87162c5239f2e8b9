"""Container images made from this machine's files, for `podman load` and `ctr images import`."""

from __future__ import annotations

import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

from support import lacking, need_program
from support.toolchain import Toolchain
from vgpu.simulator.runtime import Runtime

CLIENT = "/bin/client"
USER_ID = 4321
_LOADER = "/lib64/ld-linux-x86-64.so.2"
_SYSTEM_LIBRARIES = "/lib/x86_64-linux-gnu"
# ROCm and the simulator link to some of these, and open others as they run.
_GLIBC_PARTS = ("libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1")


class Image:
    """A root folder. It starts with static busybox, and with the users root and `tenant`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        busybox = need_program("busybox")
        if _libraries_of(busybox):
            lacking("a static busybox (Debian: busybox-static)")
        self.copy(busybox, "/bin/busybox")
        for applet in subprocess.check_output([busybox, "--list"], text=True).split():
            if applet != "busybox":
                self._place(f"/bin/{applet}").symlink_to("busybox")
        self.write("/etc/passwd", f"root:x:0:0::/:/bin/sh\ntenant:x:{USER_ID}:{USER_ID}::/:/bin/sh\n")
        self.write("/etc/group", f"root:x:0:\ntenant:x:{USER_ID}:\n")
        (root / "tmp").mkdir(exist_ok=True)
        (root / "tmp").chmod(0o1777)

    def write(self, inside: str, text: str, mode: int = 0o644) -> None:
        path = self._place(inside)
        path.write_text(text)
        path.chmod(mode)

    def copy(self, source: str | Path, inside: str) -> None:
        shutil.copy(source, self._place(inside))

    def add_program(self, source: str | Path, inside: str | None = None) -> None:
        """A program with its libraries. By default it goes to /bin, in place of any applet of that name."""
        self.copy(source, inside or f"/bin/{Path(source).name}")
        self.add_libraries_of(source)

    def add_libraries_of(self, source: str | Path, but_under: Path | None = None) -> None:
        for library in _libraries_of(source):
            is_wanted = but_under is None or not Path(library).resolve().is_relative_to(but_under.resolve())
            if is_wanted and not (self.root / library.lstrip("/")).exists():
                self.copy(library, library)

    def add_glibc(self) -> None:
        """Makes sh, env, sleep, cat and true glibc's, so that they load the shim."""
        for name in (_LOADER, *(f"{_SYSTEM_LIBRARIES}/{part}" for part in _GLIBC_PARTS)):
            self.copy(name, name)
        for name in ("sh", "env", "sleep", "cat", "true"):
            self.add_program(need_program(name))

    def add_client(self, toolchain: Toolchain, runtime: Runtime) -> None:
        """The tests' HIP client, as CLIENT. A simulated slice mounts any ROCm but one in /usr."""
        self.add_glibc()
        self.add_program(toolchain.client(), CLIENT)
        if not runtime.is_system_wide:
            self.add_libraries_of(runtime.hip_library, but_under=runtime.prefix)
            return
        # HIP opens its compiler as it runs.
        for library in (runtime.hip_library, min(runtime.library_folder.glob("libamd_comgr.so.*"))):
            self.add_program(library, str(library))

    def save(self, archive: Path, tag: str, command: Sequence[str] = ("sh",)) -> Path:
        """Writes the image as `docker save` would. `tag` is like localhost/work:1."""
        layer = io.BytesIO()
        with tarfile.open(fileobj=layer, mode="w") as files:
            files.add(self.root, ".")
        configuration = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"], "Cmd": list(command)},
            "history": [{"created": "2020-01-01T00:00:00Z"}],
            "rootfs": {
                "type": "layers",
                "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"],
            },
        }
        manifest = [{"Config": "image.json", "RepoTags": [tag], "Layers": ["files.tar"]}]
        members = {
            "files.tar": layer.getvalue(),
            "image.json": json.dumps(configuration).encode(),
            "manifest.json": json.dumps(manifest).encode(),
        }
        with tarfile.open(archive, "w") as output:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                output.addfile(member, io.BytesIO(content))
        return archive

    def _place(self, inside: str) -> Path:
        path = self.root / inside.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        return path


def _libraries_of(program: str | Path) -> list[str]:
    listing = subprocess.run([need_program("ldd"), program], capture_output=True, text=True).stdout
    return re.findall(r"(/\S+) \(0x", listing)
