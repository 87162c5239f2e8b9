"""Every command with a standard stream closed or full, and in locales that lack a user's characters."""

import csv
import json
import os
import subprocess
from pathlib import Path

import pytest

from support.bench import SCRIPTS

pytestmark = pytest.mark.driver_only

WORKLOADS = Path(__file__).parents[1] / "placement/workloads.yaml"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0"}
LATIN_1 = {"PYTHONIOENCODING": "latin-1"}
TEAM = "caf\u00e9\u8996\U0001f680"

QUICK = ["vgpu ps", "vgpu-run --help"]
OTHERS = [
    "vgpu devices",
    "vgpu ps --history --csv",
    f"vgpu plan --simulate mi300x:2 {WORKLOADS}",
    "vgpu resize web --memory 2G",
    "vgpu container-args web",
    "vgpu sim env",
    "vgpu shim-path",
    "vgpu completion bash",
    "vgpu-run --memory 1G --dry-run",
    "vgpud --version",
]


@pytest.fixture
def shell(bench):
    def shell(line, **variables):
        environment = bench.command_environment | {"PATH": f"{SCRIPTS}:{os.defpath}"} | variables
        return subprocess.run(["sh", "-c", line], env=environment, capture_output=True, timeout=120)

    return shell


@pytest.mark.parametrize("command", QUICK + [pytest.param(line, marks=pytest.mark.slow) for line in OTHERS])
def test_closed_streams_are_harmless_and_a_full_one_is_reported(bench, shell, command):
    bench.vgpu("create", "web", "--memory", "1G")
    assert shell(f"{command} <&- >&- 2>&-").returncode == 0
    full = shell(f"{command} >/dev/full", PYTHONUNBUFFERED="")
    assert full.returncode == (125 if command.startswith("vgpu-run") else 1)
    assert full.stderr.endswith(b": cannot write the output: No space left on device\n")


def test_a_full_stderr_changes_no_status(shell):
    assert shell("vgpu nonsense 2>/dev/full", PYTHONUNBUFFERED="").returncode == 2
    assert shell("vgpu-run --memory 1G --report -- sh -c 'exit 7' 2>/dev/full").returncode == 7


def test_a_closed_stdin_is_empty(shell):
    assert b"- holds no Kubernetes object" in shell("vgpu plan - <&-").stderr


def test_a_command_inherits_closed_streams_as_closed(shell):
    listing = "for n in 0 1 2 3; do test -e /proc/self/fd/$n && echo $n >&3; done"
    assert shell(f"vgpu-run --memory 1G -- sh -c '{listing}' 3>&1 <&- >&- 2>&-").stdout == b"3\n"


@pytest.mark.parametrize(("locale", "encoding"), [(ASCII, "ascii"), (LATIN_1, "latin-1")])
def test_characters_that_the_locale_lacks_are_spelt_out(bench, shell, locale, encoding):
    bench.vgpu("create", "web", "--memory", "1G", "--label", f"team={TEAM}")
    assert rb"\u8996" in shell("vgpu ps", **locale).stdout
    bench.vgpu("remove", "web")
    history = shell("vgpu ps --history --csv", **locale).stdout.decode(encoding)
    assert json.loads(next(csv.DictReader(history.splitlines()))["labels"]) == {"team": TEAM}
