"""Which CU counts a GPU honours.

The driver deals a mask's bits round-robin: first over XCDs, then over shader engines. An *atom* is the
shortest run of bits that reaches every XCD in whole CU pairs; a *stripe* reaches every shader engine.
"""

from math import lcm

from vgpu.hardware.topology import Gpu
from vgpu_shim import Geometry


def geometry_of(gpu: Gpu) -> Geometry:
    return Geometry(gpu.cus, gpu.xcds, gpu.cus_per_wgp > 1)


def atom_cus(gpu: Gpu) -> int:
    return min(lcm(gpu.xcds, gpu.cus_per_wgp), gpu.cus)


def stripe_cus(gpu: Gpu) -> int:
    engines = gpu.engines_per_xcd or 1
    # With one XCD a whole pair goes to each engine in turn; with several, single CUs do.
    return engines * gpu.cus_per_wgp if gpu.xcds == 1 else lcm(gpu.xcds * engines, gpu.cus_per_wgp)


def valid_count(gpu: Gpu, wanted_cus: int) -> int:
    """Round down to whole pairs, but never below one CU on each XCD: an XCD with none runs unmasked."""
    return max(wanted_cus - wanted_cus % gpu.cus_per_wgp, atom_cus(gpu))


def aligned_count(gpu: Gpu, cus: int) -> int:
    """Round down to a size that loads its shader engines equally. The poorest one sets the speed."""
    if cus == gpu.cus:
        return cus
    step = stripe_cus(gpu) if cus >= stripe_cus(gpu) else atom_cus(gpu)
    return valid_count(gpu, cus - cus % step)
