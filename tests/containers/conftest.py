"""Real podman, in a sandbox that the tests of this folder share."""

from __future__ import annotations

import shutil

import pytest

from containers.engine import Engine, Station
from support import new_public_folder


@pytest.fixture(scope="package")
def engine(toolchain, rocm):
    folder = new_public_folder()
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
