"""The driver's calls as raw ioctls, with no runtime."""

from __future__ import annotations

import os

from support.client import Client, Route

CREATE_QUEUE, DESTROY_QUEUE, UPDATE_QUEUE, SET_CU_MASK = 0xC0584B02, 0xC0084B03, 0x40184B07, 0x40104B1A
ALLOC, FREE, MAP, UNMAP = 0xC0284B16, 0x40084B17, 0xC0184B18, 0xC0184B19
IMPORT_DMABUF, AVAILABLE_MEMORY, EXPORT_DMABUF = 0xC0184B1D, 0xC0104B23, 0xC0104B24
GEM_CLOSE, HANDLE_TO_FD, FD_TO_HANDLE, GEM_CREATE = 0x40086409, 0xC00C642D, 0xC00C642E, 0xC0206440
CREATE_EVENT, SET_EVENT, WAIT_EVENTS = 0xC0204B08, 0x40084B0A, 0xC0184B0C
AQL = 2


class Driver:
    """One client's /dev/kfd and first render node. Methods return errno, or assert that there was none."""

    def __init__(self, bench, client: Client | None = None) -> None:
        self.client = client or bench.client()
        self.route: Route = bench.open_driver(self.client)
        self.kfd, self.gpu_id = self.route.extra >> 32, bench.gpus[0].gpu_id
        self.render = self.client.open("/dev/dri/renderD128")

    def ask(self, fd: int, request: int, layout: str, *fields: int) -> tuple[int, ...]:
        error, answer = self.client.ioctl(fd, request, layout, *fields)
        assert error == 0, os.strerror(error)
        return answer

    def allocate(self, size_bytes: int) -> int:
        return self.client.allocate(size_bytes, self.route)

    def try_allocate(self, size_bytes: int) -> int:
        return self.client.try_allocate(size_bytes, self.route)

    def free(self, handle: int) -> int:
        return self.client.ioctl(self.kfd, FREE, "Q", handle)[0]

    def available_bytes(self) -> int:
        return self.ask(self.kfd, AVAILABLE_MEMORY, "QI4x", 0, self.gpu_id)[0]

    def export(self, handle: int) -> int:
        return self.ask(self.kfd, EXPORT_DMABUF, "QIi", handle, 0, -1)[2]

    def gem_handle(self, dmabuf: int, render: int | None = None) -> int:
        return self.ask(render or self.render, FD_TO_HANDLE, "IIi", 0, 0, dmabuf)[0]

    def gem_close(self, handle: int, render: int | None = None) -> None:
        self.ask(render or self.render, GEM_CLOSE, "I4x", handle)

    def inode(self, fd: int) -> int:
        return os.stat(f"/proc/{self.client.pid}/fd/{fd}").st_ino

    def create_queue(self, ring: int = 0, pointers: int = 0, priority: int = 7) -> int:
        fields = (ring, pointers, pointers and pointers + 8, 0, 4096, self.gpu_id, AQL, 100, priority, 0)
        return self.ask(self.kfd, CREATE_QUEUE, "4Q6I32x", *fields)[9]

    def update(
        self, queue: int, ring: int, ring_bytes: int = 4096, percentage: int = 100, priority: int = 7
    ) -> int:
        return self.client.ioctl(
            self.kfd, UPDATE_QUEUE, "Q4I", ring, queue, ring_bytes, percentage, priority
        )[0]

    def set_mask(self, queue: int, mask: int, bit_count: int = 320) -> int:
        words = self.client.store(mask.to_bytes(256, "little"))
        return self.client.ioctl(self.kfd, SET_CU_MASK, "IIQ", queue, bit_count, words)[0]
