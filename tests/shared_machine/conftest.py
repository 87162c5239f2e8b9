import contextlib
import tempfile
from pathlib import Path

import pytest

from shared_machine.machine import Machine
from support.bench import Bench


@pytest.fixture(scope="module")
def machine(rocm, toolchain):
    """With two 48 GiB cards."""
    folder = Path(tempfile.mkdtemp(prefix="vgpu-test-"))
    folder.chmod(0o755)
    with (
        contextlib.closing(Bench("w7900:2", rocm, toolchain, folder)) as bench,
        contextlib.closing(Machine(bench)) as made,
    ):
        yield made
