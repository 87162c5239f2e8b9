"""The kernels of `vgpu jupyter install`, with the real ipykernel and Jupyter's own client."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from cli.commands import assert_refused, booked, host_of
from support import DEADLINE_SECONDS, need_module, wait_for, without_network
from support.client import GIB, MIB
from support.hip import fill_in_python
from vgpu.usage.accounts import read_accounts

pytestmark = pytest.mark.driver_only

COUNT_INTERRUPTS = """
import signal, time
heard = []
signal.signal(signal.SIGINT, lambda *_: heard.append("interrupt"))
signal.signal(signal.SIGRTMAX, lambda *_: heard.append("last"))
open("listening", "w").close()
while "last" not in heard:
    time.sleep(0.005)
    open("heard", "w").close() if heard else None
print("heard:", *heard)
"""


@pytest.fixture(autouse=True)
def _own_home(bench, monkeypatch):
    need_module("ipykernel")
    need_module("jupyter_client")
    for name in list(bench.command_environment):
        if name.startswith(("JUPYTER", "IPYTHON", "XDG_")):
            del bench.command_environment[name]
            monkeypatch.delenv(name)
    del bench.command_environment["PYTEST_CURRENT_TEST"]  # with it, ipykernel leaves stderr alone
    bench.command_environment["HOME"] = str(bench.folder)
    monkeypatch.setenv("HOME", str(bench.folder))


def jupyter(bench, *words):
    done = bench.vgpu("jupyter", *words)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def kernel_manager(bench, name):
    """It finds the kernel as Jupyter does, and talks to it over sockets in the bench's folder."""
    from jupyter_client import KernelManager

    class Manager(KernelManager):
        def format_kernel_cmd(self, extra_arguments=None):
            return [*without_network(), *super().format_kernel_cmd(extra_arguments)]

    file = bench.folder / "kernel.json"
    return Manager(kernel_name=name, transport="ipc", ip=str(file.with_suffix("")), connection_file=str(file))


class Notebook:
    def __init__(self, bench, name):
        self.manager = kernel_manager(bench, name)
        self.manager.start_kernel(env=bench.command_environment, cwd=bench.folder)
        bench.cleanup.callback(self.close)
        self._connect()

    def _connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(DEADLINE_SECONDS)

    def run(self, code):
        return self.output_of(self.client.execute(code))

    def output_of(self, request_id):
        """What the notebook shows under the cell."""
        shown = ""
        while True:
            message = self.client.get_iopub_msg(timeout=DEADLINE_SECONDS)
            if message["parent_header"].get("msg_id") == request_id:
                content = message["content"]
                shown += content.get("text", "") + "\n".join(content.get("traceback", ()))
                if content.get("execution_state") == "idle":
                    return shown

    def restart(self, now=False):
        """With a new client, since the old one would take the old kernel's last output as a sign of life."""
        self.client.stop_channels()
        self.manager.restart_kernel(now=now)
        self._connect()

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_kernel_is_limited_through_an_interrupt_and_restarts(bench):
    # So that no new kernel fits beside the old one.
    bench.vgpu("create", "others", "--memory", "2G", "--cores", "50")
    jupyter(bench, "install", "--memory", "1G", "--cores", "50")
    notebook = Notebook(bench, "vgpu-memory-1g-cores-50")

    def fill():
        assert "'fill'" not in notebook.run("print(dir())"), "it is a new kernel"
        notebook.run(f"{fill_in_python(bench)}\nfill()")
        assert GIB - 256 * MIB < bench.used_bytes() <= bench.peak_bytes() <= GIB
        assert len(booked(bench)) == 2

    fill()
    assert "vgpu jupyter install" in notebook.run("import vgpu; vgpu.enter(memory='512M')")
    request_id = notebook.client.execute(COUNT_INTERRUPTS)
    wait_for((bench.folder / "listening").exists)
    notebook.manager.interrupt_kernel()
    wait_for((bench.folder / "heard").exists)
    # The supervisor forwards in order, so a second interrupt would come before this signal.
    os.kill(notebook.manager.provisioner.pid, signal.SIGRTMAX)
    assert "heard: interrupt last\n" in notebook.output_of(request_id)

    for now in (False, True):
        notebook.restart(now)
        fill()
    notebook.manager.shutdown_kernel()
    accounts = read_accounts(host_of(bench).registry.state).slices
    assert [account.labels for account in accounts] == [{"kernel": "vgpu-memory-1g-cores-50"}] * 3
    assert (booked(bench), bench.used_bytes()) == (["others"], 0)


@pytest.mark.slow
def test_a_refusal_and_a_warning_show_in_the_notebook(bench):
    bench.vgpu("create", "hog")
    jupyter(bench, "install", "--memory", "1G", "--name", "Small", "--wait", "0.1")
    notebook = Notebook(bench, "small")
    for _ in range(2):
        shown = notebook.run("open('ran', 'w')")
        assert [words for words in ("no slice", "1 GiB", "hog", "Restart") if words not in shown] == [], shown
    assert not (bench.folder / "ran").exists()
    bench.vgpu("remove", "hog")
    notebook.restart()
    assert notebook.run("print(6 * 7)") == "42\n"
    (name,) = booked(bench)
    # So that it has the grace to show the warning, however busy the machine is.
    notebook.run("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    assert bench.vgpu("resize", name, "--idle-timeout", "1s").returncode == 0
    while "unless it uses the GPU" not in str(
        notebook.client.get_iopub_msg(timeout=DEADLINE_SECONDS)["content"]
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["jupyter", "vgpu-run"])
def test_a_kernel_ends_with_what_started_it(bench, victim):
    jupyter(bench, "install", "--memory", "1G", "--name", "small")
    manager = kernel_manager(bench, "small")
    manager.write_connection_file()
    manager._launch_args = {}
    launch = "import sys, jupyter_client; jupyter_client.launch_kernel(sys.argv[1:]); input()"
    command = [sys.executable, "-c", launch, *manager.format_kernel_cmd()]
    with subprocess.Popen(command, env=bench.command_environment, stdin=subprocess.PIPE) as server:
        bench.cleanup.callback(server.kill)
        client = manager.client()
        client.start_channels()
        bench.cleanup.callback(client.stop_channels)
        client.kernel_info(reply=True, timeout=DEADLINE_SECONDS)
        supervisor, *others = psutil.Process(server.pid).children(recursive=True)
        try:
            assert len(booked(bench)) == 1
            (server if victim == "jupyter" else supervisor).kill()
            wait_for(lambda: booked(bench) == [], "the slice to end")
        finally:
            for process in (supervisor, *others):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            server.kill()


@pytest.mark.slow
def test_install_list_and_remove(bench):
    options = ["--memory", "2G", "--lend", "cores", "--label", "a=b c", "--time", "8h", "--simulate", "mi210"]
    jupyter(bench, "install", *options, "--name", "one", "--display-name", "Two GiB")
    assert bench.vgpu("create", "web", "--memory=1G").returncode == 0
    jupyter(bench, "install", "--slice", "web", "--prefix", "shared")
    folder = bench.folder / ".local/share/jupyter/kernels/one"
    assert json.loads(jupyter(bench, "list", "--user", "--json")) == [
        {"name": "one", "display_name": "Two GiB", "options": options, "folder": str(folder)}
    ]
    assert "vgpu-slice-web  --slice web" in jupyter(bench, "list", "--prefix", "shared")
    jupyter(bench, "remove", "--prefix", "shared", "vgpu-slice-web")
    assert list((bench.folder / "shared/share/jupyter/kernels").iterdir()) == []

    (folder / "kernel.json").write_text('{"argv": ["someone else\'s"]}')
    assert_refused(bench.vgpu("jupyter", "install", "--name", "one"), "did not add", status=1)
    assert_refused(bench.vgpu("jupyter", "remove", "--user", "one"), "no kernel named 'one'", status=1)
    assert "someone else" in (folder / "kernel.json").read_text()


@pytest.mark.parametrize(
    ("option", "problem"),
    [("--memory=800G", "cannot reserve 800 GiB"), ("--slice=web", "there is no slice named 'web'")],
)
def test_install_warns_of_a_kernel_that_cannot_get_its_slice(bench, option, problem):
    done = bench.vgpu("jupyter", "install", option)
    assert (done.returncode, "added" in done.stdout) == (0, True)
    assert f"cannot get a slice here: {problem}" in done.stderr


def test_sys_prefix_is_that_of_the_kernel_s_python(bench):
    import ipykernel

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bench.folder / "env"], check=True)
    install = ("install", "--sys-prefix", "--python", "env/bin/python", "--name", "own")
    assert_refused(bench.vgpu("jupyter", *install), "cannot import ipykernel", "pip install", status=1)
    (site,) = bench.folder.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(os.path.dirname(ipykernel.__path__[0]))
    jupyter(bench, *install)
    argv = json.loads((bench.folder / "env/share/jupyter/kernels/own/kernel.json").read_text())["argv"]
    assert argv[argv.index("--") + 1] == str(bench.folder / "env/bin/python")


@pytest.mark.parametrize(
    ("words", "problem", "status"),
    [
        (["--memory", "lots"], "lots", 1),
        (["--wait", "soon"], "'soon': it is not a length of time (write it like 90s", 2),
        (["--name", "../x"], "cannot name a kernel", 2),
        (["--slice", "web", "--cores", "5"], "takes no --cores", 2),
        (["--python", "absent"], "no program 'absent'", 1),
    ],
)
def test_a_mistake_shows_at_install(bench, words, problem, status):
    assert_refused(bench.vgpu("jupyter", "install", *words), problem, status=status)
    assert list(bench.folder.rglob("kernel.json")) == []
