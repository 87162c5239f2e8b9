"""Real uevents, sent through the kernel in a network namespace of the test's own."""

import os
import struct
import subprocess
import sys

import pytest

from daemon.running import running, samples
from support import need_program, need_root, unshare, wait_for
from vgpu.hardware.uevents import parse_event

SEND = """
import socket, struct, sys
event = sys.stdin.buffer.read()
with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15) as kernel:
    kernel.sendto(struct.pack("IHHII", 16 + len(event), 16, 1, 0, 0) + event, (0, 0))
"""
FETCH = """
import socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
    connection.sendall(b"GET /metrics HTTP/1.0\\r\\n\\r\\n")
    sys.stdout.buffer.write(connection.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2])
"""
# As systemd's RestrictAddressFamilies does it: socket(AF_NETLINK, ...) fails.
NO_NETLINK = [(0x20, 0, 0, 0), (0x15, 0, 3, 41), (0x20, 0, 0, 16), (0x15, 0, 1, 16)]
NO_NETLINK += [(0x06, 0, 0, 0x50000 | 97), (0x06, 0, 0, 0x7FFF0000)]
FILTERED = """
import ctypes, os, struct, sys
rules = ctypes.create_string_buffer(bytes.fromhex(sys.argv[1]))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", len(rules) // 8, ctypes.addressof(rules))) == 0
os.execv(sys.argv[2], sys.argv[2:])
"""


@pytest.mark.slow
def test_a_reset_is_counted_for_its_gpu_and_a_removal_causes_a_rescan(make_bench):
    need_root()
    bench = make_bench(count=2)
    launcher = [*unshare("--net"), "sh", "-c", f'{need_program("ip")} link set lo up && exec "$@"', "sh"]
    with running(bench, launcher=launcher) as vgpud:
        namespace = f"/proc/{vgpud.process.pid}/ns/net"
        assert os.readlink(namespace) != os.readlink("/proc/self/ns/net")
        inside = [need_program("nsenter"), f"--net={namespace}", sys.executable, "-S", "-c"]

        def send(action, *fields):
            path = f"/devices/pci0000:00/0000:00:01.1/{bench.gpus[1].pci_address}/drm/card1"
            words = [f"{action}@{path}", f"ACTION={action}", f"DEVPATH={path}", *fields, ""]
            subprocess.run([*inside, SEND], input="\0".join(words).encode("latin-1"), check=True)

        def resets():
            exposition = subprocess.check_output([*inside, FETCH, str(vgpud.port)], text=True)
            return [value for _, value in samples(exposition, "vgpu_gpu_resets_total")]

        assert resets() == [0, 0]
        send("change", "SUBSYSTEM=drm", "HOTPLUG=1")
        send("change", "SUBSYSTEM=drm", "WEDGED=none", "TASK=\xff")
        wait_for(lambda: resets() == [0, 1], "the reset")
        send("\xff", "SUBSYSTEM=drm")  # pyroute2 cannot parse it
        wait_for(lambda: send("change", "SUBSYSTEM=drm", "WEDGED=none") or resets()[1] > 1, "the next reset")

        (bench.sysroot / f"dev/dri/renderD{bench.gpus[1].render_minor}").unlink()
        send("remove", "SUBSYSTEM=drm")
        wait_for(lambda: resets() == [0], "a rescan well before the periodic one", seconds=30)


def test_without_netlink_it_serves_and_claims_no_count_of_resets(bench):
    rules = b"".join(struct.pack("HBBI", *rule) for rule in NO_NETLINK)
    with running(bench, launcher=[sys.executable, "-c", FILTERED, rules.hex()]) as vgpud:
        assert (vgpud.values("vgpu_uevents_listening"), vgpud.values("vgpu_gpu_resets_total")) == ([0], [])
        assert "cannot listen for uevents" in vgpud.log


def test_other_devices_and_monitors_being_plugged_in_are_no_news():
    assert parse_event({"ACTION": "add", "SUBSYSTEM": "net"}) is None
    assert parse_event({"ACTION": "change", "SUBSYSTEM": "drm", "HOTPLUG": "1"}) is None
    assert not parse_event({"ACTION": "add", "SUBSYSTEM": "kfd"}).is_reset
