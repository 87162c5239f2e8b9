import pytest

from support import need_module


@pytest.fixture
def make_stage(monkeypatch):
    """A stage whose driver has not started. Its clocks run fast."""
    need_module("kubernetes")
    from dra.stage import Stage
    from kubernetes_plugin.node_stage import stage_maker
    from vgpu.kubernetes.dra import loop

    yield from stage_maker(monkeypatch, Stage, loop, TICK=0.01, RETRY=0.05, RESCAN=0.1, RESYNC=0.2)


@pytest.fixture
def stage(make_stage):
    return make_stage().start()
