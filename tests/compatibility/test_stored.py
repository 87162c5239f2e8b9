"""What each release stored opens whole, and works."""

import csv
import json
import subprocess
from pathlib import Path

import pytest

from cli.commands import ALICE, become, public_client
from compatibility import stored
from compatibility.install import FIRST_RELEASE, LATEST_RELEASE, Install
from support import DEADLINE_SECONDS, need_module, need_program, unshare, wait_for
from support.checks import assert_limited
from support.client import GIB, MIB, OUT_OF_MEMORY

pytestmark = pytest.mark.driver_only

BOOKED = ("gpu", "limit_bytes", "cu_list", "shares_cus")
LEDGER = ("peak_bytes", "refusals")
# Root's slices have another layout than a user's.
USERS = ("root", "user")
MOMENTS = ("upgraded", "rebooted")


class Upgraded(Install):
    """This checkout, on the saved state `name`. `seen` is what the release said of that state."""

    def __init__(self, bench, folder, release, name):
        stored.restore(release, name, folder)
        super().__init__(
            bench, prefix=become(ALICE) if name == "user" else (), VGPU_STATE_DIR=folder / "state"
        )
        self.folder = folder
        self.seen = json.loads((folder / "seen.json").read_text())

    def client(self, launcher=(), **keywords):
        return super().client(program=public_client(self.bench), launcher=launcher or self.prefix, **keywords)

    def container_client(self, variables, mounts):
        return self.client(**stored.container_variables(self.folder, variables, mounts))

    def assert_shows(self, name, gpu_keys):
        before, now = self.seen["slices"][name], self.slices()[name]
        for key in ("kind", "owner"):
            assert now[key] == before[key]
        assert now["labels"].items() >= before["labels"].items()
        for old, new in zip(before["gpus"], now["gpus"], strict=True):
            assert {key: new[key] for key in gpu_keys} == {key: old[key] for key in gpu_keys}
        return before, now

    def assert_confined(self, client, name):
        """By the driver's books, to 1 GiB and to the CUs that the slice had."""
        client.check("hipMemset", client.allocate(2 * MIB), 0, 2 * MIB)
        client.check("hipDeviceSynchronize")
        assert_limited(self.bench, client)
        first, last = map(int, self.seen["slices"][name]["gpus"][0]["cu_list"].split("-"))
        queues = [queue for queue in self.bench.machine.books().compute_queues if queue.pid == client.pid]
        assert {queue.mask for queue in queues} == {frozenset(range(first, last + 1))}


@pytest.fixture
def folder():
    with stored.machine_folder() as made:
        yield made


@pytest.fixture
def host(make_bench, folder, release, state, moment):
    upgraded = Upgraded(make_bench("mi300x"), folder, release, state)
    if moment == "rebooted":
        stored.reboot(folder)
    return upgraded


def cases(states, moments=("upgraded",), *, latest):
    """Every case for the first release. To save time, the latest gets only those that are named."""
    first = (pytest.param(FIRST_RELEASE, state, moment) for state in states for moment in moments)
    chosen = (pytest.param(LATEST_RELEASE, *case.split(), marks=pytest.mark.slow) for case in latest)
    return pytest.mark.parametrize(("release", "state", "moment"), [*first, *chosen])


def includes(now, before):
    if isinstance(before, dict):
        return all(key in now and includes(now[key], value) for key, value in before.items())
    if isinstance(before, list):
        return len(now) == len(before) and all(map(includes, now, before))
    return now == (pytest.approx(before) if isinstance(before, float) else before)


@cases(USERS, latest=["user upgraded"])
def test_history_reads_the_same_and_goes_on(host):
    host.output("vgpu-run", "--name=later", "--memory=1G", "true")
    history = host.history()
    assert includes(history, host.seen["history"]), history
    # `train` died unseen, and its ledger still tells what it used.
    assert (history["train"]["peak_bytes"], history["train"]["refusals"]) == (256 * MIB, 1)
    assert history["train"]["labels"] == host.seen["slices"]["train"]["labels"]
    assert history.keys() == {"finished", "train", "later"}
    rows = csv.DictReader(host.output("vgpu", "ps", "--history", "--csv").splitlines())
    (old_row,) = csv.DictReader(host.seen["csv"].splitlines())
    assert any(includes(row, old_row) for row in rows)


@cases(USERS, MOMENTS, latest=["user rebooted"])
@pytest.mark.slow
def test_standing_slice(host, moment):
    before, now = host.assert_shows("web", BOOKED if moment == "rebooted" else BOOKED + LEDGER)
    assert now["created_at"] == before["created_at"]
    client = host.run_client("--slice=web")
    host.assert_confined(client, "web")
    assert all(queue.priority < 7 for queue in host.bench.machine.books().compute_queues)

    host.output("vgpu", "resize", "web", "--memory=2G")
    client.allocate(GIB)
    assert client.try_allocate(GIB) == OUT_OF_MEMORY
    host.output("vgpu", "remove", "web")
    assert client.finish() == 0
    assert host.history()["web"]["started_at"] == before["created_at"]


@cases(USERS, latest=["user upgraded"])
def test_running_slice(host):
    """Its supervisor is gone, and one of its processes starts another."""
    client = host.client(**host.seen["variables"])
    before, now = host.assert_shows("train", BOOKED + LEDGER)
    assert includes(now["recent_refusals"], before["recent_refusals"])
    host.assert_confined(client, "train")
    (offered,) = host.json("vgpu-run", "--dry-run", "--cores=25", "--memory=1G")["gpus"]
    assert offered["cu_list"] == "228-303"

    host.output("vgpu", "resize", "train", "--memory=2G")
    client.allocate(GIB)
    assert client.try_allocate(GIB) == OUT_OF_MEMORY
    client.finish()
    assert host.history()["train"]["peak_bytes"] > GIB


def spec_edits(host):
    (device,) = json.loads((host.folder / "cdi/vgpu-boxed.json").read_text())["devices"]
    return device["containerEdits"]


@cases(USERS, MOMENTS, latest=["root rebooted"])
@pytest.mark.slow
def test_container_made_from_an_old_cdi_spec(host):
    """An engine keeps a container's variables and mounts, whatever becomes of the spec."""
    edits = spec_edits(host)
    (record,) = host.folder.glob("**/standing/boxed@*/record.json")
    overdraft_bytes = json.loads(record.read_text()).get("overdraft_bytes")
    host.output("vgpu", "container-args", "boxed")
    # The container keeps its shim. The first release's crashes a program whose overdraft is smaller.
    assert json.loads(record.read_text()).get("overdraft_bytes") == overdraft_bytes
    variables = dict(word.split("=", 1) for word in edits["env"])
    mounts = {mount["containerPath"]: mount["hostPath"] for mount in edits["mounts"]}
    client = host.container_client(variables, mounts)
    host.assert_confined(client, "boxed")
    host.output("vgpu", "resize", "boxed", "--memory=2G")
    client.allocate(GIB)
    assert host.slices()["boxed"]["gpus"][0]["used_bytes"] == host.bench.used_bytes()
    host.output("vgpu", "remove", "boxed")
    assert not (host.folder / "cdi/vgpu-boxed.json").exists()


@pytest.mark.parametrize(("program", "status"), [("true", 0), ("busybox", 1)], ids=["glibc", "static"])
@cases(["root"], latest=["root upgraded"])
def test_hook_that_an_old_cdi_spec_names(host, folder, program, status):
    (hook,) = spec_edits(host)["hooks"]
    (folder / "rootfs").mkdir()
    (folder / "rootfs/program").write_bytes(Path(need_program(program)).read_bytes())
    configuration = {"root": {"path": "rootfs"}, "process": {"args": ["/program"], "cwd": "/"}}
    (folder / "config.json").write_text(json.dumps(configuration))
    container = host.bench.client(launcher=unshare("--mount"))
    state = json.dumps({"bundle": str(folder), "pid": container.pid})
    options = {"input": state, "env": {}, "capture_output": True, "text": True, "timeout": DEADLINE_SECONDS}
    done = subprocess.run(hook["args"], executable=hook["path"], **options)
    assert (done.returncode, "statically linked" in done.stderr) == (status, bool(status)), done.stderr


@cases(["hami", "stock"], MOMENTS, latest=["hami upgraded", "stock rebooted"])
@pytest.mark.slow
def test_pod_in_an_old_kubelet_checkpoint(host, folder, state):
    need_module("kubernetes")
    (name,) = host.seen["slices"]
    with stored.device_plugin(host, folder, state, [host.seen["pod"]]) as (api, kubelet):
        # The kubelet matches its checkpoint to the offer by these ids.
        for resource, ids in host.seen["devices"].items():
            assert kubelet.healthy(resource) == ids
        host.assert_shows(name, BOOKED)
        client = host.container_client(host.seen["variables"], host.seen["mounts"])
        host.assert_confined(client, name)
        client.finish()
        with api.changing():
            api.pods.clear()
        wait_for(lambda: name in host.history(), "the slice to end with its pod")
    assert host.history()[name]["labels"]["pod"] == "serve"
