"""An install of vgpu, this checkout or a release, driven only through its commands."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from support import CHECKOUT, DEADLINE_SECONDS, lacking, need_program, wait_for
from support.bench import SCRIPTS, Bench, Launcher, changed

RELEASES = FIRST_RELEASE, LATEST_RELEASE = "4f081b1", "86eeb23"
RELEASED = Path(__file__).with_name("released")


class Install(Launcher):
    """Takes the bench's simulated GPUs for real ones, so that two versions have one driver under them."""

    def __init__(self, bench: Bench, scripts: Path = SCRIPTS, prefix=(), **variables) -> None:
        real = {"VGPU_SIMULATE": None, "VGPU_SYSROOT": bench.sysroot, "PYTHONPATH": None}
        super().__init__(bench, changed(bench.environment, {**real, **variables}))
        self.scripts, self.prefix = scripts, list(prefix)

    def words(self, program: str, *arguments) -> list:
        return [*self.prefix, self.scripts / program, *arguments]

    def attempt(self, *command, **variables) -> subprocess.CompletedProcess[str]:
        return self.run(*self.words(*command), **variables)

    def output(self, *command, **variables) -> str:
        done = self.attempt(*command, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def json(self, *command, **variables):
        return json.loads(self.output(*command, "--json", **variables))

    def slices(self) -> dict[str, dict]:
        snapshot = self.json("vgpu", "ps")
        assert snapshot["errors"] == []
        return {found["name"]: found for found in snapshot["slices"]}

    def history(self) -> dict[str, dict]:
        return {record["name"]: record for record in self.json("vgpu", "ps", "--history")}

    def run_client(self, *options: str, **keywords):
        return self.client(launcher=self.words("vgpu-run", *options, "--"), **keywords)

    @contextlib.contextmanager
    def background(self, *command) -> Iterator[Background]:
        with tempfile.NamedTemporaryFile(dir=self.bench.folder) as log:
            options = {"env": self.environment, "cwd": self.bench.folder, "stdout": log, "stderr": log}
            with Background(self.words(*command), stdin=subprocess.DEVNULL, **options) as process:
                process.log_path = Path(log.name)
                try:
                    yield process
                finally:
                    process.kill()

    @contextlib.contextmanager
    def vgpud(self) -> Iterator[int]:
        """Gives its port on loopback."""
        with self.background("vgpud", "--listen", "127.0.0.1:0") as process:
            yield int(process.wait_for_log(r"http://127\.0\.0\.1:(\d+)/")[1])


class Background(subprocess.Popen):
    log_path: Path

    def wait_for_log(self, pattern: str) -> re.Match:
        wait_for(lambda: re.search(pattern, self.log_path.read_text()) or self.poll() is not None, pattern)
        found = re.search(pattern, self.log_path.read_text())
        assert found, self.log_path.read_text()
        return found

    def assert_succeeds(self) -> None:
        assert self.wait(DEADLINE_SECONDS) == 0, self.log_path.read_text()


def run(*command, cwd=None) -> None:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def released_source(folder: Path, commit: str = FIRST_RELEASE) -> Path:
    git = [need_program("git"), "-C", CHECKOUT]
    if subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
        lacking(f"commit {commit} in the checkout's history (git fetch --unshallow)")
    run(*git, "archive", "--prefix=released/", f"--output={folder}/released.tar", commit)
    run("tar", "-xf", "released.tar", cwd=folder)
    return folder / "released"


def build_shim(source: Path) -> Path:
    """The shim alone, by that source's own recipe. It is quicker than a wheel, and needs no package index."""
    script = "import runpy; runpy.run_path('shim/vgpu_shim/_build.py')['shim'].compile()"
    run(sys.executable, "-c", script, cwd=source)
    (shim,) = source.glob("vgpu_shim/libvgpu.*so")
    return shim


def build_wheel(source: Path) -> Path:
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", source / "dist", source)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def pip_install(venv: Path, wheel: Path) -> Path:
    """Makes the virtual environment if need be, and returns the folder of its commands.

    It takes vgpu's dependencies from the tests' own environment, which is far quicker than installing them.
    """
    if not venv.exists():
        run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    (packages,) = venv.glob("lib/python*/site-packages")
    borrowed = packages / "dependencies.pth"
    borrowed.unlink(missing_ok=True)  # or pip would find the checkout's vgpu too
    run(*pip, "install", "--no-compile", "--no-deps", "--force-reinstall", wheel)
    borrowed.write_text(f"{sysconfig.get_path('purelib')}\n")
    return venv / "bin"
