"""Booking slices that lend and borrow, and booking beside them. The test plays the agent."""

import json
import warnings

import pytest

import vgpu
from cli.commands import assert_refused, dry_run, host_of
from support import wait_for
from support.client import GIB, OUT_OF_MEMORY
from usage.scenes import play_agent
from vgpu.registry import loans
from vgpu.registry.entry import find_entry

pytestmark = pytest.mark.usefixtures("_in_this_process")


@pytest.fixture
def bench(request, make_bench):
    return make_bench(getattr(request, "param", "mi300x"))


def entry_of(bench, name):
    return find_entry(host_of(bench).registry.live_entries(), name)


def share_of(bench, name):
    return entry_of(bench, name).allocations[0]


def move(bench, setter, name, gib):
    play_agent(bench)
    with host_of(bench).transaction() as change:
        return setter(change, find_entry(change.live, name), bench.gpus[0].gpu_id, gib * GIB).allocations[0]


def borrower(bench, own_gib, loan_gib):
    """It uses all but 1 GiB of its guarantee and its loan."""
    client = bench.run_client("--name", "borrower", "--memory", f"{own_gib}G", "--max-memory", "100%")
    client.memory_info()
    move(bench, loans.set_borrowed, "borrower", loan_gib)
    return client, client.allocate((own_gib + loan_gib - 1) * GIB)


def reach_gib(bench):
    return (
        sum(one.reach_bytes for entry in host_of(bench).registry.live_entries() for one in entry.allocations)
        / GIB
    )


def test_only_the_guarantee_is_booked_and_it_says_once_that_there_is_no_agent(bench):
    options = (
        "--memory",
        "8G",
        "--cores",
        "25",
        "--max-memory",
        "50%",
        "--max-cores",
        "100",
        "--lend",
        "cores",
    )
    done = bench.vgpu("create", "web", *options)
    assert "with loans, up to 95.5 GiB and 304 CUs" in done.stdout
    assert done.stderr.count("no agent is running") == 1
    assert vgpu.devices()[0][-3:-1] == (228, 183 * GIB)
    content = entry_of(bench, "web").record
    assert (content.lends_cores, content.lends_memory) == (True, False)
    client = bench.run_client("--slice", "web")
    assert client.try_allocate(9 * GIB) == OUT_OF_MEMORY
    assert client.stderr.count("no agent is running, so the slice keeps") == 1
    play_agent(bench)
    assert bench.vgpu_run(*options, "true").stderr == ""


@pytest.mark.filterwarnings("ignore:no agent is running")
@pytest.mark.parametrize("sizing", [{"cores": 100}, {}], ids=["own CUs", "shared pool"])
@pytest.mark.parametrize("bench", ["mi300x:2"], indirect=True)
def test_a_best_effort_slice_avoids_a_gpu_whose_cus_are_not_lent(bench, sizing):
    def gpu_of_a_job(**options):
        with vgpu.reserve(best_effort=True, memory="1G", **options) as job:
            return job.gpus[0].index

    vgpu.create("web", memory="80G", **sizing)
    assert gpu_of_a_job() == 1
    with pytest.warns(RuntimeWarning, match="GPU 0 have all its CUs and do not lend them"):
        gpu_of_a_job(gpu=0)
    vgpu.resize("web", lend="cores")
    assert gpu_of_a_job() == 0


def test_a_slice_inside_a_best_effort_one_is_told_that_it_owns_no_cus(bench):
    done = bench.vgpu_run("--best-effort", "--memory=2G", "--", "vgpu-run", "--cores=50", "true")
    assert (done.returncode, "its CUs are not its own" in done.stderr) == (0, True)


def test_a_best_effort_slice_fits_where_no_cu_is_free(bench):
    vgpu.create("whole", cores=100, memory="1G")
    (gpu,) = dry_run(bench, "--best-effort", "--memory", "4G", "--max-cores", "50")["gpus"]
    assert (gpu["cus"], gpu["max_cus"], gpu["max_memory_bytes"]) == (0, 152, 4 * GIB)
    with pytest.warns(RuntimeWarning):
        held = vgpu.reserve(best_effort=True)
    with held:
        assert (held.gpus[0].cus, held.gpus[0].memory_bytes) == (frozenset(), GIB)
        assert share_of(bench, held.name).max_memory_bytes == 191 * GIB
        vgpu.remove("whole")
        held.resize(cores=25)
        assert held.gpus[0].cus == set(range(76))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--memory 8G --max-memory 4G", "--max-memory is 4 GiB, below the slice's own 8 GiB"),
        ("--max-cores 50", "--max-cores is 152 CUs, below the slice's own 304"),
        ("--cores 25 --max-cores 0.5", "for that fraction write 50"),
        ("--memory 8G --max-memory lots", "--max-memory 'lots'"),
        ("--memory 8G --max-memory 0", "bad --max-memory '0': it must be more than 0"),
        ("--lend gpus", "write cores, memory"),
        ("--lend cores,none", "write cores, memory"),
        ("--best-effort --cores 25", "has no CUs of its own"),
        ("--slice web --best-effort", "takes no --best-effort"),
        ("--memory 8G -- vgpu-run --memory 1G --max-memory 2G", "inside another cannot lend or borrow"),
    ],
)
def test_a_mistake_is_named(bench, options, words):
    assert_refused(bench.vgpu_run(*options.split(), "--", "true"), words)


def test_a_ceiling_that_the_shared_pool_passes_is_reported(bench):
    play_agent(bench)
    with pytest.warns(RuntimeWarning, match="max_cores bounds only loans.* 304 CUs"):
        vgpu.create("web", memory="1G", max_cores=50, max_memory="unlimited", lend=False)
    assert share_of(bench, "web").max_memory_bytes == 191 * GIB
    assert "--max-cores bounds only loans" in bench.vgpu("resize", "web", "--max-cores=40").stderr
    done = bench.vgpu(
        "resize", "web", "--cores=10", "--max-cores=40", "--priority=low", "--lend=memory,cores"
    )
    assert (done.stdout.splitlines()[-1], done.stderr) == ("web: low priority, lends cores and memory", "")


def test_the_admin_file_gives_defaults_that_a_request_can_change(bench):
    rules = '[each_user]\nlend = ["cores", "memory"]\nmax_memory = "50%"\nmax_cores = 80\nbest_effort = true'
    (bench.folder / "admin.toml").write_text(rules)
    play_agent(bench)
    vgpu.create("plain", memory="2G")
    vgpu.create("large", memory="100G", cores=90, lend="none")
    plain, large = entry_of(bench, "plain"), entry_of(bench, "large")
    assert (plain.record.lends_cores, plain.record.lends_memory, plain.grant.is_elastic) == (True, True, True)
    assert plain.allocations[0].to_json().items() >= {"cus": 0, "max_cus": 243}.items()
    assert plain.grant.gpus[0].loans.max_bytes == 191 * GIB // 2
    assert (large.allocations[0].cus, large.grant.is_elastic) == (273, False)
    with pytest.warns(RuntimeWarning, match=r"allows .* 95\.5 GiB"):
        vgpu.resize("plain", max_memory="100%", lend=[])
    assert not entry_of(bench, "plain").record.lends_cores
    assert (
        bench.vgpu_run("--memory", "2G", "--cores", "5", "vgpu-run", "--memory", "1G", "true").returncode == 0
    )


def test_a_loan_stays_booked_while_nobody_can_recall_it(bench):
    client, block = borrower(bench, 10, 100)
    assert vgpu.devices()[0].free_memory_bytes == 181 * GIB
    play_agent(bench, is_alive=False)
    assert_refused(bench.vgpu_run("--memory", "100G", "true"), "borrower", "still in use")
    client.free(block)
    assert vgpu.devices()[0].free_memory_bytes == 181 * GIB


def test_what_a_borrower_holds_of_a_new_guarantee_is_lent_until_it_is_freed(bench):
    client, block = borrower(bench, 10, 100)
    play_agent(bench)
    with pytest.warns(RuntimeWarning, match="19 GiB of its memory on GPU 0 is on loan .to borrower"):
        vgpu.create("owner", memory="100G")
    assert (share_of(bench, "owner").lent_bytes, reach_gib(bench)) == (19 * GIB, 191)
    play_agent(bench)
    (line,) = bench.vgpu("resize", "owner", "--memory=110G").stderr.splitlines()
    assert "29 GiB of its memory on GPU 0 is on loan (to borrower): the agent may end borrowers" in line
    assert (share_of(bench, "owner").lent_bytes, reach_gib(bench)) == (29 * GIB, 191)

    # With the agent gone, the owner's own supervisor notices the memory come back.
    owner = bench.run_client("--slice", "owner")
    assert share_of(bench, "owner").lent_bytes == 29 * GIB
    play_agent(bench, is_alive=False)
    client.free(block)
    wait_for(lambda: share_of(bench, "owner").lent_bytes == 0, "the loan to end")
    owner.allocate(109 * GIB)


def test_a_gpu_where_nobody_need_be_ended_is_chosen_first(make_bench):
    bench = make_bench("mi300x:2")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in bench.command_environment.items():
            patch.setenv(name, value)
        borrower(bench, 10, 100)
        play_agent(bench)
        with vgpu.reserve(memory="100G") as large, vgpu.reserve(memory="80G", gpu=0) as small:
            assert (large.gpus[0].index, share_of(bench, small.name).lent_bytes) == (1, 0)


@pytest.mark.parametrize(("new_gib", "loan_gib"), [(30, 80), (150, 0), (5, 105)])
def test_a_resize_turns_loan_into_guarantee_and_back(bench, new_gib, loan_gib):
    client, _ = borrower(bench, 10, 100)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        vgpu.resize("borrower", new_gib * GIB)
    assert share_of(bench, "borrower").borrowed_bytes // GIB in (loan_gib, loan_gib - 1)
    assert bench.used_bytes() <= reach_gib(bench) * GIB <= max(110, new_gib) * GIB
    play_agent(bench, is_alive=False)
    assert client.try_allocate((max(110, new_gib) - 108) * GIB) == OUT_OF_MEMORY


def test_an_ended_loan_stays_booked_as_far_as_it_is_used(bench):
    client, block = borrower(bench, 10, 100)
    assert move(bench, loans.set_borrowed, "borrower", 0).borrowed_bytes == bench.used_bytes() - 10 * GIB
    stored = json.loads(entry_of(bench, "borrower").record.encode())["gpus"][0]
    assert stored["booked_bytes"] == bench.used_bytes(), "which is all that an older vgpu reads"
    client.free(block)
    assert share_of(bench, "borrower").borrowed_bytes == 0


def test_memory_that_a_lender_uses_cannot_be_lent(bench):
    client = bench.run_client("--name", "lender", "--memory", "10G", "--lend", "memory")
    client.allocate(4 * GIB)
    assert move(bench, loans.set_lent, "lender", 7).lent_bytes == 0
    assert move(bench, loans.set_lent, "lender", 5).lent_bytes == 5 * GIB
