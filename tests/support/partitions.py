"""Where a program lands after a partition switch, by the driver's books."""

from compatibility.stored import container_variables
from support import hip, wait_for
from support.bench import Launcher
from support.client import GIB, MIB, OUT_OF_MEMORY
from vgpu.hardware.topology import read_gpus

REFUSED = "are not here, as after a change of partition mode"


def container_of(bench, edits):
    """Starts host processes with the variables and mounts of a CDI spec's `containerEdits`."""
    variables = dict(variable.split("=", 1) for variable in edits["env"])
    mounts = {mount["containerPath"]: mount["hostPath"] for mount in edits["mounts"]}
    return Launcher(bench, container_variables(bench.folder, variables, mounts))


def where_it_runs(bench, client):
    """By the driver's books: the id and CU count of the GPU that a client fills to 1 GiB, and its masks."""
    hip.stream(client)
    assert client.fill(first_bytes=256 * MIB, last_bytes=256 * MIB, most_blocks=8).error == OUT_OF_MEMORY, (
        client.stderr
    )
    books = bench.machine.books()
    (used,) = [gpu for gpu in books.gpus if gpu.vram_bytes]
    assert GIB // 2 < used.vram_bytes <= GIB
    masks = {queue.mask for queue in books.compute_queues if queue.live}
    client.finish()
    wait_for(lambda: not bench.machine.books().processes, "the client to leave the driver")
    return read_gpus(bench.sysroot)[used.index].id, used.cus, masks


def assert_gets_no_gpu(bench, client):
    bench.machine.reset()
    assert client.try_allocate(MIB) != 0
    assert any(REFUSED in message for message in client.messages), client.stderr
    client.finish()
    books = bench.machine.books()
    assert (books.queues, {gpu.peak_vram_bytes for gpu in books.gpus}) == ([], {0})
