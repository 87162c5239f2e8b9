"""Real podman, in a sandbox that the tests of this folder share."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

import pytest

from containers.engine import Engine, Station


@pytest.fixture(scope="package")
def engine(toolchain, rocm):
    # Not in tmp_path, whose parents other users cannot enter.
    folder = Path(tempfile.mkdtemp(prefix="vgpu-podman-"))
    folder.chmod(0o755)
    try:
        with Engine(folder, toolchain, rocm) as started:
            yield started
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def make_station(engine):
    stations = []

    def make(spec="mi300x"):
        stations.append(Station(engine, spec))
        return stations[-1]

    yield make
    for station in stations:
        station.close()


@pytest.fixture
def station(make_station):
    return make_station()
