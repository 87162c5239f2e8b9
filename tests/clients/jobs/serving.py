"""Lets a test call a job's functions one by one, and read the driver's books between the calls."""

import json
import socket


def serve(functions):
    """Answers each line `[name, *arguments]` on stdin, which is a socket, with the result as JSON."""
    with socket.socket(fileno=0).makefile("rw", buffering=1) as channel:
        print("ready", file=channel, flush=True)
        for line in channel:
            name, *arguments = json.loads(line)
            print(json.dumps(functions[name](*arguments)), file=channel, flush=True)


def fill_with(allocate, kept, block_bytes, out_of_memory):
    """Adds blocks to `kept` until the framework raises its own error. Gives their bytes and its text."""
    for blocks in range(1000):
        try:
            kept.append(allocate(block_bytes))
        except out_of_memory as error:
            return blocks * block_bytes, str(error)
    raise AssertionError(f"{blocks} blocks of {block_bytes} bytes were all granted")
