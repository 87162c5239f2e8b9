"""GPUs of every catalogue model, and a book of slices to place requests in."""

from vgpu.base.units import format_cu_list
from vgpu.hardware.catalogue import find_model, models, queue_slots
from vgpu.hardware.topology import Gpu
from vgpu.placement.allocation import Booking
from vgpu.placement.place import place
from vgpu.placement.policy import Policy
from vgpu.request.parse import parse_request

SHAPES = [(model.key, mode) for model in models() if model.cus for mode in model.xcds_per_partition or [None]]


def make_gpu(name="mi300x", mode=None, index=0, **changes):
    model = find_model(name)
    xcds = model.xcds_per_partition[mode] if mode else model.xcds
    gpu = Gpu(
        index=index,
        id=f"GPU-{index + 1:016x}",
        visible_token=f"GPU-{index + 1:016x}",
        node=index + 1,
        gpu_id=1000 + index,
        render_minor=128 + index,
        unique_id=index + 1,
        device_id=model.device_ids[0],
        model=model,
        series=model.series,
        gfx=model.gfx,
        cus=model.cus * xcds // model.xcds,
        xcds=xcds,
        engines_per_xcd=model.shader_engines and model.shader_engines // model.xcds,
        cus_per_wgp=model.cus_per_wgp,
        memory_bytes=model.memory_bytes * xcds // model.xcds,
        is_apu=model.is_apu,
        pci_address=f"0000:{index + 1:02x}:00.0",
        partition=None,
        compute_partition=mode,
        memory_partition=None,
        numa_node=0,
        hive_id=0,
        queue_slots=queue_slots(model.gfx_target_version),
    )
    return gpu._replace(**changes)


class Machine:
    def __init__(self, *names, **policy):
        self.gpus = [make_gpu(name, index=index) for index, name in enumerate(names or ["mi300x"])]
        self.policy = Policy(**policy)
        self.bookings = []
        self.outside = {}  # by index
        self.measured = []

    def measure_outside(self, gpus):
        self.measured += [gpu.index for gpu in gpus]
        return {gpu.id: self.outside[gpu.index] for gpu in gpus if gpu.index in self.outside}

    def book(self, name="job", *, uid=None, bounds=None, turn=None, **request):
        allocations = place(
            parse_request(**request),
            self.gpus,
            self.bookings,
            self.policy,
            uid=uid,
            bounds=bounds,
            turn=turn,
            measure_outside=self.measure_outside,
        )
        self.bookings += [Booking(name, allocation, uid, turn) for allocation in allocations]
        return allocations

    def cus(self, name="job", **request):
        return ";".join(format_cu_list(allocation.cu_mask) for allocation in self.book(name, **request))

    def indices(self, name="job", **request):
        return [allocation.gpu.index for allocation in self.book(name, **request)]

    def release(self, *names):
        self.bookings = [booking for booking in self.bookings if booking.slice_name not in names]
