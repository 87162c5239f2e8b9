"""State that a release wrote: how it is saved with no path of this machine, and put back."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import vgpu
import vgpu_shim
from compatibility.install import RELEASED, Install
from kubernetes_plugin.api_server import NODE_NAME, ApiServer
from kubernetes_plugin.kubelet import Kubelet
from support import need_root, wait_for

CHECKPOINT = "kubelet_internal_checkpoint"
LAYOUTS = "resources: {gpu-quarter: {cores: 25, memory: 1G}}\nlayouts: [{slices: {gpu-quarter: 4}}]\n"
# What saved files call the machine's folder and the install. The first is as long as a real one, because
# the checkpoint has it inside protobuf.
SAVED_FOLDER = "/tmp/vgpu-XXXXXXXX"
SAVED_PYTHON, SAVED_PACKAGES = "/opt/vgpu/bin/python", "/opt/vgpu/site-packages"


@contextlib.contextmanager
def machine_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="vgpu-", dir="/tmp") as folder:
        assert len(folder) == len(SAVED_FOLDER)
        os.chmod(folder, 0o1777)
        yield Path(folder)


def save(release: str, name: str, folder: Path, python: Path, packages: Path) -> None:
    """Keeps the libraries' names and leaves out their content."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "copy")
        with tarfile.open(Path(scratch, "whole.tar"), "w") as archive:
            archive.add(folder, ".")
        _unpack(Path(scratch, "whole.tar"), copy)
        _move(copy, {str(folder): SAVED_FOLDER, str(python): SAVED_PYTHON, str(packages): SAVED_PACKAGES})
        for library in copy.rglob("*.so"):
            if not library.is_symlink():
                library.write_bytes(b"")
        (RELEASED / release).mkdir(exist_ok=True)
        with tarfile.open(RELEASED / release / f"{name}.tar.xz", "w:xz") as archive:
            archive.add(copy, ".")


def restore(release: str, name: str, folder: Path) -> None:
    """As after an upgrade in place: the saved install's paths lead to this checkout."""
    need_root()
    _unpack(RELEASED / release / f"{name}.tar.xz", folder)
    moves = {
        SAVED_FOLDER: str(folder),
        SAVED_PYTHON: sys.executable,
        f"{SAVED_PACKAGES}/vgpu_shim": str(vgpu_shim.shim_path().parent),
        SAVED_PACKAGES: str(Path(vgpu.__file__).parents[1]),
    }
    _move(folder, moves)
    for pattern in (f"state/standing/lib-*/{vgpu_shim.LINK_NAME}", "state/shim-*.so"):
        for library in folder.glob(pattern):
            library.write_bytes(vgpu_shim.shim_path().read_bytes())


def _unpack(path: Path, folder: Path) -> None:
    with tarfile.open(path) as archive:
        archive.extraction_filter = lambda member, _: member  # owners, modes and links are the point
        archive.extractall(folder, numeric_owner=True)


def _move(folder: Path, moves: dict[str, str]) -> None:
    def moved(content: bytes) -> bytes:
        for old, new in moves.items():
            content = content.replace(old.encode(), new.encode())
        return content

    for path in list(folder.rglob("*")):
        if path.is_symlink():
            target, owner = moved(os.readlink(bytes(path))), path.lstat()
            path.unlink()
            os.symlink(target, path)
            os.lchown(path, owner.st_uid, owner.st_gid)
        elif path.suffix == ".json":
            path.write_bytes(moved(path.read_bytes()))
        elif path.name == CHECKPOINT:
            checkpoint = json.loads(path.read_text())
            for entry in checkpoint["Data"]["PodDeviceEntries"]:
                entry["AllocResp"] = base64.b64encode(moved(base64.b64decode(entry["AllocResp"]))).decode()
            path.write_text(json.dumps(checkpoint))


def reboot(folder: Path) -> None:
    """Live slices are in memory, and the store is on disk."""
    for live in folder.glob("state/*@*"):
        shutil.rmtree(live)


def container_variables(folder: Path, variables: dict[str, str], mounts: dict[str, str]) -> dict[str, str]:
    """Puts a host process where a container with these mounts would be, with links in place of mounts."""
    for source in mounts.values():
        assert os.path.exists(source)
    root = Path(tempfile.mkdtemp(dir=folder))
    root.chmod(0o755)
    shutil.copytree(mounts["/.vgpu"], root / ".vgpu", symlinks=True)
    (root / ".vgpu/slice").rmdir()
    (root / ".vgpu/slice").symlink_to(mounts["/.vgpu/slice"])
    return {**variables, "LD_AUDIT": f"{root}{variables['LD_AUDIT']}"}


@contextlib.contextmanager
def device_plugin(install: Install, folder: Path, scheduler: str, pods=()):
    """Runs the command between a stand-in API server and kubelet, and gives those two."""
    api, kubelet = ApiServer(), Kubelet(folder)
    api.pods.update((pod["metadata"]["name"], pod) for pod in pods)
    kubeconfig = api.write_kubeconfig(install.bench.folder / "kubeconfig")
    options = [f"--kubeconfig={kubeconfig}", f"--kubelet-dir={folder}", f"--node-name={NODE_NAME}"]
    if scheduler == "stock":
        (folder / "layouts.yaml").write_text(LAYOUTS)
        options.append(f"--layouts={folder}/layouts.yaml")
    try:
        with install.background("vgpu", "device-plugin", *options) as plugin:
            wait_for(lambda: any(kubelet.devices.values()) or plugin.poll() is not None, "the plugin")
            assert plugin.poll() is None, plugin.log_path.read_text()
            yield api, kubelet
    finally:
        kubelet.stop()
        api.close()
