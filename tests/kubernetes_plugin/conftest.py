import pytest

from support import need_module


@pytest.fixture
def make_stage(monkeypatch):
    """A stage whose plugin has not started. Its clocks run fast."""
    need_module("kubernetes")
    from kubernetes_plugin.node_stage import stage_maker
    from kubernetes_plugin.stage import Stage
    from vgpu.kubernetes.deviceplugin import loop

    yield from stage_maker(monkeypatch, Stage, loop, TICK=0.01, RETRY=0.02, RESCAN=0.1)


@pytest.fixture
def stage(make_stage):
    """Two MI300X under HAMi's scheduler."""
    return make_stage().start()
