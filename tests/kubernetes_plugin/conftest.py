from __future__ import annotations

import tempfile
from pathlib import Path

import pytest

from support import need_module


@pytest.fixture
def make_stage(monkeypatch):
    """A stage whose plugin has not started. Its clocks run fast."""
    need_module("kubernetes")
    from kubernetes_plugin.stage import Stage
    from vgpu.kubernetes import events, retries
    from vgpu.kubernetes.deviceplugin import loop

    monkeypatch.setattr(loop, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(loop, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(loop, "RESCAN_SECONDS", 0.1)
    monkeypatch.setattr(retries, "ROOM_WAIT_SECONDS", 0)
    monkeypatch.setattr(events, "CHECK_SECONDS", 0.2)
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
    """Two MI300X under HAMi's scheduler."""
    return make_stage().start()
