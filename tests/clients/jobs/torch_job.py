"""A PyTorch program. Its libcuda.so.1 is torch_adapter.c."""

import ctypes
import os

from serving import fill_with, serve

# Loaded first, its symbols hide those of NVIDIA's runtime.
ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)

import torch  # noqa: E402

kept = []


def total_bytes():
    assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1]
    return torch.cuda.mem_get_info()[1]


def _allocate(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


def keep(size_bytes):
    kept.append(_allocate(size_bytes))


def fill(block_bytes):
    return fill_with(_allocate, kept, block_bytes, torch.OutOfMemoryError)


def drop():
    """The blocks go to PyTorch's cache."""
    kept.clear()


def empty_cache():
    torch.cuda.empty_cache()


def round_trip(size_bytes):
    """Whether data comes back from the end of a new block of that size."""
    data = torch.arange(250, dtype=torch.uint8)
    end = _allocate(size_bytes)[-len(data) :]
    return end.copy_(data).cpu().equal(data)


def allocator():
    backend = torch.cuda.get_allocator_backend()
    return (
        "expandable" if backend == "native" and torch.cuda.memory_snapshot()[0]["is_expandable"] else backend
    )


class Numbers(torch.utils.data.Dataset):
    """Item i is `size_bytes` of the value i, and the PID of the worker that made it."""

    def __init__(self, count, size_bytes):
        self.count = count
        self.size_bytes = size_bytes

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.full([self.size_bytes], index, dtype=torch.uint8), os.getpid()


def load(start_method, count, size_bytes):
    """Copies an epoch to the GPU, and keeps nothing. Gives each batch's last byte there, and the workers."""
    loader = torch.utils.data.DataLoader(
        Numbers(count, size_bytes), num_workers=2, pin_memory=True, multiprocessing_context=start_method
    )
    last_bytes, workers = [], set()
    for batch, pid in loader:
        last_bytes.append(batch.to("cuda", non_blocking=True)[0, -1].item())
        workers.add(pid.item())
    return last_bytes, len(workers)


def _produce(connection, size_bytes, mark):
    try:
        tensor = _allocate(size_bytes)
    except torch.OutOfMemoryError:
        connection.send(None)
    else:
        tensor[-1:].copy_(torch.tensor([mark], dtype=torch.uint8))
        connection.send(tensor)
    connection.recv()


def take_from_worker(size_bytes, mark):
    """Keeps a tensor that a worker made, which then exits. Gives its last byte, or None if it was refused."""
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_produce, args=(theirs, size_bytes, mark))
    worker.start()
    theirs.close()
    tensor = ours.recv()
    ours.send("received")
    worker.join()
    assert worker.exitcode == 0, worker.exitcode
    if tensor is None:
        return None
    kept.append(tensor)
    return tensor[-1].item()


if __name__ == "__main__":
    serve(globals())
