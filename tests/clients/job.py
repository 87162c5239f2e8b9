"""Runs a program of jobs/ under vgpu-run, and judges what every framework must do at its limit."""

import json
import sys
from pathlib import Path

from support import DEADLINE_SECONDS, unshare
from support.bench import SCRIPTS, application_bytes, changed
from support.client import GIB, MIB

LIMIT_BYTES = 2 * GIB
BLOCK_BYTES = 100 * MIB


class Job:
    """Its further attributes are the program's functions. It has no network, and a home folder of its own."""

    def __init__(self, bench, name, limit_bytes=LIMIT_BYTES, **variables):
        self.bench = bench
        self.limit_bytes = limit_bytes
        in_slice = [SCRIPTS / "vgpu-run", "--memory", str(limit_bytes), "--cores", "25", "--"]
        program = Path(__file__).parent / "jobs" / f"{name}_job.py"
        environment = changed(bench.command_environment, {"HOME": bench.folder, **variables})
        self.client = bench.start([*in_slice, *unshare("--net"), sys.executable, program], environment)

    def __getattr__(self, function):
        def call(*arguments):
            return json.loads(self.client.ask(json.dumps([function, *arguments]), 2 * DEADLINE_SECONDS))

        return call

    def fill_to_the_limit(self):
        """Gives the text of the framework's error, which must come from the slice, and only once full."""
        granted_bytes, error_text = self.fill(BLOCK_BYTES)
        assert 0 < granted_bytes <= self.bench.used_bytes() <= self.limit_bytes
        assert self.bench.used_bytes() > application_bytes(self.limit_bytes) - BLOCK_BYTES - 2 * MIB
        assert "vgpu: out of memory on GPU 0" in self.client.stderr
        return error_text

    def assert_ends_well(self):
        """It exits with 0 and leaves nothing, and never passed the slice's memory or left its CUs."""
        assert self.client.finish() == 0, self.client.stderr
        assert self.bench.peak_bytes() <= self.limit_bytes
        self.bench.wait_for_use(0)
        books = self.bench.machine.books()
        quarter = set(range(books.gpus[0].cus // 4))
        assert frozenset().union(*(queue.cus_reached for queue in books.compute_queues)) == quarter
