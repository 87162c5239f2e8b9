"""Variables, grants and ledgers that are changed, wrong or missing, and what the shim says."""

import os

import pytest

import vgpu_shim
from support import hip, unshare
from support.bench import application_bytes
from support.client import GIB, MIB, OUT_OF_MEMORY, Out
from vgpu.base.units import format_size

LIMIT = "HIP_DEVICE_MEMORY_LIMIT"


def assert_refused(bench, tenant, *words, **variables):
    client = tenant.client(**variables)
    assert client.try_allocate(MIB) != 0
    assert client.call("hipMallocManaged", Out(), MIB, 1).status != 0
    (line,) = client.stderr.splitlines()
    assert line.startswith("vgpu: refusing the GPU: ")
    assert [word for word in words if str(word) not in line] == []
    assert (bench.peak_bytes(), client.stdout, client.finish()) == (0, "", 0)
    bystander = tenant.run("echo", "fine", **variables)
    assert (bystander.returncode, bystander.stdout, bystander.stderr) == (0, "fine\n", "")


@pytest.mark.core
@pytest.mark.parametrize("name", [LIMIT, f"{LIMIT}_0"])
def test_the_device_plugins_variables_are_enough(bench, name):
    variables = {name: "4096m", "HSA_CU_MASK": "0:0-15", "ROCR_VISIBLE_DEVICES": bench.gpus[0].visible_token}
    client = bench.hami_client(**variables)
    hip.stream(client)
    assert client.fill().error == OUT_OF_MEMORY
    assert 0.96 * 4 * GIB < bench.peak_bytes() <= 4 * GIB
    assert {queue.mask for queue in bench.machine.books().compute_queues} == {frozenset(range(16))}


@pytest.mark.parametrize("value", ["4Gi", " 4 GB\r", "04g", "4294967296"])
def test_the_shim_reads_sizes_as_python_does(bench, value):
    assert bench.hami_client(**{LIMIT: value}).memory_info()[1] == vgpu_shim.parse_size(value) == 4 * GIB


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        (LIMIT, "lots", "such as 16G"),
        (LIMIT, "4096", "did you mean 4096M?"),
        (f"{LIMIT}_0", "-1", "such as 16G"),
        ("AMD_TASK_PRIORITY", "urgent", "0 for high"),
        ("HIP_OVERSUBSCRIBE", "maybe", "true or false"),
    ],
)
def test_a_bad_variable_refuses_the_gpu_and_nothing_else(bench, name, value, fix):
    assert_refused(bench, bench.hami(**{name: value}), f"{name}='{value}'", fix)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(("name", "value"), [(f"{LIMIT}_1", "1g"), ("HSA_CU_MASK", "1:0-75")])
def test_a_variable_with_the_machines_index_does_not_leave_the_gpu_open(make_bench, name, value, is_first):
    bench = make_bench(count=2)
    tenant = bench.hami()
    if not is_first:
        tenant.client()
    assert_refused(bench, tenant, f"{name} names GPU 1", **{name: value}, ROCR_VISIBLE_DEVICES="1")


def test_a_value_cannot_write_to_the_terminal(bench):
    assert_refused(bench, bench.hami(**{LIMIT: "\x1b[2J\n\x9b%s" + "x" * 5000}), "'?[2J??%sxxx", "...'")


def test_a_child_cannot_mend_a_bad_variable_by_dropping_it(bench):
    tenant = bench.hami(**{LIMIT: "lots"})
    tenant.client()
    assert_refused(bench, tenant, "lots", **{LIMIT: None})


def test_the_limit_holds_in_a_huge_environment(bench):
    padding = {f"PADDING_{number}": "x" * 100_000 for number in range(10)}
    assert bench.hami_client(**padding, **{LIMIT: "4096m"}).memory_info()[1] == 4 * GIB


def test_a_variable_can_tighten_a_limit_but_not_raise_it(bench, tenant):
    tenant.client()
    raised, tightened, cleared = (tenant.client(**{LIMIT: value}) for value in ("99g", "512m", None))
    assert [client.memory_info()[1] for client in (raised, tightened, cleared)] == [GIB, 512 * MIB, GIB]
    assert "cannot raise the limit of 1 GiB" in raised.stderr
    tightened.fill()
    assert bench.used_bytes() == application_bytes(512 * MIB)
    raised.fill()
    assert bench.used_bytes() == application_bytes(GIB)


def test_a_script_that_drops_the_limit_and_execs_keeps_it(bench):
    client = bench.hami(**{LIMIT: "1g"}).client(launcher=["env", "-u", LIMIT])
    client.fill()
    assert bench.peak_bytes() == application_bytes(GIB)


def test_a_new_limit_needs_no_file_deleted(bench):
    for limit_gib in (2, 8, 1):
        tenant = bench.hami(**{LIMIT: f"{limit_gib}g"})
        client = tenant.client()
        client.fill()
        (usage,) = tenant.usage().gpus.values()
        assert bench.used_bytes() == usage.peak_bytes == application_bytes(limit_gib * GIB)
        client.kill()


def test_gpus_outside_the_slice_do_not_exist(make_bench):
    bench = make_bench(count=3)
    held = bench.make_slice(GIB, gpus=[1], variables={"ROCR_VISIBLE_DEVICES": "1"})
    for visible in (None, "0,1,2"):
        client = held.client(ROCR_VISIBLE_DEVICES=visible)
        assert client.check("hipGetDeviceCount", Out(4)).value == 1
        client.allocate(256 * MIB)
    assert [bench.peak_bytes(gpu) for gpu in range(3)] == [0, 512 * MIB, 0]
    assert_refused(
        bench, held, "selects none of the slice's", "HIP_VISIBLE_DEVICES", ROCR_VISIBLE_DEVICES="0"
    )
    client = held.client()
    assert client.try_allocate(MIB, bench.open_driver(client, gpu=0)) == OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("grant", None, "no such file"),
        ("grant", b"", "truncated"),
        ("grant", b"VGPUGRNT\2\0\0\0" + bytes(5000), "newer vgpu"),
        ("ledger", None, "no such file"),
        ("ledger", b"junk" * 5000, "not a file that vgpu wrote"),
    ],
    ids=["no-grant", "empty-grant", "newer-grant", "no-ledger", "foreign-ledger"],
)
def test_a_broken_slice_refuses_the_gpu(bench, name, content, cause):
    held = bench.make_slice(GIB, variables={LIMIT: "1024m"})
    path = held.folder / name
    path.unlink() if content is None else path.write_bytes(content)
    assert_refused(bench, held, path, cause)


@pytest.mark.parametrize("kind", ["no-folder", "folder", "fifo", "data"])
def test_an_unusable_ledger_path_refuses_the_gpu_and_loses_nothing(bench, kind):
    path = bench.folder / {"no-folder": "absent/ledger"}.get(kind, kind)
    {"folder": path.mkdir, "fifo": lambda: os.mkfifo(path), "data": lambda: path.write_text("mine")}.get(
        kind, str
    )()
    assert_refused(bench, bench.hami(**{LIMIT: "1g"}, HIP_DEVICE_MEMORY_SHARED_CACHE=path), path)
    assert kind != "data" or path.read_text() == "mine"


def test_a_full_file_system_refuses_the_gpu_without_a_signal(bench):
    (folder := bench.folder / "small").mkdir()
    launcher = [
        *unshare("--mount"),
        "sh",
        "-c",
        f'mount -t tmpfs -o size=64k none {folder} && exec "$@"',
        "-",
    ]
    loading = [f"LD_AUDIT={vgpu_shim.shim_path()}", f"HIP_DEVICE_MEMORY_SHARED_CACHE={folder}/ledger"]
    client = bench.client(launcher=[*launcher, "env", *loading, f"{LIMIT}=1g"])
    assert client.try_allocate(MIB) != 0
    assert "its file system is full" in client.stderr


def test_containers_that_share_dev_shm_have_their_own_budgets(bench):
    (shared := bench.folder / "shm").mkdir()

    def container(limit):
        script = f'mount --bind {shared} /dev/shm && exec "$@"'
        variables = [f"LD_AUDIT={vgpu_shim.shim_path()}", f"{LIMIT}={limit}"]
        return bench.client(launcher=[*unshare("--mount"), "sh", "-c", script, "-", "env", *variables])

    for client in (container("1g"), container("2g")):
        client.fill()
    assert bench.used_bytes() == application_bytes(GIB) + application_bytes(2 * GIB)


@pytest.mark.parametrize("outer_mode", ["slice", "bare"])
def test_nested_slices_are_each_charged(bench, outer_mode):
    is_bare = outer_mode == "bare"
    outer = (
        bench.hami(**{LIMIT: "3g"}, HSA_CU_MASK="0:0-31") if is_bare else bench.make_slice(3 * GIB, range(32))
    )
    outer.client()
    clients = []
    for inner in (bench.make_slice(2 * GIB, range(16, 64)) for _ in range(2)):
        clients.append(
            outer.client(
                LD_AUDIT=f"{inner.link}:{outer.environment['LD_AUDIT']}", HSA_CU_MASK=None, **{LIMIT: None}
            )
        )
        assert clients[-1].memory_info()[1] == 2 * GIB
        assert clients[-1].fill().size_bytes == inner.ledger_bytes()
    assert bench.used_bytes() == application_bytes(3 * GIB)
    hip.stream(clients[1])
    assert {queue.mask for queue in bench.machine.books().compute_queues} == {frozenset(range(16, 32))}


def test_success_is_silent_and_refusals_share_one_line(bench):
    held = bench.make_slice(GIB, range(76))
    client = held.client()
    hip.copy_round_trip(client, client.allocate(512 * MIB))
    assert (client.stdout, client.stderr) == ("", "")
    assert [client.try_allocate(600 * MIB) for _ in range(50)] == [OUT_OF_MEMORY] * 50
    lines = client.messages
    assert lines[0].startswith(
        f"vgpu: out of memory on GPU 0: 600 MiB requested, and slice 'test' is using"
        f" {format_size(bench.used_bytes())} of its 1 GiB"
    )
    assert len(lines) < 5
    usage = held.usage()
    assert [gpu.refusal_count for gpu in usage.gpus.values()] == [50]
    assert usage.recent_refusals[-1][2:3] + usage.recent_refusals[-1][4:] == (
        client.pid,
        600 * MIB,
        bench.used_bytes(),
        GIB,
    )


def test_the_log_level_chooses_what_is_said(bench):
    held = bench.make_slice(GIB, range(76))
    quiet, talkative = held.client(LIBHIP_LOG_LEVEL="1"), held.client(LIBHIP_LOG_LEVEL="3")
    assert quiet.try_allocate(GIB) == talkative.try_allocate(GIB) == OUT_OF_MEMORY
    assert quiet.messages == []
    assert talkative.stderr.splitlines()[0] == "vgpu: GPU 0: limit 1 GiB, CUs 0-75"


def test_a_refusal_survives_a_stderr_that_nobody_reads(bench):
    """With no runtime: one that is built with assertions writes a line of its own, and dies of it."""
    heard, route = bench.make_slice(GIB).light_client()
    assert heard.try_allocate(2 * GIB, route) == OUT_OF_MEMORY
    assert "out of memory" in heard.stderr
    client, route = bench.make_slice(GIB).light_client()
    ends = client.check("pipe", Out()).value
    client.check("close", ends & 0xFFFFFFFF)
    client.call("dup2", ends >> 32, 2)
    client.call("signal", 13, 0)
    assert client.try_allocate(2 * GIB, route) == OUT_OF_MEMORY
    assert client.finish() == 0
