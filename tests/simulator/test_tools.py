"""The real monitoring tools, as Debian builds them, on a simulated machine with one tenant."""

import json
import re
import shlex

import pytest

from support import hip, need_program, wait_for
from support.client import GIB, MIB
from support.svm import migrated_bytes

pytestmark = pytest.mark.tree("rocm7")


@pytest.fixture
def machine(make_bench):
    return make_bench("mi300x+w7900")


@pytest.fixture
def worker(machine):
    """It has queues and over 3 GiB on GPU 1, and nothing on GPU 0."""
    client = machine.client()
    client.check("hipSetDevice", 1)
    hip.copy_round_trip(client, client.allocate(3 * GIB))
    return client


def answer_of(machine, *command):
    done = machine.run(*command)
    assert done.returncode == 0, done.stderr
    # AMD SMI first complains of a machine that has no SCSI.
    answer = json.loads(done.stdout[re.search(r"^[\[{]", done.stdout, re.MULTILINE).start() :])
    return answer.get("gpu_data", answer) if isinstance(answer, dict) else answer


def test_rocminfo_lists_the_gpus(make_bench):
    done = make_bench("mi300x+mi355x").run("rocminfo")
    assert re.findall(r"^ +Name: +(gfx\w+)", done.stdout, re.MULTILINE) == ["gfx942", "gfx950"], done.stderr


def test_amd_smi_identifies_each_card(machine):
    listed = answer_of(machine, "amd-smi", "list", "--json")
    assert [(gpu["bdf"], gpu["kfd_id"]) for gpu in listed] == [
        (gpu.pci_address, gpu.gpu_id) for gpu in machine.gpus
    ]
    described = [
        (
            gpu["asic"]["target_graphics_version"],
            gpu["asic"]["num_compute_units"],
            gpu["vram"]["size"]["value"],
        )
        for gpu in answer_of(machine, "amd-smi", "static", "--json")
    ]
    assert described == [("gfx942", 304, 192 * 1024), ("gfx1100", 96, 48 * 1024)]


def test_amd_smi_measures_each_card(machine, worker):
    used_mib = [0, machine.used_bytes(1) // MIB]
    metrics = answer_of(machine, "amd-smi", "metric", "--json")
    assert [gpu["mem_usage"]["used_vram"]["value"] for gpu in metrics] == used_mib
    assert metrics[0]["usage"]["gfx_activity"]["value"] == 0
    assert metrics[0]["temperature"]["hotspot"]["value"] == 40
    rows = answer_of(machine, "amd-smi", "monitor", "--vram-usage", "--power-usage", "--json")
    assert [row["vram_used"]["value"] for row in rows] == used_mib
    assert [row["power_usage"]["value"] for row in rows] == [100, 100]


def test_amd_smi_lists_a_process_on_its_gpu_until_it_dies(machine, worker):
    def processes():
        return [
            (gpu["gpu"], entry["process_info"]["pid"], entry["process_info"]["mem_usage"]["value"])
            for gpu in answer_of(machine, "amd-smi", "process", "--json")
            for entry in gpu["process_list"]
            if isinstance(entry["process_info"], dict)
        ]

    assert processes() == [(1, worker.pid, machine.used_bytes(1))]
    worker.kill()
    assert processes() == []


def test_rocm_smi_shows_each_process_and_its_gpu(machine, worker):
    shown = answer_of(machine, "rocm-smi", "--showpids", "--json")
    assert list(shown["system"]) == [f"PID{worker.pid}"]
    # The last figure is the CU occupancy. A Radeon has none, and rocm-smi then prints anything.
    assert shown["system"][f"PID{worker.pid}"].startswith(f"client, 1, {machine.used_bytes(1)}, 0, ")
    listed = machine.run("rocm-smi", "--showpidgpus").stdout
    assert f"PID {worker.pid} is using 1 DRM device(s):\n1 \n" in listed


def test_nvtop_shows_each_card_and_process(machine, worker):
    tmux = [need_program("tmux"), "-S", machine.folder / "tmux", "-f", "/dev/null"]
    command = shlex.join(["nvtop", "--no-plot", "--config-file", str(machine.folder / "nvtop.ini")])
    assert machine.run(*tmux, "new-session", "-d", "-x", "200", "-y", "30", command).returncode == 0
    used_bytes = machine.used_bytes(1)
    buffer_mib = (used_bytes - migrated_bytes(machine, 1)) // MIB  # fdinfo leaves out the queues' save areas
    row = re.compile(rf"^ *{worker.pid} \S+ +1 .* {buffer_mib}MiB ", re.MULTILINE)

    def screen_with_the_row():
        shown = machine.run(*tmux, "capture-pane", "-p")
        assert shown.returncode == 0, "nvtop ended"
        return row.search(shown.stdout) and shown.stdout

    try:
        screen = wait_for(screen_with_the_row, "nvtop to list the process")
    finally:
        machine.run(*tmux, "kill-server")
    assert re.findall(r"([\d.]+)Gi/([\d.]+)Gi", screen) == [
        ("0.000", "192.000"),
        (f"{used_bytes / GIB:.3f}", "48.000"),
    ]
    assert screen.count("POW 100 / 300 W") == 2
