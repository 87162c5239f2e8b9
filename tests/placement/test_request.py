import pytest

from vgpu.base.units import GIB, MIB, WHOLE, Share, format_size
from vgpu.request.parse import Request, RequestError, parse_request
from vgpu.request.resources import parse_quantity


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, Request()),
        ({"memory": "16G", "cores": "25"}, Request(memory=16 * GIB, cores=Share(25))),
        ({"memory": 16 * GIB, "cores": 25}, Request(memory=16 * GIB, cores=Share(25))),
        ({"memory": 16e9, "cores": 25.0}, Request(memory=16 * 10**9, cores=Share(25))),
        ({"memory": " 1.5 GiB\r", "cores": " 025 %"}, Request(memory=1536 * MIB, cores=Share(25))),
        ({"memory": "50%"}, Request(memory=Share(50))),
        ({"memory": "0"}, Request(memory=WHOLE)),
        ({"gpus": "2", "cus": "64"}, Request(gpu_count=2, cus=64)),
        ({"gpu": "1, GPU-ab"}, Request(gpu_count=2, gpu_selectors=("1", "GPU-ab"))),
        ({"gpu": [1, 0]}, Request(gpu_count=2, gpu_selectors=("1", "0"))),
        ({"gpu": 0}, Request(gpu_selectors=("0",))),
        ({"cu_mask": "1:0xF0; 0:0-3"}, Request(gpu_count=2, cu_masks=(0x0F, 0xF0))),
        ({"policy": "Spread", "align": "stripe"}, Request(spread=True, align_stripes=True)),
    ],
)
def test_flags(options, expected):
    assert parse_request(**options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "lots"}, "--memory 'lots'.*16G"),
        ({"memory": "4096"}, "4096M"),
        ({"memory": 4096}, "4096M"),
        ({"memory": ""}, "empty"),
        ({"memory": "-1G"}, "'-1G'"),
        ({"memory": True}, "not a size"),
        ({"memory": float("nan")}, "not a size"),
        ({"memory": 10**5000}, "huge"),
        ({"memory": "101%"}, "1 to 100"),
        ({"cores": "0"}, "--cores '0'.*1 to 100"),
        ({"cores": "12.5"}, "whole percentage"),
        ({"cores": "0.5"}, "write 50"),
        ({"cores": 152}, "--cus 152"),
        ({"cores": "9" * 5000}, r"999\.\.\."),
        ({"cus": 0}, "at least 1"),
        ({"gpus": "two"}, "--gpus 'two'"),
        ({"gpu": "0,"}, "blank"),
        ({"gpu": 0, "gpus": 1}, "--gpus and --gpu"),
        ({"cores": 5, "cus": 8}, "--cores and --cus"),
        ({"cu_mask": "0-75"}, "0:0-75"),
        ({"cu_mask": "0:0x0"}, "no CU"),
        ({"cu_mask": "0:1,1"}, "twice"),
        ({"cu_mask": ""}, "0:0-75"),
        ({"cu_mask": "1:0-7"}, "--gpu"),
        ({"cu_mask": "0:0-7", "gpus": 2}, "the slice has 2 GPUs"),
        ({"policy": "random"}, "pack or spread"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_flags_are_explained(options, message):
    with pytest.raises(RequestError, match=message):
        parse_request(**options)


@pytest.mark.parametrize(
    ("text", "number"),
    [("16k", 16000), ("16Ki", 16384), ("1.5Ki", 1536), ("1e3", 1000), ("2000m", 2), ("+7", 7), (4096.0, 4096)]
    + [(text, None) for text in ("500m", "16K", "1,024", "", ".", "1 k", None, True, [1])],
)
def test_kubernetes_quantities(text, number):
    assert parse_quantity(text) == number


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ("amd.com/gpu=2", (2, WHOLE, WHOLE)),
        ("amd.com/gpumem=16k", (1, 16000 * MIB, WHOLE)),
        ("amd.com/gpumem=0 amd.com/gpucores=25", (1, WHOLE, Share(25))),
        ("amd.com/gpumem-percentage=30", (1, Share(30), WHOLE)),
        ("amd.com/gpumem-percentage=30,amd.com/gpumem=1024", (1, GIB, WHOLE)),
        (
            "mthreads.com/vgpu=1 mthreads.com/sgpu-memory=32 mthreads.com/sgpu-core=8",
            (1, 16 * GIB, Share(8, 16)),
        ),
        ("mthreads.com/sgpu-memory=32", (1, 16 * GIB, None)),
        ("mthreads.com/sgpu-core=4", (1, WHOLE, Share(4, 16))),
        ("mthreads.com/vgpu=1", (1, WHOLE, WHOLE)),
        ("mthreads.com/vgpu=1 mthreads.com/sgpu-core=4", (1, WHOLE, WHOLE)),
        ("mthreads.com/vgpu=2 mthreads.com/sgpu-memory=192 mthreads.com/sgpu-core=32", (2, WHOLE, WHOLE)),
    ],
)
def test_resources_take_hamis_defaults(limits, expected):
    request = parse_request(limits=limits.split())
    assert (request.gpu_count, request.memory, request.cores) == expected


@pytest.mark.parametrize(
    ("limits", "note"),
    [
        ({"mthreads.com/vgpu": 1, "mthreads.com/sgpu-core": 4}, "ignoring mthreads.com/sgpu-core"),
        ({"amd.com/gpumem": 1024, "amd.com/gpumem-percentage": 5}, "amd.com/gpumem wins"),
        ({"amd.com/gpumem": 16}, "write 16384 for 16 GiB"),
    ],
)
def test_surprising_resources_leave_a_note(limits, note):
    assert note in parse_request(limits=limits).notes[0]


def test_flags_fill_in_before_hamis_defaults():
    assert parse_request(limits=["amd.com/gpumem=1024"], cus=16, gpu=1) == Request(1, ("1",), GIB, None, 16)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ("amd.com/gpumem=4Gi", "counts MiB.*write 4096 for 4 GiB"),
        ("amd.com/gpumem=4096m", "write 4096 for"),
        ("amd.com/gpumem=4GB", "write 4096 for"),
        ("amd.com/gpumem=8", "write 8192 for 8 GiB"),
        ("amd.com/gpumem=-1", "whole number of MiB"),
        ("amd.com/gpumem=16,384", "'16,384'"),
        ("mthreads.com/sgpu-memory=16384", "512 MiB.*write 32 for 16 GiB"),
        ("mthreads.com/sgpu-core=50", "sixteenths"),
        ("amd.com/gpucores=0", "1 to 100"),
        ("amd.com/gpucores=25%", "write 25"),
        ("amd.com/gpu=0.5", "whole GPUs"),
        ("amd.com/gpu=0", "0 GPUs"),
        ("amd.com/gpu=0 amd.com/gpucores=5", "set amd.com/gpu to 1"),
        ("amd.com/gpu-mem=1024", r"did you mean amd.com/gpumem\?"),
        ("cpu=1", "choose from"),
        ("amd.com/gpu", "RESOURCE=VALUE"),
        ("amd.com/gpu=1 amd.com/gpu=2", "twice"),
        ("amd.com/gpu=1 mthreads.com/sgpu-core=2", "mixed"),
    ],
)
def test_bad_resources_are_explained(limits, message):
    with pytest.raises(RequestError, match=message):
        parse_request(limits=limits.split())


def test_a_flag_and_a_resource_may_not_both_set_one_amount():
    with pytest.raises(RequestError, match="--memory and --limit"):
        parse_request(limits=["amd.com/gpumem=1024"], memory="2G")


@pytest.mark.parametrize("size_bytes", [512 * MIB, 1536 * MIB, 100 * GIB, 191 * GIB - MIB])
def test_a_size_shown_as_free_can_be_asked_for(size_bytes):
    assert size_bytes * 0.999 < parse_request(memory=format_size(size_bytes)).memory <= size_bytes
