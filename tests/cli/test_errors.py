"""What a Python program gets when it asks for something wrong."""

import copy
import importlib
import multiprocessing
import pickle
import pkgutil
import re
from concurrent.futures import ProcessPoolExecutor

import pytest

import vgpu
import vgpu_shim
from cli.commands import assert_refused

REQUESTS = [
    {"memory": "lots"},
    {"memory": "1T"},
    {"cores": 200},
    {"cores": 50, "cus": 8},
    {"cores": 100},
    {"cus": 9999},
    {"cu_mask": "0:0"},
    {"cu_mask": "1:0-7"},
    {"gpus": "0,1"},
    {"gpus": 9},
    {"gpu": ""},
    {"gpus": 1, "limits": {"amd.com/gpu": 1}},
    {"limits": {"amd.com/gpu": 0}},
    {"policy": "best"},
    {"report_cus": "all"},
]


@pytest.fixture
def machine(bench, monkeypatch):
    for name in ("VGPU_STATE_DIR", "VGPU_ADMIN_FILE"):
        monkeypatch.setenv(name, bench.command_environment[name])
    return bench.spec


def subclasses(kind):
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


def test_every_error_can_be_pickled_and_copied_with_its_fields():
    for module in pkgutil.walk_packages(vgpu.__path__, "vgpu."):
        importlib.import_module(module.name)
    kinds = subclasses(vgpu.VgpuError) | subclasses(vgpu_shim.ShimError)
    assert len(kinds) > 15
    for kind in kinds:
        error = kind.__new__(kind)
        base = vgpu.VgpuError if isinstance(error, vgpu.VgpuError) else vgpu_shim.ShimError
        base.__init__(error, "the problem", "the fix")
        error.status = 7
        for twin in (pickle.loads(pickle.dumps(error)), copy.deepcopy(error)):
            assert (type(twin), str(twin), vars(twin)) == (kind, "the problem (the fix)", vars(error))


def test_errors_cross_a_process_pool(machine):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool, vgpu.reserve(simulate=machine):
        full = pool.submit(vgpu.reserve, simulate=machine).exception()
        assert (type(full), full.waiting_helps) == (vgpu.NoRoomError, True)
        assert "unknown GPU model" in pool.submit(vgpu.devices, simulate="nothing").exception().problem


def test_python_is_told_of_keywords_and_a_command_line_of_flags(bench, machine):
    with vgpu.reserve(memory="1G", simulate=machine):
        for request in REQUESTS:
            with pytest.raises(vgpu.VgpuError) as caught:
                vgpu.reserve(**request, simulate=machine)
            assert not re.search("--[a-z]", str(caught.value)), request
    with pytest.raises(vgpu.VgpuError, match="cu_mask '--memory'"):
        vgpu.reserve(cu_mask="--memory", simulate=machine)
    assert_refused(bench.vgpu_run("--cu-mask", "1:0-7", "true"), "bad --cu-mask", "with --gpu")


def test_a_late_import_that_fails_gives_one_line(bench):
    (bench.folder / "tomllib.py").write_text("raise ImportError('Too many open files')")
    (bench.folder / "tomli.py").symlink_to("tomllib.py")
    assert_refused(bench.vgpu("create", "web", PYTHONPATH=bench.folder), "Too many open files", status=1)
