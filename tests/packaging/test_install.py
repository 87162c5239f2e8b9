"""Each way to install gives a product that limits a HIP program, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from support import CHECKOUT, lacking, need_module, need_program
from support.bench import changed
from support.checks import LIMIT_BYTES, assert_limited

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packaging"), pytest.mark.driver_only]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    git = need_program("git")
    if not (CHECKOUT / ".git").exists():
        lacking("a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in run(git, "ls-files", "-zco", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "--no-verify", "-m", "Snapshot")):
        run(git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(repository, tmp_path_factory):
    need_module("build")
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, repository)
    [wheel], [sdist] = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}


def test_wheel_serves_every_python_and_holds_only_the_two_packages_and_vgpu_run(sources):
    assert "-cp310-abi3-" in sources["wheel"].name
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    scripts = sources["wheel"].name.partition("-cp")[0] + ".data"
    folders = {name.split("/")[0] for name in names if ".dist-info/" not in name}
    assert folders == {
        "vgpu",
        "vgpu_shim",
        scripts,
    }
    assert any(name.endswith("/LICENSE") for name in names)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installed_product_limits_a_hip_program(bench, sources, kind):
    venv = bench.folder / ("a venv" if kind == "wheel" else "venv")
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin" / "pip", "install", "--no-compile", sources[kind], cwd=bench.folder)
    environment = changed(bench.command_environment, {"PYTHONPATH": None})
    assert run(venv / "bin" / "vgpu", "shim-path", cwd=bench.folder).startswith(str(venv.resolve()))

    options = ("--memory", str(LIMIT_BYTES), "--cores", "25")
    client = bench.start([venv / "bin" / "vgpu-run", *options, "--", bench.program], environment)
    assert_limited(bench, client)
    with open(f"/proc/{client.pid}/maps") as maps:
        assert [line for line in maps if "/libvgpu" in line and str(venv.resolve()) not in line] == []
    assert client.finish() == 0
