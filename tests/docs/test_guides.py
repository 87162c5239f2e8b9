"""Each guide prints what it shows, and the simulated driver's books agree with what it says."""

import contextlib
import shlex

import pytest

from docs.guide import Reader, is_shown, put_stand_ins
from docs.pages import GUIDES
from shared_machine.machine import Machine
from support import need_module, wait_for
from support.bench import changed
from support.client import GIB


def on_the_gpu(bench):
    """By the driver's books: for each process with queues, its whole GiB and the number of their CUs."""
    books = bench.machine.books()
    gib_of = {process.pid: process.vram_bytes[0] // GIB for process in books.processes}
    return {
        (gib_of.get(queue.pid), len(queue.mask or range(books.gpus[0].cus)))
        for queue in books.compute_queues
        if queue.live
    }


def hip_of(bench):
    return str(min(bench.runtime.library_folder.glob("libamdhip64.so*")))


def follow(reader, guide, bench, states, actions=None):
    """`states` has, in order, the starts of some commands and what must be on the GPU after each.

    `actions` has what to do after some commands.
    """
    with contextlib.closing(reader):
        for command in reader.follow((GUIDES / guide).read_text()):
            if actions and command in actions:
                actions[command]()
            if states and command.startswith(states[0][0]):
                expected = states.pop(0)[1]
                wait_for(lambda: on_the_gpu(bench) == expected, f"{expected} after {command}")  # noqa: B023
    assert states == []


def reader_on(bench):
    put_stand_ins(bench.folder)
    home = {"HOME": bench.folder, "XDG_DATA_HOME": None, "JUPYTER_DATA_DIR": None}
    return Reader(changed(bench.command_environment, {**home, "STAND_IN_HIP": hip_of(bench)}), bench.folder)


@pytest.mark.slow
@pytest.mark.driver_only
def test_one_workstation(make_bench):
    need_module("ipykernel")
    bench = make_bench("w7900")
    states = [("vgpu ps", {(20, 48)}), ("vgpu resize", {(20, 48)}), ("vgpu kill", set())]
    follow(reader_on(bench), "workstation.md", bench, states)


@pytest.mark.slow
@pytest.mark.driver_only
def test_serving_beside_batch_work(make_bench):
    bench = make_bench("mi300x")
    states = [
        ("vgpu ps", {(80, 228), (60, 304)}),
        ("vgpu ps", {(80, 228), (60, 76)}),
        ("vgpu resize", {(80, 228)}),
    ]
    follow(reader_on(bench), "serving.md", bench, states)


@pytest.mark.slow
@pytest.mark.driver_only
def test_a_labs_shared_server(make_bench):
    """In namespaces of its own, since the guide sets the machine up."""
    bench = make_bench("w7900")
    put_stand_ins(bench.folder)
    with contextlib.closing(Machine(bench)) as machine:

        def as_user(name, command):
            line = f"cd {bench.folder} && exec {shlex.join(machine.on_gpu(*variables))} {command} 2>&1"
            return f"su - {name} -c {shlex.quote(line)} 2>/dev/null"  # su itself reports a killed command

        def start_services():
            """In place of systemd."""
            log = machine.path("/run/agent.log")
            with log.open("w") as file:
                machine.start(*machine.on_gpu("vgpu", "agent"), stderr=file)
            wait_for(lambda: "booking a slice" in log.read_text(), "the agent to listen")

        variables = [f"PATH={machine.environment['PATH']}", f"STAND_IN_HIP={hip_of(bench)}"]
        reader = Reader(machine.environment, "/", machine.command(*machine.on_gpu()), as_user)
        states = [
            ("vgpu ps", {(30, 96), (10, 96)}),
            ("python train.py --gib 10", {(30, 96), (10, 96)}),
            ("vgpu kill", {(10, 96)}),
        ]
        follow(reader, "lab-server.md", bench, states, {"vgpu setup --all-users": start_services})


PRINTED = [
    "GPU  MEMORY",
    "  0  48 GiB",
    "",
    "SLICE     USED  CUS",
    "a        1 GiB   48",
    "b            0    8",
    "ok 7",
]


@pytest.mark.parametrize(
    ("shown", "is_right"),
    [
        (["ok ...", "SLICE  CUS", "b      8", "a      48"], True),
        (["ok 8"], False),
        (["..."], True),
        (["...", "ok 8"], False),
        (["ok 7.1"], True),
        (["ok 7.5"], False),
        ([], False),
        (["ok 7", "SLICE  CUS", "a      48"], False),
        (["ok 7", "SLICE  CUS", "a      8", "b      48"], False),
        (["ok 7", "SLICE  LIMIT", "a      ...", "b      ..."], False),
    ],
)
def test_wrong_output_is_noticed(shown, is_right):
    assert is_shown(shown, PRINTED) == is_right
