"""Shell scripts under vgpu-run, and what the history says of them."""

import json
import subprocess

from cli.commands import VGPU_RUN
from support import DEADLINE_SECONDS, kill_descendants

# It reports each SIGTERM, and goes on.
STUBBORN = "trap 'echo term' TERM; echo $$; while :; do sleep 0.05; done 2>/dev/null"


class Job:
    """`user` is the bench, or one of its users. It ends with the test."""

    def __init__(self, user, options, script="echo $$; exec sleep 100", **variables):
        command = [*getattr(user, "prefix", ()), VGPU_RUN, *options.split(), "--", "sh", "-c", script]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = {**user.bench.command_environment, **variables}
        self.process = subprocess.Popen(command, env=environment, cwd="/", text=True, **pipes)
        user.bench.cleanup.callback(self._close)

    def started(self):
        self.pid = int(self.process.stdout.readline())
        return self

    def waiting(self):
        assert "waiting" in self.process.stderr.readline()
        return self

    def finish(self):
        """Its status, and the rest of its output."""
        stdout, stderr = self.process.communicate(timeout=DEADLINE_SECONDS)
        return self.process.returncode, stdout, stderr

    def _close(self):
        if self.process.poll() is None:
            kill_descendants(self.process.pid)
        with self.process:
            self.process.kill()


def listing(user, *command):
    done = user.vgpu(*command, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def end_reasons(bench):
    return {one["name"]: one.get("end_reason") for one in listing(bench, "ps", "--history")}
