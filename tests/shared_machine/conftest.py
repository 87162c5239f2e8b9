import contextlib

import pytest

from shared_machine.machine import Machine
from support import new_public_folder
from support.bench import Bench


@pytest.fixture(scope="module")
def machine(rocm, toolchain):
    """With two 48 GiB cards."""
    folder = new_public_folder()
    with (
        contextlib.closing(Bench("w7900:2", rocm, toolchain, folder)) as bench,
        contextlib.closing(Machine(bench)) as made,
    ):
        yield made
