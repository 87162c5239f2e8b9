"""`vgpu sim`, as a user runs it."""

from __future__ import annotations

import hashlib
import io
import json
import tarfile
from pathlib import Path

from support import need_module
from support.bench import SCRIPTS, Launcher
from support.client import GIB, Out


def make_channel(folder: Path) -> str:
    """A conda channel with one tiny package, so that the real py-rattler runs with no network."""
    index = {"name": "hip-runtime-amd", "version": "6.3.3", "build": "0", "build_number": 0, "depends": []}
    library = {"_path": "lib/libamdhip64.so.6.3.1", "path_type": "hardlink"}
    files = {
        "info/index.json": json.dumps(index),
        "info/paths.json": json.dumps(
            {"paths_version": 1, "paths": [library | {"file_mode": "text", "prefix_placeholder": "/build"}]}
        ),
        library["_path"]: "/build/lib",
    }
    package = folder / "linux-64" / "hip-runtime-amd-6.3.3-0.tar.bz2"
    package.parent.mkdir(parents=True)
    with tarfile.open(package, "w:bz2") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    data = package.read_bytes()
    entry = index | {"subdir": "linux-64", "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (folder / "noarch").mkdir()
    (folder / "noarch" / "repodata.json").write_text('{"packages": {}}')
    (folder / "linux-64" / "repodata.json").write_text(json.dumps({"packages": {package.name: entry}}))
    return folder.as_uri()


def test_fetch_installs_whole_or_not_at_all(bench, tmp_path):
    need_module("rattler")
    cache, channel = tmp_path / "cache", make_channel(tmp_path / "channel")
    package = next(tmp_path.rglob("*.tar.bz2"))
    hidden = package.rename(tmp_path / "hidden")
    failed = bench.vgpu("sim", "fetch", "--channel", channel, XDG_CACHE_HOME=cache)
    assert failed.returncode == 1
    assert failed.stderr.strip().startswith("vgpu: cannot fetch hip-runtime-amd==6.3.3 from file:")
    assert list((cache / "vgpu").iterdir()) == []

    hidden.rename(package)
    prefix = cache / "vgpu" / "rocm-6.3.3"
    terminal = {"XDG_CACHE_HOME": cache, "TTY_COMPATIBLE": "1", "FORCE_COLOR": "1", "TERM": "xterm"}
    done = bench.vgpu("sim", "fetch", "--channel", channel, **terminal)
    assert (done.returncode, done.stdout) == (0, f"ROCm 6.3 is in {prefix}\n")
    assert f"{package.stat().st_size}/{package.stat().st_size} bytes" in done.stderr
    assert (prefix / "lib" / "libamdhip64.so.6.3.1").read_text() == f"{prefix}/lib"

    package.unlink()
    assert bench.vgpu("sim", "fetch", "--channel", channel, XDG_CACHE_HOME=cache).stdout == done.stdout


def test_models_says_which_the_runtime_knows(bench):
    models = {entry["model"]: entry for entry in json.loads(bench.vgpu("sim", "models", "--json").stdout)}
    assert models["mi210"]["runs_here"]
    assert models["mi355x"]["runs_here"] == (bench.runtime.version >= (7,))
    listing = bench.vgpu("sim", "models", VGPU_ROCM_PATH="/nowhere").stdout
    assert "mi300x gfx942 304 8 192 GiB spx dpx qpx cpx needs ROCm" in " ".join(listing.split())
    assert "No program can run yet" in listing


def test_env_books_and_reset(bench):
    script = f'eval "$({SCRIPTS}/vgpu sim env)" && exec "$0"'
    client = Launcher(bench, bench.command_environment).client(
        launcher=["sh", "-c", script], HSA_CU_MASK="0:0-15"
    )
    client.allocate(2 * GIB)
    client.check("hipStreamCreate", Out())

    books = json.loads(bench.vgpu("sim", "books", "--json").stdout)
    assert books["gpus"][0]["vram_bytes"] == books["processes"][0]["vram_bytes"][0] >= 2 * GIB
    assert {queue["mask"] for queue in books["queues"] if queue["kind"] == "compute"} == {"0-15"}
    rows = [line.split() for line in bench.vgpu("sim", "books").stdout.splitlines()]
    assert [str(client.pid), "0", "compute", "7", "0", "0-15"] in rows

    assert f"end its processes first: {client.pid}" in bench.vgpu("sim", "reset").stderr
    client.kill()
    assert bench.vgpu("sim", "reset").returncode == 0
    assert bench.peak_bytes() == 0


def test_a_machine_is_never_chosen_silently(bench):
    done = bench.vgpu("sim", "books", VGPU_SIMULATE=None)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--simulate" in done.stderr
