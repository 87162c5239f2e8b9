"""A throwaway shared machine: mount, PID and network namespaces, with users, sshd and cron of its own.

The host's files are read-only inside. /etc, /dev, /var, /run, /usr/local, /tmp and /home are private.
"""

import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from support import CHECKOUT, DEADLINE_SECONDS, need_prefix, need_program, need_root, podman, wait_for
from support.bench import SCRIPTS
from support.client import Client

STUDENTS = [f"student{number}" for number in range(12)]
USERS = {"alice": 42001, "bob": 42002, "robot": 942, **{name: 42100 + n for n, name in enumerate(STUDENTS)}}
SYSTEM_ACCOUNT = "robot"
STAFF = "teachers"  # bob is in it
FIRST_SUBORDINATE_ID = 200_000

_NAMESPACES = ("--mount", "--pid", "--net", "--uts", "--ipc")
_PRIVATE = {"/run": "tmpfs", "/var": "tmpfs", "/home": "tmpfs", "/etc": "overlay", "/usr/local": "overlay"}
_SOURCE = "vgpu-test"
_SSH_OPTIONS = (
    *("-F", "/dev/null", "-i", "/run/key", "-oBatchMode=yes", "-oLogLevel=ERROR"),
    *("-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oKexAlgorithms=curve25519-sha256"),
)
_SSHD_CONFIG = """ListenAddress 127.0.0.1
HostKey /run/key
AuthorizedKeysFile /run/key.pub
StrictModes no
PasswordAuthentication no
UsePAM yes
"""
# Makes a test's socket the client's stdin, since neither ssh nor cron can pass one on.
_CONNECT = """import os, socket, sys
channel = socket.socket(socket.AF_UNIX)
channel.connect(sys.argv[1])
os.dup2(channel.fileno(), 0)
os.dup2(os.open(sys.argv[1] + ".err", os.O_WRONLY | os.O_APPEND), 2)
os.execvp(sys.argv[2], sys.argv[2:])
"""


class Machine:
    """`bench` gives the simulated GPU, and a folder that both sides can write."""

    def __init__(self, bench):
        need_root()
        self.bench, self.tools = bench, need_prefix("logins")
        self.environment = {"PATH": f"{SCRIPTS}:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/home"}
        # A real machine has its driver in the kernel, so no vgpu command here is told of the simulator.
        self.driver = bench.machine.environment({"VGPU_ROCM_PATH": str(bench.runtime.prefix)}, bench.runtime)
        self._clients, self._launchers = [], []
        self._program = bench.folder / "client"
        self._program.write_bytes(bench.program.read_bytes())
        self._program.chmod(0o755)
        (bench.folder / "connect.py").write_text(_CONNECT)
        needed = [sys.base_prefix, sys.prefix, CHECKOUT, self.tools.parent, bench.runtime.prefix]
        unshare = [need_program("unshare"), *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        self._init = subprocess.Popen(
            [
                *unshare,
                "--propagation=private",
                sys.executable,
                __file__,
                _namespace("self"),
                bench.folder,
                *needed,
            ],
            env={**self.environment, "PYTHONPATH": str(CHECKOUT / "tests")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._init.stdout.readline() == b"ready\n", "the machine did not start"
        self.pid = int(Path(f"/proc/{self._init.pid}/task/{self._init.pid}/children").read_text())
        self._own_namespace = _namespace("self")
        self._add_users()

    def close(self):
        self.end_clients()
        self._init.communicate(timeout=DEADLINE_SECONDS)

    def path(self, inside):
        _check_is_private(self.pid, self._own_namespace)
        return Path(f"/proc/{self.pid}/root{inside}")

    def command(self, *words):
        _check_is_private(self.pid, self._own_namespace)
        return ["nsenter", f"--target={self.pid}", *_NAMESPACES, "--", *map(str, words)]

    def run(self, *words, check=True, input=""):
        done = subprocess.run(
            self.command(*words),
            env=self.environment,
            input=input,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
        )
        assert not (check and done.returncode), f"{words} gave {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def start(self, *words, **options):
        """It ends with the machine at the latest."""
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(self.command(*words), env=self.environment, start_new_session=True, **options)

    def on_gpu(self, *words):
        """The command, with the simulated driver under it."""
        return ["env", *(f"{name}={value}" for name, value in self.driver.items()), *map(str, words)]

    def vgpu(self, *words, check=True):
        return self.run(*self.on_gpu(SCRIPTS / "vgpu", *words), check=check)

    def ssh(self, user, *words):
        return [self.tools / "usr/bin/ssh", *_SSH_OPTIONS, f"{user}@127.0.0.1", *words]

    def start_sshd(self):
        self.run(self.tools / "usr/bin/ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "/run/key")
        self.path("/run/sshd").mkdir()
        self.path("/run/sshd_config").write_text(_SSHD_CONFIG)
        self._use_debians_pam_rules("sshd")
        libraries = f"LD_LIBRARY_PATH={self.tools}/usr/lib/x86_64-linux-gnu"
        self.run(
            "env", libraries, self.tools / "usr/sbin/sshd", "-f", "/run/sshd_config", "-E", "/run/sshd.log"
        )
        wait_for(self.path("/run/sshd.pid").exists, "sshd to listen")

    def run_by_cron(self, user, line):
        """Once: only the first cron since a boot runs such jobs."""
        self._use_debians_pam_rules("cron")
        assert not list(self.path("/etc").glob("*cron*")), "cron must see none of the host's jobs"
        self.path("/var/spool/cron/crontabs").mkdir(parents=True)
        self.path("/etc/cron.d").mkdir()
        self.path("/etc/crontab").write_text(f'MAILTO=""\n@reboot {user} {line}\n')
        self.run(self.tools / "usr/sbin/cron")

    def install_apptainer(self):
        """It reads its rules from its own folder, which here is /etc/apptainer."""
        prefix = need_prefix("apptainer")
        self.run("cp", "-r", prefix / "etc/apptainer", "/etc/apptainer")
        self.run("mount", "--no-mtab", "--bind", "/etc/apptainer", prefix / "etc/apptainer")
        return prefix / "bin/apptainer"

    def install_rootless_podman(self, user):
        """Returns the words that start it. The device nodes are stand-ins, which it insists on finding."""
        need_program("newuidmap")
        for name in ("subuid", "subgid"):
            self.path(f"/etc/{name}").write_text(f"{user}:{FIRST_SUBORDINATE_ID}:65536\n")
        self.run("mkdir", "-p", "/dev/dri")
        for node in ("kfd", *(f"dri/renderD{gpu.render_minor}" for gpu in self.bench.gpus)):
            self.run("mknod", "--mode=666", f"/dev/{node}", "c", "1", "3")
        # crun refuses a mix of both versions of cgroups, even when it is to use none.
        self.run("mount", "--no-mtab", "-t", "cgroup2", "-o", "ro", _SOURCE, "/sys/fs/cgroup")
        self.run("mount", "--no-mtab", "--make-shared", "/")
        variables = podman.configure(self.path("/etc"), runtime="crun", cgroups="disabled")
        return ["env", *map("=".join, variables.items()), need_prefix("podman") / "bin/podman"]

    def client(self, launch, before=()):
        """`launch` gets a line for a shell, and starts it somehow. It may return a command for that."""
        path = self.bench.folder / os.urandom(4).hex()
        output = open(os.devnull, "rb"), path.with_suffix(".err").open("a+b")  # noqa: SIM115
        os.fchmod(output[1].fileno(), 0o666)
        connect = [sys.executable, "-IS", self.bench.folder / "connect.py", path]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            listener.bind(str(path))
            path.chmod(0o666)
            listener.listen()
            listener.settimeout(DEADLINE_SECONDS)
            if command := launch(shlex.join(self.on_gpu(*connect, *before, self._program))):
                self._launchers.append(self.start(*command, stderr=output[1]))
            client = Client(listener.accept()[0], output)
        self._clients.append((client, output))
        client._greet()
        return client

    def su_client(self, user, before=()):
        return self.client(lambda line: ["su", user, "-c", line], before)

    def end_clients(self):
        for client, output in self._clients:
            client.close()
            for file in output:
                file.close()
        for launcher in self._launchers:
            launcher.wait(DEADLINE_SECONDS)
        self._clients, self._launchers = [], []

    def _use_debians_pam_rules(self, service):
        self.path(f"/etc/pam.d/{service}").write_text((self.tools / "etc/pam.d" / service).read_text())

    def _add_users(self):
        accounts = {"sshd": 941, **USERS}
        lines = {
            "passwd": [f"{name}:*:{uid}:{uid}::/home/{name}:/bin/bash" for name, uid in accounts.items()],
            "group": [f"{STAFF}:x:42000:bob", *(f"{name}:x:{uid}:" for name, uid in accounts.items())],
        }
        for name, added in lines.items():
            path = self.path(f"/etc/{name}")
            kept = [line for line in path.read_text().splitlines() if line.split(":")[0] not in accounts]
            path.write_text("\n".join([*kept, *added, ""]))
        for name, uid in USERS.items():
            (home := self.path(f"/home/{name}")).mkdir()
            os.chown(home, uid, uid)


def _namespace(pid):
    return os.readlink(f"/proc/{pid}/ns/mnt")


def _check_is_private(pid, hosts_namespace):
    """Before anything runs or is written."""
    assert _namespace(pid) != hosts_namespace
    mounts = {}
    for line in Path(f"/proc/{pid}/mounts").read_text().splitlines():
        source, folder, kind, options, *_ = line.split()
        mounts[folder] = source, kind, options.split(",")
    assert "ro" in mounts["/"][2]
    for folder, kind in (_PRIVATE | {"/dev": "tmpfs"}).items():
        assert mounts[folder][:2] == (_SOURCE, kind), folder


def _mount(*words):
    subprocess.run(["mount", "--no-mtab", *words], check=True)


def _overlay(folder, target):
    """Its top folder is then root's, and open to all."""
    layers = Path(tempfile.mkdtemp(dir="/dev/shm"))
    for name in ("upper", "work"):
        (layers / name).mkdir()
    options = f"lowerdir={folder},upperdir={layers}/upper,workdir={layers}/work"
    _mount("--mkdir", "-t", "overlay", "-o", options, _SOURCE, target)


def _mount_devices():
    """Only the harmless ones."""
    _mount("-t", "tmpfs", "-o", "mode=755", _SOURCE, "/mnt")
    names = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "fd", "stdin", "stdout", "stderr")
    subprocess.run(["cp", "-a", *(f"/dev/{name}" for name in names), "/mnt"], check=True)
    _mount("--move", "/mnt", "/dev")
    _mount("--mkdir", "-t", "tmpfs", _SOURCE, "/dev/shm")
    _mount("--mkdir", "-t", "mqueue", _SOURCE, "/dev/mqueue")
    _mount("--mkdir", "-t", "devpts", "-o", "newinstance,ptmxmode=666,mode=620", _SOURCE, "/dev/pts")


def _mount_folders(shared_folder, needed):
    """Wherever the needed folders lie, as in root's home, the way to them becomes root's and open to all."""
    kept = {Path(path).resolve() for path in needed} - {Path("/usr"), Path("/usr/local")}
    kept = {path for path in kept if kept.isdisjoint(path.parents)}
    for folder in kept:
        _overlay(folder, f"/dev/shm/kept{folder}")
    _mount("--mkdir", "--bind", shared_folder, "/dev/shm/shared")
    tops = {f"/{path.parts[1]}": "tmpfs" for path in (*kept, Path(shared_folder), Path("/tmp"))}
    tops.pop("/usr", None)
    for folder, kind in (tops | _PRIVATE).items():
        if kind == "overlay":
            _overlay(folder, folder)
        else:
            _mount("-t", "tmpfs", "-o", "mode=1777" if folder == "/tmp" else "mode=755", _SOURCE, folder)
    for folder in kept:
        _mount("--mkdir", "--move", f"/dev/shm/kept{folder}", folder)
    _mount("--mkdir", "--move", "/dev/shm/shared", shared_folder)


def _be_init(hosts_namespace, shared_folder, *needed):
    """The first process. It ends, and so all others do, when the test closes its stdin."""
    assert os.getpid() == 1
    assert _namespace("self") != hosts_namespace
    os.umask(0o022)
    _mount_devices()
    _mount_folders(shared_folder, needed)
    # vgpu setup checks every file of the installation, and these have most of them.
    for name in ("torch", "vllm", "ray", "kubernetes", "sympy", "scipy", "cupy", "numpy", "jax", "mypy"):
        if (package := Path(sysconfig.get_path("purelib"), name)).is_dir():
            _mount("-t", "tmpfs", "-o", "mode=755", _SOURCE, package)
    _mount("-o", "remount,bind,ro", "/")
    _check_is_private("self", hosts_namespace)
    for folder in ("/var/lib", "/var/log", "/var/tmp"):
        os.makedirs(folder, exist_ok=True)
    os.chmod("/var/tmp", 0o1777)
    # vgpu setup refuses code that a user can change. These changes stay in the overlay.
    for code in (CHECKOUT / "pyhooks", CHECKOUT / "shim"):
        for path in (code, *code.rglob("*")):
            if (status := path.stat()).st_uid or status.st_mode & 0o022:
                os.chown(path, 0, 0)
                path.chmod(status.st_mode & 0o755)
    os.symlink("/run", "/var/run")
    inherited = [*Path("/etc").glob("*cron*"), *Path("/usr/local").glob("*/vgpu*"), "/etc/ssh", "/etc/vgpu"]
    inherited.append("/etc/update-motd.d")
    subprocess.run(["rm", "-rf", "--one-file-system", *inherited], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps orphans
    print("ready", flush=True)
    select.select([sys.stdin], [], [])


if __name__ == "__main__":
    _be_init(*sys.argv[1:])
