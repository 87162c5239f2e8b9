"""A shared buffer is charged once, for as long as any process of the slice keeps it."""

import random
import resource

import pytest

from compatibility.install import released_source
from support import hip, lacking
from support.client import GIB, MIB, OUT_OF_MEMORY, Out

BLOCK = 600 * MIB
EXPORT_DMABUF, IMPORT_DMABUF, IPC_EXPORT, IPC_IMPORT = 0xC0104B24, 0xC0184B1D, 0xC0204B81, 0xC0304B80
FD_TO_HANDLE, GEM_CLOSE = 0xC00C642E, 0x40086409
BY_DESCRIPTOR = 1


def assert_holds(bench, held, block_count):
    assert held.ledger_bytes() == bench.used_bytes()
    assert bench.used_bytes() // BLOCK == block_count


def open_by_ipc(importer, maker, block):
    token = maker.check("hipIpcGetMemHandle", Out(64), block).buffers[0]
    return importer.check("hipIpcOpenMemHandle", Out(), hip.ByValue(token), 1).value


def pass_descriptor(sender, fd, receiver):
    """As a message on a socket would: the same open file."""
    pidfd = receiver.call("syscall", 434, sender.pid, 0).status  # pidfd_open
    received = receiver.call("syscall", 438, pidfd, fd, 0).status  # pidfd_getfd
    receiver.check("close", pidfd)
    if received < 0:
        lacking("permission to trace a sibling process")
    return received


@pytest.mark.parametrize("legacy", ["0", "1"])
@pytest.mark.parametrize("ending", ["frees", "is killed"])
def test_a_buffer_stays_charged_when_its_maker_lets_go(bench, legacy, ending):
    held = bench.make_slice(GIB)
    maker, first, second = (held.client(HSA_ENABLE_IPC_MODE_LEGACY=legacy) for _ in range(3))
    block = maker.allocate(BLOCK)
    open_by_ipc(first, maker, block)
    imported = open_by_ipc(second, maker, block)
    assert_holds(bench, held, 1)
    assert second.memory_info()[0] == bench.room_bytes(GIB)
    maker.free(block) if ending == "frees" else maker.kill()
    for importer in (first, second):
        assert_holds(bench, held, 1)
        assert second.memory_info()[0] == bench.room_bytes(GIB)
        assert importer.try_allocate(BLOCK) == OUT_OF_MEMORY
        first.kill()
    second.check("hipIpcCloseMemHandle", imported)
    if legacy == "0" and bench.runtime.version[:2] == (7, 2):  # it leaks a GEM handle on each side
        assert_holds(bench, held, 1)
        maker.kill()
        second.kill()
    assert_holds(bench, held, 0)
    held.client().allocate(BLOCK)
    (usage,) = held.usage().gpus.values()
    assert usage.peak_bytes == bench.peak_bytes() <= GIB


def test_workers_that_hand_over_their_buffers_and_exit_stop_at_the_limit(bench):
    held = bench.make_slice(2 * GIB)
    parent, statuses = held.client(), []
    preloads = f"{bench.toolchain.ipc_exit()}:{held.environment['LD_PRELOAD']}"
    for _ in range(4):
        worker = held.client(LD_PRELOAD=preloads)
        reply = worker.call("hipMalloc", Out(), BLOCK)
        statuses.append(reply.status)
        if reply.status == 0:
            open_by_ipc(parent, worker, reply.value)
        assert worker.finish() == 0, worker.stderr
    assert statuses == [0, 0, 0, OUT_OF_MEMORY]
    assert_holds(bench, held, 3)
    parent.kill()
    held.client().allocate(3 * BLOCK)


def export_virtual_memory(maker, importer):
    properties = hip.handle_properties()
    properties = properties[:4] + bytes([BY_DESCRIPTOR]) + properties[5:]
    handle = maker.check("hipMemCreate", Out(), BLOCK, properties, 0).value
    fd = maker.check("hipMemExportToShareableHandle", Out(4), handle, BY_DESCRIPTOR, 0).value
    return pass_descriptor(maker, fd, importer)


def import_virtual_memory(bench, importer, fd):
    # HIP took the descriptor's address before ROCm 7.1.
    argument = fd if bench.runtime.version >= (7, 1) else fd.to_bytes(8, "little")
    return importer.call("hipMemImportFromShareableHandle", Out(), argument, BY_DESCRIPTOR)


@pytest.mark.parametrize("maker_ends_first", [False, True])
def test_a_virtual_memory_handle_stays_charged(bench, maker_ends_first):
    held = bench.make_slice(GIB)
    maker, importer = held.client(), held.client()
    fd = export_virtual_memory(maker, importer)
    if maker_ends_first:
        maker.kill()
    imported = import_virtual_memory(bench, importer, fd)
    assert imported.status == 0
    importer.check("close", fd)
    maker.kill()
    assert_holds(bench, held, 1)
    assert importer.try_allocate(BLOCK) == OUT_OF_MEMORY
    importer.kill()
    held.client().allocate(BLOCK)


def test_a_buffer_that_only_a_descriptor_kept_has_to_fit_when_it_is_imported(bench):
    held = bench.make_slice(GIB)
    maker, importer = held.client(), held.client()
    fd = export_virtual_memory(maker, importer)
    maker.kill()
    block = importer.allocate(BLOCK)
    assert import_virtual_memory(bench, importer, fd).status != 0
    assert "600 MiB requested" in importer.stderr
    importer.free(block)
    assert import_virtual_memory(bench, importer, fd).status == 0
    assert_holds(bench, held, 1)


def test_an_outer_slice_pays_for_what_one_inner_slice_keeps_of_another(bench):
    outer, making, importing = (bench.make_slice(GIB) for _ in range(3))
    maker, importer = (inner.client(LD_AUDIT=f"{inner.link}:{outer.link}") for inner in (making, importing))
    open_by_ipc(importer, maker, maker.allocate(BLOCK))
    maker.kill()
    assert_holds(bench, outer, 1)
    assert importer.try_allocate(BLOCK) == OUT_OF_MEMORY


class Holder:
    """A process that makes, shares and frees buffers by raw ioctls."""

    def __init__(self, bench, held):
        self.client, self.route = held.light_client()
        self.kfd, self.gpu_id = divmod(self.route.extra, 1 << 32)
        self.render_node = self.client.open(f"/dev/dri/renderD{bench.gpus[0].render_minor}")
        self.handles, self.gem_handles = [], set()

    def send(self, fd, request, layout, *fields):
        error, fields = self.client.ioctl(fd, request, layout, *fields)
        assert error == 0, self.client.stderr
        return fields

    def import_token(self, other, handle):
        token = other.send(other.kfd, IPC_EXPORT, "3Q2I", handle, 0, 0, self.gpu_id, 0)[1:3]
        self.handles.append(self.send(self.kfd, IPC_IMPORT, "5Q2I", 0, 0, 0, *token, self.gpu_id, 0)[0])

    def import_dmabuf(self, other, handle, by_drm=False):
        exported = other.send(other.kfd, EXPORT_DMABUF, "QIi", handle, 0, 0)[2]
        fd = pass_descriptor(other.client, exported, self.client)
        other.client.check("close", exported)
        if by_drm:
            self.gem_handles.add(self.send(self.render_node, FD_TO_HANDLE, "IIi", 0, 0, fd)[0])
        else:
            self.handles.append(self.send(self.kfd, IMPORT_DMABUF, "QQIi", 0, 0, self.gpu_id, fd)[1])
        self.client.check("close", fd)

    def free_one(self):
        if self.gem_handles:
            self.send(self.render_node, GEM_CLOSE, "II", self.gem_handles.pop(), 0)
        elif self.handles:
            self.client.free(self.handles.pop(0), self.route)


@pytest.mark.parametrize("by_token", [False, True])
def test_the_ledger_equals_the_books_through_any_sharing(bench, by_token):
    held, dice = bench.make_slice(256 * MIB), random.Random(10)
    holders = [Holder(bench, held) for _ in range(4)]
    for _ in range(400):
        one, other, action = dice.choice(holders), dice.choice(holders), dice.random()
        if action < 0.3:
            size_bytes, room_bytes = dice.randint(1, 40) * MIB, 224 * MIB - bench.used_bytes()
            reply = one.client.call(one.route.allocate, Out(), size_bytes, one.route.extra)
            assert (reply.status == 0) == (size_bytes <= room_bytes)
            one.handles += [] if reply.status else [reply.value]
        elif action < 0.6 and other.handles and by_token:
            one.import_token(other, dice.choice(other.handles))
        elif action < 0.6 and other.handles:
            one.import_dmabuf(other, dice.choice(other.handles), by_drm=action < 0.4)
        elif action < 0.96:
            one.free_one()
        else:
            one.client.kill()
            holders[holders.index(one)] = Holder(bench, held)
        assert held.ledger_bytes() == bench.used_bytes()


def test_a_buffer_may_be_exported_in_both_ways(bench):
    held = bench.make_slice(GIB)
    maker, by_dmabuf, by_token = (Holder(bench, held) for _ in range(3))
    maker.handles.append(maker.client.allocate(BLOCK, maker.route))
    by_dmabuf.import_dmabuf(maker, maker.handles[0])
    by_token.import_token(maker, maker.handles[0])
    assert_holds(bench, held, 1)
    by_dmabuf.free_one()
    maker.free_one()
    assert_holds(bench, held, 1)
    by_token.free_one()
    assert_holds(bench, held, 0)


def test_a_ledger_that_cannot_grow_is_reported_and_sharing_goes_on(bench):
    held = bench.make_slice(GIB)
    maker, importer = Holder(bench, held), Holder(bench, held)
    resource.prlimit(maker.client.pid, resource.RLIMIT_FSIZE, (16 * MIB, 16 * MIB))
    for _ in range(2):
        importer.import_dmabuf(maker, maker.client.allocate(MIB, maker.route))
    assert maker.client.stderr.count("vgpu: a shared buffer will not be charged") == 1
    assert held.ledger_bytes() == bench.used_bytes() == 2 * MIB


@pytest.mark.slow
def test_a_released_shim_in_the_slice_does_not_disturb_the_count(bench, tmp_path):
    source = released_source(tmp_path) / "csrc"
    files = [*(source / "audit").glob("*.c"), *(source / "core").glob("*.c")]
    flags = [
        "-O1",
        "-ffreestanding",
        "-fno-stack-protector",
        "-fvisibility=hidden",
        "-nostdlib",
        f"-I{source}/core",
    ]
    released = bench.toolchain.library("libreleased.so", *flags, *files)
    held = bench.make_slice(GIB)
    maker, importer = Holder(bench, held), Holder(bench, held)
    importer.import_dmabuf(maker, maker.client.allocate(BLOCK, maker.route))
    maker.client.kill()
    held.link.unlink()
    held.link.symlink_to(released)
    old = Holder(bench, held)  # it takes the maker's slot
    old.client.allocate(100 * MIB, old.route)
    assert_holds(bench, held, 1)
    assert importer.client.fill(importer.route).size_bytes == 196 * MIB
    assert old.client.try_allocate(700 * MIB, old.route) == OUT_OF_MEMORY
    importer.free_one()
    assert_holds(bench, held, 0)
