"""A system call that fails, or a kill, at any point of any operation: nothing is lost or booked twice."""

import contextlib
import errno
import functools
import itertools
import operator
import os
import resource
import shutil
import tempfile
from pathlib import Path

import pytest

import vgpu
import vgpu_shim
from cli.commands import booked, folder_of
from support.client import GIB, OUT_OF_MEMORY
from support.faults import KILL, run_with_fault
from vgpu.errors import NoRoomError, VgpuError
from vgpu.host import open_host
from vgpu.registry import history, store
from vgpu.registry.locations import find_state
from vgpu.request.parse import parse_request
from vgpu.slices import book, standing, update
from vgpu.slices.host import Host

FAULTS = {"EMFILE": errno.EMFILE, "ENOSPC": errno.ENOSPC, "EIO": errno.EIO, "kill": KILL}


class Scene:
    """One MI300X with the running slice `job` of 100 GiB, and the standing slice `web` of 20."""

    def __init__(self, machine: Host, folder: Path):
        environ = {"VGPU_STATE_DIR": str(folder), "VGPU_ADMIN_FILE": os.devnull}
        self.host = Host(machine.sysroot, find_state(environ), environ)
        self.host.gpus = self.host.registry.gpus = machine.gpus
        self.job = self.book("job", 100)
        self.create("web", 20)
        # Old enough for a sweep to remove it whole, if that took it for ended.
        os.utime(folder / self.job.id, (0, 0))

    def book(self, name, gib, wait_seconds=0):
        request = parse_request(memory=gib * GIB, cores=25)
        return book.book(self.host, request, book.Description(name), wait_seconds)

    def create(self, name, gib):
        standing.create(self.host, parse_request(memory=gib * GIB, cores=25), book.Description(name))

    def resize(self, name, **request):
        update.resize(self.host, name, parse_request(**request))

    def pool(self):
        standing.create(self.host, parse_request(memory=GIB), book.Description("pool"))

    def limits_gib(self):
        return {one.slice_name: one.allocation.memory_bytes // GIB for one in self.host.bookings()}

    def see(self):
        assert self.limits_gib() == BEFORE

    def reboot_web(self):
        shutil.rmtree(next(self.host.registry.folder.glob("web@*")))

    def leave_a_dead_slice(self):
        os.close(self.book("dead", 30)._grant)

    def check(self, allowed):
        """The neighbour is untouched, what is listed works, and all other room can be booked."""
        limits = self.limits_gib()
        assert limits in [*allowed, *({**one, "pool": 1} for one in allowed if one)]
        masks = [one.allocation.cu_mask for one in self.host.bookings() if one.allocation.exclusive]
        assert sum(masks) == functools.reduce(operator.or_, masks)
        with self.host.registry.opened(self.job.id) as folder:
            grant = os.open(vgpu_shim.GRANT_NAME, os.O_RDONLY, dir_fd=folder)
        assert vgpu_shim.read_grant(grant).gpus[0].limit_bytes == limits["job"] * GIB
        os.close(grant)
        assert self.job.link.exists()
        assert self.job.usage() is not None
        for name in limits.keys() - {"job"}:
            lease = standing.join(self.host, name)
            assert lease.link.exists()
            assert lease.usage() is not None
            lease.release(processes_may_remain=False)
            assert standing.remove(self.host, name)
        with pytest.raises(NoRoomError):
            self.book("too-much", 192 - limits["job"])
        self.book("rest", 191 - limits["job"]).release(processes_may_remain=False)
        self.job.release(processes_may_remain=False)
        assert self.limits_gib() == {}


def files_in(state: Path):
    def content(path):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return file.read(1 << 16)  # a ledger is mostly a hole

    identity = operator.attrgetter("st_ino", "st_mode", "st_size", "st_mtime_ns")
    return {path: (identity(path.lstat()), content(path)) for path in state.rglob("*")}


BEFORE = {"job": 100, "web": 20}
# For each: what to prepare, the operation, and the limits once it has succeeded and its process has gone.
OPERATIONS = {
    "list": (None, Scene.see, BEFORE),
    "book": (None, lambda scene: scene.book("new", 30).release(False), BEFORE),
    "book after waiting": (None, lambda scene: scene.book("new", 30, 5).release(False), BEFORE),
    "book too much": (None, lambda scene: scene.book("new", 80), None),
    "sweep": (Scene.leave_a_dead_slice, lambda scene: scene.book("new", 80), None),
    "create": (None, lambda scene: scene.create("new", 30), {**BEFORE, "new": 30}),
    "join after a resize": (
        lambda scene: [scene.resize("web", memory=gib * GIB) for gib in (10, 20)],
        lambda scene: standing.join(scene.host, "web").release(False),
        BEFORE,
    ),
    "join after a reboot": (
        Scene.reboot_web,
        lambda scene: standing.join(scene.host, "web").release(False),
        BEFORE,
    ),
    "raise": (None, lambda scene: scene.resize("job", memory=120 * GIB), {**BEFORE, "job": 120}),
    "lower": (None, lambda scene: scene.resize("web", memory=10 * GIB), {**BEFORE, "web": 10}),
    "move the pool's CUs to a slice": (Scene.pool, lambda scene: scene.resize("web", cores=50), BEFORE),
    "remove": (None, lambda scene: standing.remove(scene.host, "web"), {"job": 100}),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_fault_at_each_system_call(name, fault, monkeypatch):
    monkeypatch.setattr(store, "probe_times", lambda: [None])  # nothing here execs
    prepare, operation, after = OPERATIONS[name]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        machine = open_host("mi300x", {"VGPU_STATE_DIR": root})
        state, scene = Path(root, "state"), None
        for position in itertools.count():
            if scene is None:
                scene = Scene(machine, state)
                if prepare:
                    prepare(scene)
                before = files_in(state)
            outcome, call = run_with_fault(lambda scene=scene: operation(scene), FAULTS[fault], position)
            print(f"{fault} at call {position}, {call}: {outcome}")
            assert outcome != "crashed"
            assert outcome != "done" or after is not None
            if call and outcome != "done" and files_in(state) == before:
                continue  # most faults strike before the first change, so the scene serves again
            scene.check([after] if outcome == "done" else [BEFORE, after])
            shutil.rmtree(state)
            scene = None
            if call is None:
                break
    assert position > 5
    assert outcome == ("refused" if after is None else "done")


def test_a_caller_that_is_short_of_descriptors_harms_no_live_slice(bench):
    client = bench.run_client("--name", "train", "--memory", "1G", "--cores", "100")
    os.utime(folder_of(bench, "train"), (0, 0))

    def reserve_with(spare):
        os.environ.update(bench.command_environment)
        with contextlib.suppress(NoRoomError):
            vgpu.reserve(cores=5, simulate=bench.spec)  # all imports, while they are possible
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for descriptor in taken[:spare]:
            os.close(descriptor)
        with pytest.raises(VgpuError):
            vgpu.reserve(cores=5, simulate=bench.spec)

    for spare in range(8):
        if (pid := os.fork()) == 0:
            try:
                reserve_with(spare)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0, f"with {spare} descriptors to spare"
    assert booked(bench) == ["train"]
    client.send("exec")
    client.receive()
    assert client.try_allocate(2 * GIB) == OUT_OF_MEMORY


def test_writers_that_race_to_start_a_history_file_drop_no_others(bench):
    folder = bench.folder / "store"
    folder.mkdir()
    names = [f"history-{os.geteuid()}-{serial:08}-{racer}.jsonl" for serial in (1, 2) for racer in range(20)]
    for name in names:
        with open(folder / name, "wb") as file:
            file.truncate(history.FULL_FILE_BYTES)
    descriptor = os.open(folder, os.O_RDONLY)
    os.close(history._open_newest(descriptor))
    os.close(descriptor)
    assert set(os.listdir(folder)) > set(names)
