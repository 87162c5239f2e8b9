from __future__ import annotations

import tempfile
from pathlib import Path

import pytest

from support import need_module


@pytest.fixture
def make_stage(monkeypatch):
    """A stage whose driver has not started. Its clocks run fast."""
    need_module("kubernetes")
    from dra.stage import Stage
    from vgpu.kubernetes import events, retries
    from vgpu.kubernetes.dra import loop

    for name, seconds in {"TICK": 0.01, "RETRY": 0.05, "RESCAN": 0.1, "RESYNC": 0.2}.items():
        monkeypatch.setattr(loop, f"{name}_SECONDS", seconds)
    monkeypatch.setattr(events, "CHECK_SECONDS", 0.2)
    monkeypatch.setattr(retries, "ROOM_WAIT_SECONDS", 0)
    stages = []
    # Not in tmp_path, which is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="vgpu-test-") as folder:

        def make(spec="mi300x:2"):
            stages.append(Stage(Path(folder), spec))
            return stages[-1]

        yield make
        for stage in stages:
            stage.close()


@pytest.fixture
def stage(make_stage):
    return make_stage().start()
