"""Which of the machine's GPUs a program got."""

from support.bench import Bench
from support.client import Client, Out

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


def hip_devices(bench: Bench, client: Client) -> list[int]:
    """The machine's index of each of HIP's devices."""
    addresses = [
        client.check("hipDeviceGetPCIBusId", Out(32), 32, device).buffers[0][:12].decode()
        for device in range(client.call("hipGetDeviceCount", Out(4)).value)
    ]
    # HIP gives a partition's number as the PCI function.
    known = [f"{gpu.pci_address[:-1]}{gpu.partition or 0}" for gpu in bench.gpus]
    return [known.index(address) for address in addresses]


def with_uuids(bench: Bench, variables: dict[str, str]) -> dict[str, str]:
    """`{2}` in a value stands for the UUID of GPU 2."""
    return {name: value.format(*(gpu.id for gpu in bench.gpus)) for name, value in variables.items()}
