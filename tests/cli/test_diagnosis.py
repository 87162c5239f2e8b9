"""vgpu probe, vgpu doctor and the demo, on the real runtime."""

import json
import os
import re
import sys

import pytest

import vgpu_shim
from cli.commands import ALICE, VGPU, User, booked, host_of
from support import CHECKOUT
from support.bench import Launcher
from support.client import GIB, MIB
from usage.scenes import make_slice, play_agent
from vgpu.diagnosis import doctor


def probe(bench, *prefix, options=(), status=0):
    done = Launcher(bench, bench.command_environment).run(*prefix, VGPU, "probe", "--json", *options)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.mark.core
def test_probe_shows_a_live_slice(bench):
    done = bench.vgpu_run("--memory", "16G", "--cores", "25", "--", VGPU, "probe")
    assert (done.returncode, done.stderr) == (0, "")
    for text in (
        "16 GiB total",
        "hipErrorOutOfMemory",
        "limit      live",
        f"CUs 0-{bench.gpus[0].cus // 4 - 1}",
    ):
        assert text in done.stdout
    assert 15.8 * GIB < bench.peak_bytes() <= 16 * GIB


@pytest.mark.slow
def test_probe_covers_every_device_and_counts_a_radeon_s_pairs(make_bench):
    found = probe(make_bench("mi210+w7900"), "vgpu-run", "--gpu", "1,0", "--memory", "1G", "--cores", "50")
    seen = [
        (each["cus"], each["card_cus"], each["total_bytes"], each["limit"], each["mask"]) for each in found
    ]
    assert seen == [(48, 96, GIB, "live", "live"), (52, 104, GIB, "live", "live")]


def test_probe_does_not_believe_variables(bench):
    launcher = [
        "vgpu-run",
        "--memory",
        "1G",
        "--cores",
        "25",
        "env",
        "-u",
        "LD_AUDIT",
        "HSA_CU_MASK_SKIP_INIT=1",
    ]
    (found,) = probe(bench, *launcher, status=1)
    assert (found["limit"], found["mask"]) == ("absent", "absent")


@pytest.mark.slow
def test_probe_fills_an_unlimited_card_only_when_told(bench):
    (found,) = probe(bench)
    assert (found["limit"], found["allocated_bytes"]) == ("absent", None)
    assert bench.peak_bytes() < GIB
    (found,) = probe(bench, options=["--fill"])
    assert (found["limit"], found["refused"]) == ("absent", True)
    assert found["allocated_bytes"] > 0.99 * found["card_bytes"]


def test_probe_does_not_take_a_full_card_for_a_limit(bench):
    bench.vgpu("create", "first", "--memory", "4G")
    neighbour, route = bench.light_client()
    neighbour.allocate(bench.gpus[0].memory_bytes - 512 * MIB, route)
    (found,) = probe(bench, "vgpu-run", "--slice", "first")
    assert found["limit"] == "unproven"


def test_probe_passes_on_why_the_gpu_is_refused(bench):
    done = bench.hami(HIP_DEVICE_MEMORY_LIMIT="lots").run(VGPU, "probe")
    assert done.returncode == 1
    assert "lots" in done.stderr
    assert "Traceback" not in done.stderr


def examine(launcher, **variables):
    done = launcher.vgpu("doctor", "--json", **variables)
    results = {result["check"]: result for result in json.loads(done.stdout)}
    failed = {name for name, result in results.items() if result["status"] == "failed"}
    assert done.returncode == bool(failed)
    assert all(result["fix"] for result in results.values() if result["status"] in ("failed", "warning"))
    return results, failed


def test_doctor_passes_a_healthy_machine_with_a_real_allocation(bench):
    results, failed = examine(bench)
    assert (results["trial"]["status"], failed) == ("ok", set())
    assert 200 * MIB < bench.peak_bytes() <= 256 * MIB
    assert booked(bench) == []
    bench.run_client()
    assert "warning  trial         no room" in bench.vgpu("doctor").stdout


@pytest.mark.driver_only
def test_doctor_misses_the_agent_only_where_a_slice_needs_one(bench):
    def agent_check():
        return next(result for name, result in doctor.examine(host_of(bench)) if name == "agent")

    make_slice(bench, "fixed", cores=25)
    assert agent_check().status == "skipped"
    make_slice(bench, "batch", best_effort=True)
    status, text, fix = agent_check()
    assert (status, "1 elastic slice, such as 'batch'" in text, "vgpu agent" in fix) == (
        "warning",
        True,
        True,
    )
    play_agent(bench)
    assert agent_check()[:2] == ("ok", "running, for 1 elastic slice")


def test_doctor_finds_every_fault_at_once(bench):
    (bench.folder / "admin.toml").write_text("nonsense")
    broken = {
        "VGPU_SYSROOT": bench.folder,
        "VGPU_ROCM_PATH": bench.folder,
        "VGPU_STATE_DIR": "/dev/null/state",
    }
    results, failed = examine(bench, VGPU_SIMULATE=None, **broken)
    assert failed >= {"driver", "runtime", "state folder", "admin file"}
    assert "--simulate" in results["driver"]["fix"]
    assert results["trial"]["status"] == "skipped"


def test_doctor_names_the_group_to_join(bench):
    alice, kfd = User(bench, ALICE), bench.sysroot / "dev/kfd"
    kfd.chmod(0o660)
    os.chown(kfd, 0, 1)
    bench.state.chmod(0o777)
    results, _ = examine(alice, VGPU_SIMULATE=None, VGPU_SYSROOT=bench.sysroot)
    assert "usermod -aG" in results["permissions"]["fix"]
    assert "chmod 1777" in results["state folder"]["fix"]


def test_shim_path(bench):
    assert bench.vgpu("shim-path").stdout == f"{vgpu_shim.shim_path()}\n"


@pytest.mark.slow
def test_the_demo_limits_one_tenant_and_then_lends_as_the_readme_shows(bench):
    done = Launcher(bench, bench.command_environment).run(sys.executable, "-m", "vgpu.cli.demo")
    assert done.returncode == 0, done.stderr
    assert "simulated" in done.stdout
    assert "hipErrorOutOfMemory\n  steady  allocates" in done.stdout
    limit_bytes = min(16 * GIB, bench.gpus[0].memory_bytes // 4)
    # The second tenant fills half of its limit, and its save areas may take 1/32 more.
    assert 1.4 * limit_bytes < bench.peak_bytes() < 1.54 * limit_bytes
    assert booked(bench) == []

    def second_act(text):
        act = re.search(r"^Lending.*?woke\.$", text, re.DOTALL | re.MULTILINE)[0]
        return re.sub(r"MI\w+|[\d.]+", "N", act).split()

    assert second_act(done.stdout) == second_act((CHECKOUT / "README.md").read_text())
    busy, idle, awake = map(int, re.findall(r"(\d+) +[\d.]+ x$", done.stdout, re.MULTILINE))
    assert busy == awake == idle / 4


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("excluded_gpus = [7]", "7"),
        ("[users.nobodyy]\nslices = 1", "nobodyy"),
        ('[each_user]\nmax_memory = "8G"', "stops only loans"),
    ],
)
def test_the_doctor_names_a_rule_that_applies_to_nothing(bench, text, name):
    (bench.folder / "admin.toml").write_text(text)
    results = json.loads(bench.vgpu("doctor", "--json").stdout)
    (result,) = (result for result in results if result["check"] == "admin file")
    assert result["status"] == "warning"
    assert name in result["detail"]


def test_doctor_says_that_wsl_is_not_supported(bench):
    (bench.folder / "wsl/dev").mkdir(parents=True)
    (bench.folder / "wsl/dev/dxg").touch()
    results, failed = examine(bench, VGPU_SIMULATE=None, VGPU_SYSROOT=bench.folder / "wsl")
    assert "driver" in failed
    assert results["driver"]["detail"].startswith("WSL is not supported")


def test_doctor_tests_the_caller_s_own_cgroup(bench):
    """A folder stands for the cgroup tree. Each step removes the obstacle that the last one found."""
    root, region = bench.sysroot / "sys/fs/cgroup", f"drm/{bench.gpus[0].pci_address}/vram"
    own = root / "user.slice/job.scope"
    own.mkdir(parents=True)
    (bench.sysroot / "proc/self").mkdir(parents=True)
    (bench.sysroot / "proc/self/cgroup").write_text("0::/user.slice/job.scope\n")
    (own / "cgroup.procs").write_text("1\n")
    (bench.folder / "admin.toml").write_text("so that no trial runs")

    def verdict(launcher=bench):
        result = examine(launcher)[0]["kernel cap"]
        return f"{result['status']}: {result['detail']}"

    assert verdict().startswith("skipped")
    (root / "dmem.capacity").touch()
    assert "registers no dmem region" in verdict()
    (root / "dmem.capacity").write_text(f"{region} {GIB}\n")
    for cgroup in (root, own.parent):
        assert verdict().endswith(f"dmem is not enabled in {cgroup}/cgroup.subtree_control")
        (cgroup / "cgroup.subtree_control").write_text("memory dmem\n")
    (own / "cgroup.controllers").write_text("memory dmem\n")
    assert verdict().endswith("holds other processes")
    (own / "dmem.max").write_text(f"{region} {GIB}\n")
    assert verdict().startswith("ok: this cgroup has a dmem.max already")
    (own / "dmem.max").unlink()
    (own / "cgroup.procs").write_text("")
    assert verdict().startswith("ok: vgpu-run can set")
    assert verdict(User(bench, ALICE)).endswith("is not yours to change")


@pytest.mark.driver_only
def test_probe_takes_neither_a_resize_nor_a_loan_for_a_broken_limit(bench, start_agent):
    start_agent()
    resize = ["sh", "-c", 'vgpu resize job --cores 100 >/dev/null && exec "$@"', "sh"]
    (found,) = probe(bench, "vgpu-run", "--name=job", "--memory=1G", "--max-memory=4G", "--cores=25", *resize)
    assert (found["limit"], found["mask"]) == ("live", "absent")
    assert GIB < bench.peak_bytes() < 4 * GIB
