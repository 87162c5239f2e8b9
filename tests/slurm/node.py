"""Debian's Slurm on one node with simulated GPUs, in a sandbox whose network has no way out."""

from __future__ import annotations

import os
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

from support import DEADLINE_SECONDS, need_prefix, wait_for
from support.bench import Bench
from support.client import Client
from support.sandbox import HOSTNAME, Sandbox
from support.toolchain import Toolchain
from vgpu.simulator.runtime import Runtime

_SLURM_CONF = f"""
ClusterName=test
SlurmctldHost={HOSTNAME}(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
GresTypes=gpu,shard
NodeName={HOSTNAME} NodeAddr=127.0.0.1 CPUs=16 Gres={{gres}}
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm gives a task pipes, but the client wants a socket.
_TRAIN = """import os, socket
channel = socket.socket(socket.AF_UNIX)
channel.connect("tasks")
os.dup2(channel.fileno(), 0)
os.execv({client!r}, [{client!r}])
"""


class Node(Sandbox):
    """`gres` is the node's Gres in slurm.conf. `gres_conf` finds the render nodes in /run/dri."""

    def __init__(self, spec: str, gres: str, gres_conf: str, toolchain: Toolchain, runtime: Runtime) -> None:
        prefix = need_prefix("slurm")
        self.folder = Path(tempfile.mkdtemp(prefix="vgpu-slurm-"))
        self.bench = Bench(spec, runtime, toolchain, self.folder)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._tasks: list[Client] = []
        self._listener = socket.create_server(str(self.folder / "tasks"), family=socket.AF_UNIX)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._listener.settimeout(DEADLINE_SECONDS)
        (self.folder / "train.py").write_text(_TRAIN.format(client=str(self.bench.program)))
        super().__init__([self.folder])
        self.environment |= {n: v for n, v in self.bench.command_environment.items() if n.startswith("VGPU_")}
        try:
            self._start_slurm(prefix, gres, gres_conf)
        except BaseException:
            self.close()
            raise

    def _start_slurm(self, prefix: Path, gres: str, gres_conf: str) -> None:
        # Slurm has the paths of its plugins and of slurmstepd compiled in.
        links = self.path("/run/alternatives/sbin")
        links.mkdir(parents=True)
        for name in ("slurmctld", "slurmd", "slurmstepd"):
            (links / name).symlink_to(f"{name}-wlm")
        layers = f"lowerdir=/run/alternatives:{prefix}/usr:/usr"
        self.run("mount", "--no-mtab", "-t", "overlay", "-o", layers, "usr", "/usr", check=True)
        for name in ("/etc/slurm", "/etc/munge", "/run/munge", "/var/lib/munge", "/run/dri"):
            self.path(name).mkdir(exist_ok=True)
        # Slurm takes only a device for a GPU, and never opens it.
        for gpu in self.bench.gpus:
            os.mknod(
                self.path(f"/run/dri/renderD{gpu.render_minor}"), stat.S_IFCHR, os.stat(os.devnull).st_rdev
            )
        self.path("/etc/slurm/slurm.conf").write_text(_SLURM_CONF.format(gres=gres))
        self.path("/etc/slurm/gres.conf").write_text(gres_conf)
        self.path("/etc/slurm/cgroup.conf").write_text("")
        self.path("/etc/munge/munge.key").write_bytes(os.urandom(128))
        self._start_daemon("munged", "--foreground", "--force")
        wait_for(self.path("/run/munge/munge.socket.2").exists, "munged")
        self._start_daemon("slurmctld", "-D")
        self._start_daemon("slurmd", "-D")
        wait_for(lambda: self.run("sinfo", "--noheader", "--format=%t").stdout == "idle\n", "an idle node")

    def _start_daemon(self, *words: str) -> None:
        self._processes.append(self.start(*words, log=self.folder / "daemons.log"))

    def shell(self, line: str) -> subprocess.CompletedProcess[str]:
        return self.run("sh", "-c", f"cd {self.folder} && {line}")

    def submit(self, line: str, tasks: int = 1) -> list[Client]:
        """Starts a shell line whose tasks end in `python train.py`, which is the HIP client."""
        log = Path(tempfile.mkstemp(prefix="job-", dir=self.folder)[1])
        self._processes.append(self.start("sh", "-c", f"cd {self.folder} && {line}", log=log))
        for _ in range(tasks):
            try:
                channel = self._listener.accept()[0]
            except TimeoutError:
                raise AssertionError(f"no task of `{line}` started:\n{log.read_text()}") from None
            self._tasks.append(Client(channel, (log.open("rb"), log.open("rb"))))
            self._tasks[-1]._greet()
        return self._tasks[len(self._tasks) - tasks :]

    def cancel_jobs(self) -> None:
        self.run("scancel", "--user=root", check=True)
        wait_for(lambda: not self.run("squeue", "--noheader", check=True).stdout, "the jobs to end")
        while self._tasks:
            self._tasks.pop().close()

    def close(self) -> None:
        super().close()
        for process in self._processes:
            process.wait(DEADLINE_SECONDS)
        self._listener.close()
        self.bench.close()
