"""Failed resets and hives, as the Kubernetes drivers, placement and the commands see them."""

import json

import pytest

from cli.commands import host_of
from vgpu.diagnosis import doctor
from vgpu.errors import NoRoomError
from vgpu.hardware import health as hardware_health
from vgpu.hardware.readings import SILENCE, is_silent
from vgpu.hardware.recording import write_files
from vgpu.hardware.uevents import parse_event
from vgpu.kubernetes import health
from vgpu.request.parse import parse_request
from vgpu.slices import book, standing

pytestmark = pytest.mark.driver_only

RESET, WITH_HIVE = "was just reset", "was just reset with its xGMI hive"
LOCKED = "takes no new process: a reset has left KFD locked"


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now


@pytest.fixture
def bench(make_bench):
    return make_bench("mi300x:2+w7900")


@pytest.fixture
def watch(bench, monkeypatch):
    """A Health, and a function that lets time pass and gives each GPU's trouble."""
    clock, watcher, host = Clock(), health.Health(), host_of(bench)
    for module in (health, hardware_health):
        monkeypatch.setattr(module, "time", clock)

    def troubles_after(seconds):
        clock.now += seconds
        return [watcher.trouble(host, gpu) for gpu in bench.gpus]

    return watcher, troubles_after


def card_folder(bench, gpu):
    return bench.sysroot / f"sys/bus/pci/devices/{bench.gpus[gpu].pci_address}"


def test_a_failed_reset_is_found_with_no_event_and_kfd_is_not_held(bench, watch, monkeypatch):
    _, troubles_after = watch
    with monkeypatch.context() as patch:
        patch.setattr(hardware_health, "is_kfd_locked", lambda *_: pytest.fail("opened /dev/kfd"))
        assert troubles_after(0) == [None] * 3
    bench.machine.hang(0, locks_kfd=False)
    assert troubles_after(5) == [SILENCE, SILENCE, None]
    assert bench.machine.books().processes == []
    bench.machine.hang(0)
    assert troubles_after(3600) == [SILENCE, SILENCE, LOCKED]
    assert health.Health().trouble(host_of(bench), bench.gpus[1]) == SILENCE  # also after a restart

    bench.machine.recover(0)  # on a kernel that sends no event
    assert troubles_after(5) == [RESET, RESET, None]
    assert troubles_after(60) == [None] * 3
    bench.machine.switch_partition(0, "DPX")
    assert troubles_after(0) == ["is of an earlier partition mode", None, None]


def test_the_event_of_one_card_counts_for_its_hive(bench, watch):
    watcher, troubles_after = watch
    bench.machine.hang(1)
    watcher.note_event(parse_event(bench.machine.recover(1)))
    assert troubles_after(0) == [WITH_HIVE, RESET, None]
    assert troubles_after(60) == [None] * 3
    watcher.note_event(parse_event(bench.machine.recover(2)))
    assert troubles_after(0) == [None, None, RESET]


def test_a_card_that_may_sleep_is_asked_seldom_and_never_while_it_sleeps(bench, watch):
    _, troubles_after = watch
    power = card_folder(bench, 2) / "power"
    write_files(power, {"control": "auto\n", "autosuspend_delay_ms": "5000\n", "runtime_status": "active\n"})
    assert troubles_after(0)[2] is None
    # From here on, any read of its sensors would show.
    bench.machine.hang(2, locks_kfd=False)
    assert [troubles_after(5)[2] for _ in range(3)] == [None] * 3
    write_files(power, {"runtime_status": "suspended\n"})
    assert troubles_after(60)[2] is None
    write_files(power, {"runtime_status": "active\n"})
    assert troubles_after(20)[2] == SILENCE
    bench.machine.recover(2)
    write_files(power, {"runtime_status": "error\n"})
    assert troubles_after(20)[2] == SILENCE


def test_a_card_with_one_bad_sensor_or_none_is_not_dead(bench):
    sensor = card_folder(bench, 0) / "gpu_busy_percent"
    sensor.unlink()
    sensor.mkdir()
    assert not is_silent(bench.sysroot, bench.gpus[0])
    assert not is_silent(bench.folder, bench.gpus[0])


def test_placement_avoids_a_dead_card_and_the_commands_name_it(bench):
    host = host_of(bench)

    def offer(**sizing):
        content, warnings = book.preview(host, parse_request(memory="8G", **sizing), book.Description())
        return [one.gpu.index for one in content.allocations], warnings

    bench.machine.hang(0)
    assert offer() == ([2], [])
    assert offer(gpu="1") == ([1], [f"GPU 1 {SILENCE} (see vgpu doctor)"])
    standing.create(host, parse_request(gpu="2"), book.Description("all"))
    with pytest.raises(NoRoomError, match="on GPU 2"):
        offer()

    listed = json.loads(bench.vgpu("devices", "--json").stdout)
    assert [gpu["silent"] for gpu in listed] == [True, True, False]
    assert f"\nGPU 1 {SILENCE}.\n" in bench.vgpu("devices").stdout
    _, result = next(doctor.examine(host))
    assert result[:2] == ("failed", f"GPU 0, 1 {SILENCE}; KFD takes no new process, on any GPU")
