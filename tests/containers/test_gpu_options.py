"""The GPUs that a container's options name."""

import shlex

import pytest

from vgpu.containers.client import parse_client_command
from vgpu.containers.gpu_options import containers_choice, without_gpu_options
from vgpu.errors import VgpuError
from vgpu.host import open_host
from vgpu.request.parse import parse_request
from vgpu.slices import book


@pytest.fixture
def placed(make_bench, monkeypatch):
    bench = make_bench(count=4)
    monkeypatch.chdir(bench.folder)
    (bench.folder / "gpus.env").write_text('\ufeff# GPUs\r\n  HIP_VISIBLE_DEVICES="3,1"\r\nOTHER\r\n')
    names = {"unique": f"{bench.gpus[2].unique_id:#X}", "node": f"renderD{bench.gpus[2].render_minor}"}
    names["address"] = bench.gpus[2].pci_address

    def place(options, variables=None, **request):
        host = open_host(bench.spec, bench.command_environment | (variables or {}))
        command = parse_client_command(shlex.split(f"docker run {options.format(**names)} image"))
        host.choose(containers_choice(host, command))
        offer = book.preview(host, parse_request(memory="1G", **request), book.Description())
        return [one.gpu.index for one in offer.record.allocations]

    return place


def test_options_name_the_gpus_that_they_name_without_vgpu(placed):
    for options, expected in [
        ("-e CUDA_VISIBLE_DEVICES=2", [2]),
        ("--env=ROCR_VISIBLE_DEVICES=3,2 -eHIP_VISIBLE_DEVICES=1", [2]),
        ("--env-file gpus.env", [3, 1]),
        ("-e HIP_VISIBLE_DEVICES=2 --env-file gpus.env --env-file missing.env", [2]),
        ("--gpus all", [0]),
        ("-e AMD_VISIBLE_DEVICES=none", [0]),
        ("--device /dev/dri/by-path/pci-{address}-render", [2]),
        ("--gpus 2", [0, 1]),
        ("--gpus device=2", [2]),
        ("""--gpus '"device=3,1"' -e HIP_VISIBLE_DEVICES=1""", [3]),
        ("--gpus driver=nvidia,device=2", [0]),
        ("--runtime=amd -e AMD_VISIBLE_DEVICES=1-2", [1, 2]),
        ("--runtime=amd -e AMD_VISIBLE_DEVICES={unique}", [2]),
        ("--runtime=amd -e AMD_VISIBLE_DEVICES=all -e CUDA_VISIBLE_DEVICES=3", [3]),
        ("--device amd.com/gpu=3 --device amd.com/gpu=1", [1, 3]),
        ("--device /dev/kfd --device /dev/dri/{node} -e HIP_VISIBLE_DEVICES=0", [2]),
        ("--privileged --device /dev/dri/{node} -e HIP_VISIBLE_DEVICES=1", [1]),
    ]:
        assert placed(options) == expected, options


def test_the_callers_variables_count_unless_the_container_has_its_own(placed):
    caller = {"CUDA_VISIBLE_DEVICES": "3"}
    for options in ("--rm", "-e CUDA_VISIBLE_DEVICES", "-e CUDA*", "--env-host"):
        assert placed(options, caller) == [3]
    assert placed("-e HIP_VISIBLE_DEVICES=1", caller) == [1]
    assert placed("--gpus 1", {"CUDA_VISIBLE_DEVICES": ""}, gpu=2) == [2]


def test_what_cannot_be_met_is_named(placed):
    for options, variables, request, words in [
        ("-e HIP_VISIBLE_DEVICES=2", {}, {"gpu": 1}, "gpu='1'.*HIP_VISIBLE_DEVICES=2 selects GPU 2"),
        ("--gpus device=2", {}, {"gpus": 2}, "gpus=2.*--gpus=device=2"),
        ("--gpus device=2", {"ROCR_VISIBLE_DEVICES": "1"}, {}, "device=2.*ROCR_VISIBLE_DEVICES hides GPU 2"),
        ("--gpus device=9", {}, {}, "names no GPU by '9'"),
        ("--gpus 'a\nb'", {}, {}, "cannot read --gpus"),
        ("-e ROCR_VISIBLE_DEVICES=9", {}, {}, "ROCR_VISIBLE_DEVICES=9 selects no GPU"),
    ]:
        with pytest.raises(VgpuError, match=words):
            placed(options, variables, **request)


def test_only_the_options_that_choose_amd_gpus_are_left_out():
    kept = "--runtime=runc -e=A=1 --device=/dev/fuse --gpus=driver=nvidia"
    dropped = "--gpus all --runtime amd -e AMD_VISIBLE_DEVICES=all -e HIP_VISIBLE_DEVICES --device /dev/kfd"
    warnings = []
    command = without_gpu_options(
        parse_client_command(f"docker run {dropped} {kept} x".split()), warnings.append
    )
    assert command.words("run", []) == ["docker", "run", *kept.split(), "--", "x"]
    assert warnings == ["leaving out --gpus all: the container gets its slice's devices"]
