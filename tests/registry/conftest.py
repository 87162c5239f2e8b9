import subprocess

import pytest

from cli.commands import VGPU_RUN


@pytest.fixture
def start(bench):
    """Starts a vgpu-run whose command prints its mask, and lives until its stdin closes."""
    runs = []

    def start(*options):
        command = [VGPU_RUN, *options, "--", "sh", "-c", 'echo "mask $HSA_CU_MASK"; cat']
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        runs.append(subprocess.Popen(command, env=bench.command_environment, text=True, **pipes))
        return runs[-1]

    yield start
    for run in runs:
        with run:
            run.kill()
