"""Small sysfs trees for tests, and the real dumps where they are at hand."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from vgpu.hardware import sysfs

DUMPS = Path(__file__).resolve().parents[3] / "shared" / "data"
GIB = 1 << 30

MI300X = {
    "simd_count": 1216,
    "simd_per_cu": 4,
    "array_count": 32,
    "simd_arrays_per_engine": 1,
    "num_xcc": 8,
    "gfx_target_version": 90402,
    "device_id": 0x74A1,
}
MI300X_CPX = MI300X | {"simd_count": 152, "array_count": 4, "num_xcc": 1}
W7900 = {
    "simd_count": 192,
    "simd_per_cu": 2,
    "array_count": 12,
    "simd_arrays_per_engine": 2,
    "gfx_target_version": 110000,
    "device_id": 0x7448,
}


class Tree:
    """A sysroot with one CPU node, to which a test adds GPUs."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.nodes = 1
        self._properties(f"{sysfs.TOPOLOGY}/nodes/0", {"cpu_cores_count": 8, "simd_count": 0})

    def write(self, name: str, text: object) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
        return path

    def _properties(self, folder: str, properties: dict) -> None:
        lines = (f"{key} {value}" for key, value in properties.items() if value is not None)
        self.write(f"{folder}/properties", "\n".join(lines))

    def add(self, chip: dict, memory_bytes: int = 192 * GIB, **properties: int | None) -> Path:
        """Returns the node's folder. A property of None is left out."""
        number, self.nodes = self.nodes, self.nodes + 1
        folder = f"{sysfs.TOPOLOGY}/nodes/{number}"
        usual = {"drm_render_minor": 127 + number, "location_id": number << 8, "unique_id": 0xA0 + number}
        self._properties(folder, chip | usual | {"hive_id": 0} | properties)
        self._properties(f"{folder}/mem_banks/0", {"heap_type": 1, "size_in_bytes": memory_bytes})
        self._properties(f"{folder}/io_links/0", {"type": 2, "node_from": number, "node_to": 0})
        self.write(f"{folder}/gpu_id", 1000 + number)
        self.write(f"dev/dri/renderD{127 + number}", "")
        return self.root / folder

    def add_pci(self, address: str, **files: object) -> None:
        for name, text in files.items():
            self.write(f"{sysfs.PCI_DEVICES}/{address}/{name}", text)


def run_vgpu(sysroot: Path, *words: object, status: int = 0, stdin: str = "") -> subprocess.CompletedProcess:
    """Run `vgpu` on a tree, which also holds its state and its admin.toml."""
    sysroot.mkdir(exist_ok=True)
    (sysroot / "admin.toml").touch()
    inherited = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "HOME"))}
    files = {
        "VGPU_SYSROOT": sysroot,
        "VGPU_STATE_DIR": sysroot / "state",
        "VGPU_ADMIN_FILE": sysroot / "admin.toml",
    }
    command = [Path(sys.executable).with_name("vgpu"), *words]
    result = subprocess.run(
        command, env=inherited | files, input=stdin, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def unpack_dump(name: str, sysroot: Path) -> Path:
    archive = DUMPS / f"{name}.tar.gz"
    if not archive.exists():
        pytest.skip(f"the real topology dump {archive.name} is not at hand")
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile():
                path = sysroot / sysfs.TOPOLOGY / member.name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(tar.extractfile(member).read())
    return sysroot
