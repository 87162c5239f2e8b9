"""Options, markers and fixtures of the whole suite. docs/testing.md describes them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from support import lacking, new_public_folder
from support.toolchain import Toolchain

if TYPE_CHECKING:
    from support.agent import Agent
    from support.bench import Bench, Launcher
    from vgpu.simulator.runtime import Runtime

MARKERS = {
    "core": "also runs on the older ROCm releases, where the default model may be an MI210",
    "slow": "runs only with --all, or in CI",
    "hardware": "can be judged by a real driver's sysfs, so it also runs with --hardware",
    "cluster": "starts a one-node Kubernetes cluster, and runs only with --cluster",
    "runtime": "may load ROCm, so CI runs it on ROCm 7 too; given to each test that uses the fixture `rocm`",
    "driver_only": "uses that fixture but does not depend on ROCm's version, and is too slow to run twice",
    "tree(name)": "needs the programs of .ci/trees/NAME.packages, and runs only under `.ci/tree run NAME`",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rocm", metavar="PREFIX", help="test on this ROCm, not on the one that vgpu finds")
    parser.addoption("--all", action="store_true", help="include the slow tests")
    parser.addoption("--hardware", action="store_true", help="run what a real GPU can judge, on GPU 0")
    parser.addoption("--cluster", action="store_true", help="run the tests on a real Kubernetes cluster")
    parser.addoption(
        "--hami-scheduler", metavar="FILE", help="with --cluster, HAMi's binary for the stand-in"
    )


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if prefix := config.getoption("--rocm"):
        os.environ["VGPU_ROCM_PATH"] = str(Path(prefix).absolute())
        _check_runtime()
    if config.getoption("--hardware") and not os.access("/dev/kfd", os.R_OK | os.W_OK):
        raise pytest.UsageError("--hardware needs an AMD GPU, and /dev/kfd is absent or not writable")


def _check_runtime() -> None:
    from vgpu.errors import VgpuError
    from vgpu.simulator.runtime import find_runtime

    try:
        find_runtime()
    except VgpuError as error:
        raise pytest.UsageError(f"--rocm: {error}") from None


def pytest_itemcollected(item: pytest.Item) -> None:
    if "rocm" in getattr(item, "fixturenames", ()) and not item.get_closest_marker("driver_only"):
        item.add_marker("runtime")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    with_slow = config.getoption("--all") or os.environ.get("CI") == "true"

    def is_wanted(item: pytest.Item) -> bool:
        if config.getoption("--hardware") and not item.get_closest_marker("hardware"):
            return False
        if config.getoption("--cluster") != bool(item.get_closest_marker("cluster")):
            return False
        if tree := item.get_closest_marker("tree"):
            return os.environ.get("VGPU_TEST_TREE") in tree.args
        return with_slow or not item.get_closest_marker("slow")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session")
def rocm() -> Runtime:
    from vgpu.errors import VgpuError
    from vgpu.simulator.runtime import find_runtime

    try:
        return find_runtime()
    except VgpuError as error:
        lacking(f"a ROCm runtime: {error}")


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory: pytest.TempPathFactory) -> Toolchain:
    base = tmp_path_factory.getbasetemp()
    return Toolchain((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "built")


@pytest.fixture
def make_bench(
    request: pytest.FixtureRequest, rocm: Runtime, toolchain: Toolchain
) -> Iterator[Callable[..., Bench]]:
    """`make_bench("w7900:2")`, or `make_bench(count=2, clock=True)` for the default model."""
    from support.bench import Bench

    benches: list[Bench] = []

    def make(spec: str | None = None, count: int = 1, clock: bool = False) -> Bench:
        if spec is None and not request.config.getoption("--hardware"):
            spec = f"{'mi300x' if rocm.version >= (6,) else 'mi210'}:{count}{'+clock' * clock}"
        folder = new_public_folder()
        benches.append(Bench(spec, rocm, toolchain, folder))
        return benches[-1]

    yield make
    for bench in benches:
        bench.close()


@pytest.fixture
def bench(make_bench: Callable[..., Bench]) -> Bench:
    """One MI300X; an MI210 before ROCm 6; the real machine with --hardware."""
    return make_bench()


@pytest.fixture
def alice(bench: Bench) -> Launcher:
    from cli.commands import ALICE, User

    return User(bench, ALICE)


@pytest.fixture
def bob(bench: Bench) -> Launcher:
    from cli.commands import BOB, User

    return User(bench, BOB)


@pytest.fixture
def start_agent(bench: Bench) -> Iterator[Callable[..., Agent]]:
    """`start_agent("--grace", "0")` returns once the agent serves the bench, or has stepped aside."""
    from support.agent import Agent

    with contextlib.ExitStack() as cleanup:

        def start(*options: str, launcher: Sequence[str | Path] = ()) -> Agent:
            agent = cleanup.enter_context(contextlib.closing(Agent(bench, *options, launcher=launcher)))
            agent.wait_for_log(" slices")
            return agent

        yield start


@pytest.fixture
def agent(start_agent: Callable[..., Agent]) -> Agent:
    return start_agent()


@pytest.fixture(params=["slice", "bare"])
def tenant(request: pytest.FixtureRequest, bench: Bench) -> Launcher:
    """A 1 GiB limit, once as a slice folder and once as HAMi's variables alone."""
    if request.param == "slice":
        return bench.make_slice(1 << 30)
    return bench.hami(HIP_DEVICE_MEMORY_LIMIT="1024m")


@pytest.fixture
def _in_this_process(bench, monkeypatch):
    """Points the Python API at the bench."""
    for name in os.environ.keys() - bench.command_environment.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in bench.command_environment.items():
        monkeypatch.setenv(name, value)
