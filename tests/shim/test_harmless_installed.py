"""Hundreds of programs that we did not write start the same with the shim as without it."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest

import vgpu_shim
from support import need_program, need_root

pytestmark = pytest.mark.slow

MOST_PROGRAMS = 600
NOBODY = 65534
# Each runs in an empty folder. A program that answers differently when asked twice proves nothing.
# Lines are sorted, since groff and others have several processes print at once.
SWEEP = r"""
answer() {
    rm -rf /tmp/home && mkdir /tmp/home && cd /tmp/home || exit
    timeout --signal=KILL 5 env HOME=/tmp/home "$@" --version </dev/null >/tmp/out 2>/tmp/err
    echo "status $?: $(sort /tmp/out /tmp/err | cksum) $(head -c 200 /tmp/err | tr -cd '[:print:]')"
}
with_shim() { answer LD_AUDIT=/vgpu/shim.so HIP_DEVICE_MEMORY_LIMIT=1g HSA_CU_MASK=0:0-75 "$@"; }

env LD_AUDIT=/vgpu/shim.so grep -q /vgpu/shim.so /proc/self/maps || exit
for program; do
    plain=$(answer "$program")
    case $plain in "status 137"*) echo "unsteady $program"; continue ;; esac
    shimmed=$(with_shim "$program")
    if [ "$plain" = "$shimmed" ]; then
        echo "same $program"
    elif [ "$plain" != "$(answer "$program")" ] || [ "$plain" = "$(with_shim "$program")" ]; then
        echo "unsteady $program"
    else
        echo "differs $program: $plain, and with the shim $shimmed"
    fi
done
"""


def installed_programs():
    """Compiled ones, each file once. A script only starts its interpreter, which is among them."""
    found = {}
    for path in sorted([*Path("/usr/bin").iterdir(), *Path("/usr/sbin").iterdir()]):
        if path.is_file() and path.stat().st_mode & 0o005 == 0o005:
            with path.open("rb") as file:
                if file.read(4) == b"\x7fELF":
                    found.setdefault(path.resolve(), str(path))
    return sorted(random.Random(10).sample(list(found.values()), min(len(found), MOST_PROGRAMS)))


def confined(shim):
    """Some programs ignore --version and act. Here they reach no other process, network or lasting file."""
    links = [
        word for name in ("bin", "sbin", "lib", "lib64") for word in ("--symlink", f"usr/{name}", f"/{name}")
    ]
    return [
        *(need_program("bwrap"), "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
        *(
            "--new-session",
            "--die-with-parent",
            "--ro-bind",
            "/usr",
            "/usr",
            "--ro-bind",
            "/etc",
            "/etc",
            *links,
        ),
        *(
            "--perms",
            "0755",
            "--dir",
            "/vgpu",
            "--ro-bind",
            shim,
            "/vgpu/shim.so",
            "--proc",
            "/proc",
            "--dev",
            "/dev",
        ),
        *("--perms", "1777", "--size", str(1 << 28), "--tmpfs", "/tmp"),
        *("--perms", "1777", "--size", str(1 << 26), "--tmpfs", "/dev/shm", "--remount-ro", "/"),
        *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--no-new-privs"),
    ]


def test_installed_programs_give_the_same_version(tmp_path):
    need_root()
    shim = Path(shutil.copy(vgpu_shim.shim_path(), tmp_path))
    shim.chmod(0o755)
    done = subprocess.run(
        [*confined(shim), "sh", "-c", SWEEP, "sweep", *installed_programs()],
        env={"PATH": "/usr/bin:/usr/sbin"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert [line for line in lines if line.startswith("differs")] == []
    assert sum(line.startswith("same") for line in lines) >= 300
