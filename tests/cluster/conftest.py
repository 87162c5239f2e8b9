from __future__ import annotations

import pytest

from cluster.rig import Rig
from support import new_public_folder
from support.bench import Bench


@pytest.fixture(scope="session")
def cluster(rocm, toolchain):
    """One serves every module, since it is slow to start."""
    folder = new_public_folder()
    bench = Bench("mi300x:2", rocm, toolchain, folder)
    try:
        rig = Rig(bench)
        try:
            rig.start()
            yield rig
        except Exception:
            print(rig.logs())
            raise
        finally:
            rig.close()
    finally:
        bench.close()
