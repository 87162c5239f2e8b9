"""Stands for each program that a guide's reader brings. Its file name says which. It uses the real HIP."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

NAME = Path(sys.argv[0]).name
REQUESTS = Path("requests")
GIB = 1 << 30
BLOCKING_SYNC = 4  # without it HIP spins while it waits


def say(text):
    os.write(1, f"{NAME}: {text}\n".encode())


def finish(text, status=0):
    say(text)
    os._exit(status)


class Gpu:
    def __init__(self, gib):
        self.hip, self.memory = ctypes.CDLL(os.environ["STAND_IN_HIP"]), ctypes.c_void_p()
        self.hip.hipGetErrorName.restype = ctypes.c_char_p
        self.call("hipSetDeviceFlags", BLOCKING_SYNC)
        self.call("hipMalloc", ctypes.byref(self.memory), ctypes.c_size_t(gib * GIB))
        self.work()

    def call(self, function, *arguments):
        if status := getattr(self.hip, function)(*arguments):
            finish(self.hip.hipGetErrorName(status).decode(), 1)

    def work(self):
        self.call("hipMemset", self.memory, 7, ctypes.c_size_t(4096))
        self.call("hipDeviceSynchronize")

    def keep_working(self, has_work=lambda: True):
        while True:
            time.sleep(0.05)
            if has_work():
                self.work()


def train(gib):
    gpu = Gpu(gib)
    say(f"training with {gib} GiB")
    gpu.keep_working()


def save_checkpoint(*_):
    time.sleep(1)
    finish("got SIGTERM, and saved a checkpoint")


if NAME == "train.py":
    train(int(sys.argv[2]) if sys.argv[1:2] == ["--gib"] else 20)
elif NAME == "batch.py":
    signal.signal(signal.SIGTERM, save_checkpoint)
    train(60)
elif NAME == "evaluate.py":
    Gpu(6)
    finish("done")
elif NAME == "serve.py":
    server = Gpu(80)
    say("ready, with 80 GiB")
    server.keep_working(REQUESTS.exists)
elif NAME == "send_requests.py":
    REQUESTS.touch()
    finish("sending")
