"""The layouts file, and the command's own errors."""

from __future__ import annotations

import sys
from pathlib import Path

import pytest

from vgpu.cli.main import main

SAMPLE = Path(__file__).with_name("layouts.yaml").read_text()


@pytest.fixture
def plugin(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VGPU_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("VGPU_ADMIN_FILE", "/dev/null")

    def run(*options, layouts=None):
        if layouts is not None:
            (tmp_path / "layouts.yaml").write_text(layouts)
            options = (*options, "--dry-run", f"--layouts={tmp_path}/layouts.yaml")
        status = main(["device-plugin", "--simulate=mi300x:2+w7900", "--node-name=node1", *options])
        return status, *capsys.readouterr()

    return run


def test_the_first_layout_that_applies_divides_a_gpu(plugin):
    status, output, _ = plugin(layouts=SAMPLE)
    assert status == 0
    expected = [
        ("amd.com/gpu-half", "GPU 0", "16 GiB", "0-151"),
        ("amd.com/gpu-quarter", "GPU 0", "152-227"),
        *[("example.com/notebook", "GPU 0", "2 GiB", "228-303", "shared")] * 2,
        ("GPU 1 is not offered",),
        ("amd.com/gpu-half", "GPU 2", "0-47"),
        ("amd.com/gpu-half", "GPU 2", "48-95"),
    ]
    for line, parts in zip(output.splitlines(), expected, strict=True):
        assert all(part in line for part in parts), line


def test_a_pci_address_needs_no_quotes(plugin):
    layouts = "resources: {all: {cores: 100}}\nlayouts: [{gpus: [0000:06:00.0], slices: {all: 1}}]"
    assert "amd.com/all: GPU 1 " in plugin(layouts=layouts)[1]


def test_a_ceiling_that_does_not_confine_a_shared_slice_gets_one_warning(plugin):
    layouts = "resources: {nb: {memory: 1G, max_cores: 25}}\nlayouts: [{model: mi300x, slices: {nb: 2}}]"
    status, _, error = plugin(layouts=layouts)
    assert (status, error.count("\n")) == (0, 1)
    assert "amd.com/nb: max_cores bounds only loans" in error
    assert plugin(layouts=layouts.replace("memory: 1G", "cores: 10"))[2] == ""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (SAMPLE, "", "it holds 0 documents"),
        ("resources:", "resource:", "did you mean resources?"),
        ("cores: 25", "core: 25", "did you mean cores?"),
        ("cores: 25", "cores: 0.25", "for that fraction write 25"),
        ("cores: 25", "max-cores: 25", "did you mean max_cores?"),
        ("cores: 25", "max_cores: 0", "bad max_cores 0"),
        ("cores: 25", "cores: 25\n    max_cores: 10", "layout: max_cores is 30 CUs"),
        ("cores: 25", "lend: all", "bad lend 'all'"),
        ("cores: 25", "best_effort: maybe", "write true or false"),
        ("memory: 16G", "memory:", "'memory' is empty"),
        ("memory: 16G", "memory: [1]", "it is not a size"),
        ("memory: 16G", "memory: 30G", "amd.com/gpu-half does not fit its layout"),
        ("gpu-quarter: 1", "gpu-quarter: 3", "does not fit its layout"),
        ("gpu-quarter: 1", "gpu-quater: 1", "did you mean amd.com/gpu-quarter?"),
        ("gpu-quarter: 1", "gpu-quarter: 1000000", "use at most 256"),
        ("gpu-quarter: 1", "amd.com/gpu-half: 1", "is given twice"),
        ("  gpu-quarter:\n", "  a quarter:\n", "Kubernetes does not allow that name"),
        ("model: w7900", "model: h100", "h100"),
        ("gpus: [0]", "gpus: [first]", "it names no GPU"),
        ("gpus: [0]", "gpus: []", "'gpus' is empty"),
    ],
)
def test_a_mistake_is_named(plugin, old, new, message):
    status, _, error = plugin(layouts=SAMPLE.replace(old, new))
    assert (status, error.count("\n")) == (1, 1)
    assert "layouts.yaml: " in error
    assert message in error


def test_without_the_extra_it_says_how_to_install_it(plugin, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    status, _, error = plugin("--kubeconfig=/dev/null")
    assert status == 1
    assert "pip install '.[kubernetes]'" in error


@pytest.mark.parametrize("content", ["", "[1]", "a: [", "current-context: gone\ncontexts: []"])
def test_a_bad_kubeconfig_is_named(plugin, tmp_path, content):
    (tmp_path / "kubeconfig").write_text(content)
    status, _, error = plugin(f"--kubeconfig={tmp_path}/kubeconfig")
    assert status == 1
    assert error.startswith(f"vgpu: cannot use the kubeconfig {tmp_path}")
