"""`vgpu setup --all-users`, through real sshd, cron, su, PAM and tmux. The tests share one machine."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from shared_machine.machine import FIRST_SUBORDINATE_ID, STAFF, STUDENTS, SYSTEM_ACCOUNT, USERS
from support import CHECKOUT, DEADLINE_SECONDS, hip, need_module, need_prefix, need_program, wait_for
from support.bench import SCRIPTS, application_bytes
from support.client import GIB, MIB, OUT_OF_MEMORY, Out
from support.images import USER_ID, Image
from support.podman import STDIN_AS_FD_3
from vgpu.registry.locations import LOGIN_SHIM

pytestmark = [pytest.mark.slow, pytest.mark.driver_only, pytest.mark.xdist_group("logins")]

NO_DEVICE = 100
RULES = f"""
[each_user]
memory = "4G"
[groups.{STAFF}]
memory = "16G"
login_memory = "6G"
[users.bob]
max_memory = "8G"
"""
_ENVIRONMENT_GENERATOR = "/usr/lib/systemd/user-environment-generators/30-systemd-environment-d-generator"


class Agent:
    def __init__(self, machine):
        self._machine = machine
        self.log = machine.bench.folder / "agent.log"
        self.start()

    def start(self):
        """With no more capabilities than its unit gives it."""
        unit = self._machine.path("/etc/systemd/system/vgpu-agent.service").read_text()
        names = (
            unit.partition("CapabilityBoundingSet=")[2].splitlines()[0].lower().replace("cap_", "+").split()
        )
        rights = [need_program("setpriv"), f"--bounding-set=-all,{','.join(names)}"]
        with self.log.open("w") as log:
            command = self._machine.on_gpu(*rights, "vgpu", "agent", "--grace", "0")
            self._launcher = self._machine.start(*command, stderr=log, umask=0o077)
        wait_for(lambda: "booking a slice" in self.log.read_text(), "the agent to listen")
        (self.process,) = psutil.Process(self._launcher.pid).children()

    def kill(self):
        self.process.kill()
        self._launcher.send_signal(signal.SIGCONT)  # nsenter stops when its child does
        self._launcher.wait(DEADLINE_SECONDS)
        print(log := self.log.read_text())
        assert "Traceback" not in log


@pytest.fixture(scope="module")
def apptainer(machine):
    return machine.install_apptainer()


@pytest.fixture(scope="module")
def agent(machine, apptainer):
    machine.vgpu("setup", "--all-users")
    machine.start_sshd()
    running = Agent(machine)
    yield running
    running.kill()


@pytest.fixture(autouse=True)
def _idle_machine(machine, agent):
    set_rules(machine, RULES)
    yield
    machine.end_clients()
    wait_until_all_is_free(machine)


def set_rules(machine, text, excluded_gpu=1):
    machine.path("/etc/vgpu/admin.toml").write_text(f"excluded_gpus = [{excluded_gpu}]\n{text}")


def as_user(machine, user, *words, check=True):
    return machine.run("su", user, "-c", shlex.join(machine.on_gpu(*words)), check=check)


def history(machine):
    """The newest last."""
    paths = machine.path("/var/lib/vgpu").glob("history*")
    records = [json.loads(line) for path in paths for line in path.read_text().split("\n") if line]
    return sorted(records, key=lambda record: record["ended_at"])


def grants(machine):
    return list(machine.path("/run/vgpu").glob("*@*/grant"))


def wait_until_all_is_free(machine):
    wait_for(lambda: not grants(machine) and not machine.bench.used_bytes(), "every slice to end")


def fill(machine, client):
    """Takes all that it can get, with no runtime. Returns what the driver then holds for everyone."""
    client.fill(machine.bench.open_driver(client))
    return machine.bench.used_bytes()


def assert_refused(client, words):
    assert client.call("hipGetDeviceCount", Out()).status == NO_DEVICE
    (line,) = client.messages
    assert line.startswith("vgpu: refusing the GPU: cannot book your slice: ")
    assert words in line


def assert_logins_work(machine):
    for command in (machine.ssh("alice", "id -un"), ["su", "-", "alice", "-c", "id -un"]):
        done = machine.run(*command)
        assert (done.stdout, done.stderr) == ("alice\n", "")


def test_every_way_in_leads_to_the_users_one_slice(machine):
    def through_a_login_shell(line):
        script = machine.bench.folder / "typed"
        script.write_text(f"{line}\n")
        return ["sh", "-c", f"{shlex.join(map(str, machine.ssh('alice', '-T')))} <{script} >/dev/null"]

    def as_a_user_service(line):
        """With the variables that systemd makes for a user's manager, and no PAM."""
        variables = shlex.split(machine.run("env", "-i", _ENVIRONMENT_GENERATOR).stdout)
        return [
            "setpriv",
            "--reuid=alice",
            "--regid=alice",
            "--clear-groups",
            "env",
            *variables,
            "sh",
            "-c",
            line,
        ]

    tmux = [need_program("tmux"), "-S", "/home/alice/tmux", "new-session", "-d"]
    ways = [
        lambda line: machine.ssh("alice", line),
        through_a_login_shell,
        lambda line: ["su", "alice", "-c", line],
        lambda line: ["su", "-", "alice", "-c", line],
        lambda line: ["sudo", "-u", "alice", "sh", "-c", line],
        lambda line: ["runuser", "-u", "alice", "--", "sh", "-c", line],
        lambda line: machine.ssh("alice", f"unshare --map-root-user {line}"),
        lambda line: machine.run_by_cron("alice", line),
        lambda line: machine.ssh("alice", shlex.join([*tmux, line])),
        as_a_user_service,
    ]
    clients = [machine.client(way) for way in ways]
    assert not grants(machine), "nothing is booked before the GPU is used"
    with ThreadPoolExecutor(len(clients)) as pool:
        assert {total for _, total in pool.map(lambda client: client.memory_info(), clients)} == {4 * GIB}
    assert len(grants(machine)) == 1
    for client in clients:
        client.allocate(128 * MIB)
    assert [client.try_allocate(3 * GIB) for client in clients] == [OUT_OF_MEMORY] * len(clients)
    clients[0].fill()
    assert 3.7 * GIB < machine.bench.peak_bytes() <= 4 * GIB

    (listed,) = json.loads(machine.vgpu("ps", "--json").stdout)["slices"]
    assert (listed["name"], listed["owner"], len(listed["processes"])) == ("login", "alice", len(clients))
    for client in clients[1:]:
        client.kill()
    clients[0].allocate(GIB)
    clients[0].kill()
    wait_until_all_is_free(machine)
    assert history(machine)[-1]["uid"] == USERS["alice"]


def test_a_jupyter_kernel_is_in_the_slice_too(machine):
    need_module("ipykernel")
    machine.su_client("alice").allocate(3 * GIB)
    cell = machine.bench.folder / "cell.py"
    cell.write_text(f"{hip.fill_in_python(machine.bench)}\nprint('blocks:', fill())")
    done = machine.run(*machine.ssh("alice", shlex.join(machine.on_gpu(SCRIPTS / "jupyter-run", cell))))
    assert 8 <= int(re.search(r"blocks: (\d+)", done.stdout)[1]) < 16


def test_a_group_and_a_user_have_their_own_sizes_and_system_accounts_have_none(machine):
    bob = machine.su_client("bob")
    assert bob.memory_info()[1] == 6 * GIB
    bob.fill()
    assert 7.5 * GIB < machine.bench.used_bytes() <= 8 * GIB
    for user in ("root", SYSTEM_ACCOUNT):
        client = machine.su_client(user)
        assert "libvgpu.so" not in Path(f"/proc/{client.pid}/maps").read_text()
        assert client.try_allocate(17 * GIB, machine.bench.open_driver(client)) == 0
    assert len(grants(machine)) == 1


def test_twelve_students_each_have_most_of_the_card_alone_and_their_guarantee_together(machine, agent):
    set_rules(machine, '[each_user]\nmemory = "3900M"\nmax_memory = "100%"\n')
    first = machine.su_client(STUDENTS[0])
    assert fill(machine, first) > 45 * GIB
    own_bytes = application_bytes(3900 * MIB) >> 21 << 21
    for name in STUDENTS[1:]:
        client = machine.su_client(name)
        client.allocate(own_bytes, machine.bench.open_driver(client))
    first.wait_until_dead()
    wait_for(lambda: "recalled" in [one["end_reason"] for one in history(machine)], "the borrower's record")
    assert re.search(r"from student0/login for student\d+/login", agent.log.read_text())
    again = machine.su_client(STUDENTS[0])
    again.allocate(own_bytes, machine.bench.open_driver(again))
    assert machine.bench.used_bytes() == 12 * own_bytes
    assert_refused(machine.su_client("alice"), "vgpu ps shows who")


def test_with_lending_a_borrower_lives_until_a_newcomer_allocates_what_it_has(machine):
    set_rules(machine, '[each_user]\nmemory = "4G"\nmax_memory = "100%"\nlend = ["memory"]\n')
    borrower, newcomer = machine.su_client("alice"), machine.su_client("bob")
    borrower.allocate(45 * GIB)
    route = machine.bench.open_driver(newcomer)
    newcomer.allocate(512 * MIB, route)
    assert borrower.memory_info()[1] > 45 * GIB
    newcomer.allocate(3 * GIB, route)
    borrower.wait_until_dead()
    assert "keep within your guarantee" in borrower.stderr


def test_on_another_gpu_programs_count_the_slices_and_tools_the_machines(machine):
    set_rules(machine, RULES, excluded_gpu=0)
    preloads = f"LD_PRELOAD={need_prefix('rocm-smi')}/lib/librocm_smi64.so:{machine.driver['LD_PRELOAD']}"
    tool, program = (machine.su_client("alice", ["env", preloads]) for _ in range(2))
    program.symbol("hipMalloc")  # loads HIP, as importing PyTorch does
    for client, gpu_count, slice_count in ((tool, 2, 0), (program, 1, 1)):
        client.check("rsmi_init", 0)
        assert client.check("rsmi_num_monitor_devices", Out(4)).value == gpu_count
        assert len(grants(machine)) == slice_count
    program.fill()
    assert machine.bench.used_bytes(0) == 0
    assert 3.7 * GIB < machine.bench.used_bytes(1) <= 4 * GIB
    machine.path("/etc/vgpu/admin.toml").write_text('[each_user]\nmemory = "16G"\ncores = 50\nlogin_gpus = 2')
    both = machine.su_client("bob")
    assert (both.check("hipGetDeviceCount", Out(4)).value, both.memory_info()[1]) == (2, 8 * GIB)
    hip.stream(both)
    assert min(len(queue.mask) for queue in machine.bench.machine.books().compute_queues) == 24
    by_habit = machine.su_client("alice", ["env", "CUDA_VISIBLE_DEVICES=1"])
    assert by_habit.call("hipGetDeviceCount", Out()).status == NO_DEVICE
    assert "CUDA_VISIBLE_DEVICES=1 selects no GPU: your login has 1" in by_habit.stderr


def test_slices_booked_from_a_login_lie_beside_its_own_within_the_caps(machine):
    assert (
        fill(machine, machine.su_client("bob", [SCRIPTS / "vgpu-run", "--memory", "11G", "--"])) > 10.5 * GIB
    )
    assert len(grants(machine)) == 1
    login = machine.su_client("bob")
    assert login.memory_info()[1] == 5 * GIB, "what is left of the cap"
    login.allocate(4 * GIB)
    done = as_user(
        machine, "bob", sys.executable, "-c", "import vgpu; vgpu.reserve(memory='2G')", check=False
    )
    assert "the admin file allows bob 16 GiB in all" in done.stderr


@pytest.mark.parametrize("how", ["vgpu-run", "enter"])
def test_a_login_that_has_all_of_the_cap_gives_up_what_it_does_not_use_for_a_while(machine, how):
    login = machine.su_client("alice")
    login.allocate(GIB)
    script = f"{hip.fill_in_python(machine.bench)}\nprint(fill())"
    if how == "enter":
        done = as_user(
            machine, "alice", sys.executable, "-c", f"import vgpu; vgpu.enter(memory='2G')\n{script}"
        )
    else:
        as_user(machine, "alice", SCRIPTS / "vgpu-run", "--memory", "2G", "--dry-run", "true")
        assert "give --memory" in as_user(machine, "alice", SCRIPTS / "vgpu-run", "true", check=False).stderr
        done = as_user(machine, "alice", SCRIPTS / "vgpu-run", "--memory", "2G", sys.executable, "-c", script)
    assert 26 <= int(done.stdout) < 32
    assert login.memory_info()[1] == 4 * GIB
    login.allocate(2 * GIB)
    assert login.try_allocate(2 * GIB) == OUT_OF_MEMORY
    assert "start it with vgpu-run --memory 6G" in login.stderr


@pytest.fixture(scope="module")
def image(machine):
    made = Image(machine.bench.folder / "image")
    made.add_client(machine.bench.toolchain, machine.bench.runtime)
    return made


def simulators_folders(machine):
    return CHECKOUT, machine.bench.runtime.prefix, machine.bench.folder


def test_apptainer_is_in_the_logins_slice_or_in_one_of_its_own(machine, apptainer, image):
    binds = [f"--bind={folder}" for folder in simulators_folders(machine)]
    container = ["env", "-u", "LD_PRELOAD", apptainer, "exec", *binds, image.root, *machine.on_gpu()]
    for launcher, limit_bytes in (([], 6 * GIB), ([SCRIPTS / "vgpu-run", "--memory", "1G", "--"], GIB)):
        client = machine.su_client("bob", [*launcher, *container])
        assert client.memory_info()[1] == limit_bytes
        assert client.try_allocate(9 * GIB) == OUT_OF_MEMORY
        assert "ld.so" not in client.stderr


def test_rootless_podman_runs_in_a_slice_within_the_users_cap(machine, image):
    podman = machine.install_rootless_podman("alice")
    tag = "localhost/work:1"
    as_user(machine, "alice", *podman, "load", "--input", image.save(machine.bench.folder / "work.tar", tag))
    volumes = [f"--volume={folder}:{folder}" for folder in simulators_folders(machine)]

    def start(launcher, *options):
        run = [*podman, "run", "--rm", "--preserve-fds=1", *volumes, *options, tag]
        inside = machine.on_gpu("sh", "-c", 'exec "$0" <&3')
        return machine.su_client("alice", map(str, [*STDIN_AS_FD_3, *launcher, *run, *inside]))

    def limit_of_login():
        return login.memory_info()[1]

    login = machine.su_client("alice")
    login.allocate(GIB)
    held_bytes = machine.bench.used_bytes()
    # The container's user is one of alice's subordinate ids, and so a stranger to her slice's files.
    client = start(["vgpu-run", "--name=box", "--memory=2G", "--"], "--user=tenant", "--ipc=host")
    assert (client.memory_info()[1], limit_of_login(), client.stderr) == (2 * GIB, 2 * GIB, "")
    client.fill()
    assert 1.7 * GIB < machine.bench.used_bytes() - held_bytes <= 2 * GIB
    listing = json.loads(as_user(machine, "alice", "vgpu", "ps", "--json").stdout)
    (process,) = listing["slices"][0]["processes"]
    assert (process["user"], listing["outside_processes"]) == (
        f"uid {FIRST_SUBORDINATE_ID + USER_ID - 1}",
        [],
    )
    done = as_user(machine, "alice", "vgpu-run", "--memory=2G", *podman, "run", tag, check=False)
    assert "the admin file allows alice 4 GiB in all" in done.stderr
    assert "ended 1 process" in as_user(machine, "alice", "vgpu", "kill", "box", "--grace=0").stdout
    wait_for(lambda: limit_of_login() == 4 * GIB, "the login to get its memory back")

    client = start([], "--device=/dev/kfd")
    client.allocate(5 * GIB, machine.bench.open_driver(client))
    assert "alice/login: escaped" in machine.vgpu("ps").stderr


def test_the_admin_ends_bounds_and_bills_a_login_and_its_shell_lives_on(machine):
    def start_in_a_shell():
        """The shell leaves a file when its GPU program has ended."""
        mark = machine.path("/home/alice/ended")
        mark.unlink(missing_ok=True)
        client = machine.client(lambda line: ["su", "alice", "-c", f"{line}; touch ~/ended"])
        client.allocate(GIB, machine.bench.open_driver(client))
        return client, mark

    client, mark = start_in_a_shell()
    machine.vgpu("resize", "alice/login", "--memory", "2G", "--max-memory", "2G", "--lock")
    assert fill(machine, client) <= 2 * GIB
    assert machine.vgpu("kill", "alice/login").stdout.endswith("ended 1 process\n")
    wait_for(mark.exists, "the shell to go on")
    wait_until_all_is_free(machine)

    set_rules(machine, '[each_user]\nmemory = "4G"\nmax_time = "3s"\n')
    terminal = machine.start(
        *machine.ssh("alice", "-tt", "echo ready; cat"), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    with terminal:
        terminal.stdout.readline()
        _, mark = start_in_a_shell()
        wait_for(mark.exists, "the time limit")
        assert b"slice 'login' ends in" in terminal.communicate(b"\x04", DEADLINE_SECONDS)[0]
    wait_until_all_is_free(machine)
    assert [record["end_reason"] for record in history(machine)[-2:]] == ["killed", "time-limit"]
    rows = json.loads(machine.vgpu("report", "--by", "slice", "--json").stdout)
    (row,) = [row for row in rows if row["owner"] == "alice" and row["name"] == "login"]
    assert row["slices"] >= 2
    assert row["gib_hours"] >= 4 * 3 / 3600


def test_a_fork_stays_in_the_slice_and_an_exec_finds_it_again(machine):
    parent = machine.su_client("alice")
    parent.allocate(3 * GIB, machine.bench.open_driver(parent))
    child = parent.fork()
    assert fill(machine, child) <= 4 * GIB
    parent.kill()
    for _ in range(5):  # each lets go of the slice, which may end just as it comes back
        child.exec()
        assert 3.7 * GIB < fill(machine, child) <= 4 * GIB
    assert len(grants(machine)) == 1


def test_with_the_agent_stopped_or_dead_only_new_slices_are_refused(machine, agent):
    first = machine.su_client("alice")
    first.allocate(2 * GIB, machine.bench.open_driver(first))
    agent.process.send_signal(signal.SIGSTOP)
    waiting = machine.su_client("bob")
    with ThreadPoolExecutor(1) as pool:
        refusal = pool.submit(assert_refused, waiting, "does not answer")
        assert_logins_work(machine)
        assert 3.7 * GIB < fill(machine, machine.su_client("alice")) <= 4 * GIB
        refusal.result()
    agent.kill()
    assert_logins_work(machine)
    assert_refused(machine.su_client("bob"), "is not running")
    assert "logins are refused the GPU" in machine.vgpu("doctor", check=False).stdout
    agent.start()
    assert machine.su_client("bob").memory_info()[1] == 6 * GIB


def test_a_full_disk_or_a_mistake_in_the_admin_file_refuses_only_the_gpu(machine):
    set_rules(machine, '[each_user]\nlogin_memory = "much"\n')
    assert_refused(machine.su_client("alice"), "each_user.login_memory")
    set_rules(machine, "[users.alice]\nmemory = 0\n")
    assert_refused(machine.su_client("alice"), "the admin file allows alice 0")
    set_rules(machine, "")
    machine.run("mount", "--no-mtab", "-o", "remount,size=8m", "/run")
    with contextlib.suppress(OSError):
        machine.path("/run/filler").write_bytes(bytes(8 * MIB))
    assert_logins_work(machine)
    assert_refused(machine.su_client("alice"), "No space left")
    machine.path("/run/filler").unlink()
    machine.run("mount", "--no-mtab", "-o", "remount,size=256m", "/run")
    assert fill(machine, machine.su_client("alice")) > 45 * GIB, "with no rules, it borrows all"


def test_ps_names_an_escape_and_doctor_a_way_in_that_is_open(machine):
    for client in (machine.su_client("alice", ["env", "-u", "LD_AUDIT"]), machine.su_client(SYSTEM_ACCOUNT)):
        client.allocate(5 * GIB, machine.bench.open_driver(client))
    (line,) = [line for line in machine.vgpu("ps").stderr.splitlines() if "escaped" in line]
    assert "alice" in line
    set_rules(machine, '[each_user]\nmemory = "16G"\nmax_memory = "40G"\n')
    said = machine.vgpu("doctor").stdout
    assert "every ordinary user is limited" in said
    assert re.search(r"refused after 2\d\d(\.\d+)? MiB", said)
    machine.path("/etc/pam.d/crond").write_text("auth required pam_env.so\n")
    machine.path("/etc/vgpu/admin.toml").chmod(0o600)
    said = machine.vgpu("doctor").stdout
    machine.path("/etc/vgpu/admin.toml").chmod(0o644)
    assert ("/etc/pam.d/crond lacks" in said, "not every user can read" in said) == (True, True)
    machine.path("/etc/ssh").mkdir()
    machine.path("/etc/ssh/sshd_config").write_text("#UsePAM yes\n")
    added, warning = machine.vgpu("setup").stdout.splitlines()[-2:]
    machine.run("rm", "-r", "/etc/ssh", "/etc/pam.d/crond")
    assert ("to /etc/pam.d/crond" in added, "set UsePAM yes" in warning) == (True, True)


def test_programs_that_the_shim_could_upset_run_as_before(machine):
    """A setuid one, libc itself, and one that needs more static TLS than an audit library leaves."""
    line = "mount --version && /lib/x86_64-linux-gnu/libc.so.6 && LD_PRELOAD=libjemalloc.so.2 /bin/echo done"
    done = machine.run(*machine.ssh("alice", line))
    assert (done.stdout.splitlines()[-1], done.stderr) == ("done", "")


def test_a_program_that_no_audit_library_suits_runs_unlimited_and_says_so(machine):
    source = machine.bench.folder / "aligned.c"
    source.write_text("__thread _Alignas(256) int value;\nint get(void) { return value; }\n")
    library = machine.bench.toolchain.library("libaligned.so", source, "-ftls-model=initial-exec")
    copy = shutil.copy(library, machine.bench.folder)
    done = machine.run("su", "alice", "-c", f"LD_PRELOAD={copy} /bin/echo done")
    (line,) = done.stderr.splitlines()
    assert (done.stdout, "runs with no GPU limit" in line) == ("done\n", True)


def test_a_32_bit_program_runs_after_one_line_from_the_loader(machine):
    source, program = machine.bench.folder / "old.c", machine.bench.folder / "old"
    source.write_text("void _exit(int); void _start(void) { _exit(32); }\n")
    libc = need_program("/lib32/libc.so.6")
    subprocess.run(["gcc", "-m32", "-nostdlib", source, libc, "-o", program], check=True)
    done = machine.run("su", "alice", "-c", program, check=False)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "wrong ELF class" in line) == (32, True)


def test_running_work_survives_an_upgrade_and_open_logins_an_uninstall_and_an_undo(machine):
    shim = machine.path("/usr/local/lib/vgpu/libvgpu.so")
    shim.with_name("older").write_bytes(shim.read_bytes() + b"of an older release")
    shim.with_name("older").rename(shim)
    shell, work = machine.su_client("alice"), machine.su_client("alice")
    route = machine.bench.open_driver(work)
    work.allocate(GIB, route)
    assert machine.vgpu("setup").stdout.startswith("write /usr/local/lib/vgpu/libvgpu.so\n")
    newer = machine.su_client("alice")
    assert 3.7 * GIB < fill(machine, newer) <= 4 * GIB
    newer.kill()

    package = os.path.dirname(sys.modules["vgpu_shim"].__file__)
    machine.run("mount", "--no-mtab", "-t", "tmpfs", "uninstalled", package)
    assert_logins_work(machine)
    machine.run("umount", "--no-mtab", package)
    machine.run("mount", "--no-mtab", "-t", "tmpfs", "deleted", LOGIN_SHIM.parent)
    for command in (machine.ssh("alice", "id -un"), ["sudo", "-u", "alice", "id", "-un"]):
        assert machine.run(*command).stdout == "alice\n"
    machine.run("umount", "--no-mtab", LOGIN_SHIM.parent)

    assert f"keep {LOGIN_SHIM}" in machine.vgpu("setup", "--undo", "--all-users").stdout
    assert "keep /run/vgpu: a slice" in machine.vgpu("setup", "--undo").stdout
    work.allocate(GIB, route)
    assert work.try_allocate(3 * GIB, route) == OUT_OF_MEMORY
    shell.exec()
    assert fill(machine, shell) > 45 * GIB
    assert shell.stderr == ""
    assert machine.run(*machine.ssh("alice", "echo $LD_AUDIT")).stdout == "\n"
    machine.vgpu("setup", "--all-users")
    assert machine.run(*machine.ssh("alice", "echo $LD_AUDIT")).stdout == f"{LOGIN_SHIM}\n"
