import json
from pathlib import Path

import pytest

from hardware.trees import GIB, MI300X, Tree, run_vgpu

SAMPLE = Path(__file__).with_name("workloads.yaml")


@pytest.fixture
def sysroot(tmp_path):
    Tree(tmp_path).add(MI300X)
    return tmp_path


def test_a_plan_draws_the_cus_beside_existing_slices_and_books_nothing(sysroot):
    run_vgpu(sysroot, "create", "web", "--memory", "8G", "--cus", "16")
    lines = run_vgpu(sysroot, "plan", SAMPLE).stdout.splitlines()
    assert lines[:2] == [
        "Deployment/chat#1/server",
        "  GPU 0: 16 GiB, 76 CUs (16-91); --align stripe would free 12",
    ]
    assert "GPU 0 (MI300X): 119 GiB of 191 GiB free, 60 of 304 CUs free" in lines
    assert "  XCD 0      AABBBBBBBBBBCCCCCCCCCDDDDDDDDDD......." in lines
    assert "  A  web: 8 GiB, 16 CUs (0-15)" in lines
    assert json.loads(run_vgpu(sysroot, "devices", "--json").stdout)[0]["free_cus"] == 288


def test_json_from_standard_input_with_alignment(sysroot):
    result = run_vgpu(sysroot, "plan", "--json", "--align", "stripe", "-", stdin=SAMPLE.read_text())
    assert json.loads(result.stdout)[2] == {
        "workload": "Job/tune",
        "replica": 1,
        "replicas": 1,
        "container": "train",
        "role": "app",
        "status": "placed",
        "problem": None,
        "notes": [],
        "gpus": [
            {
                "index": 0,
                "id": "GPU-00000000000000a1",
                "memory_bytes": 32 * GIB,
                "cus": 64,
                "cu_list": "128-191",
                "shared_cus": False,
                "cus_freed_by_align": 0,
            }
        ],
    }


def test_misfits_and_mistakes_fail_the_command_and_names_stay_text(sysroot):
    text = SAMPLE.read_text().replace("replicas: 2", "replicas: 6").replace("memory: 64", "memory: 4Gi")
    output = run_vgpu(sysroot, "plan", "-", stdin=text.replace("server", r'"[red]\e[2J"'), status=1).stdout
    assert "Deployment/chat#5-6/[red]\\x1b[2J\n  does not fit: cannot reserve 76 CUs on GPU 0" in output
    assert "(write 8 for 4 GiB)" in output
    assert "Placed 4 of 7 containers." in output
    assert "\x1b" not in output
