"""The chart on a one-node cluster with two simulated GPUs, and pods whose HIP clients a test can drive."""

from __future__ import annotations

import contextlib
import json
import select
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from cluster.one_node import API_PORT, PAUSE_IMAGE, SECONDS, OneNode, eventually
from cluster.proxy import NODE, PODS
from kubernetes_plugin import hami_model
from support import CHECKOUT
from support.bench import SCRIPTS, Bench, application_bytes
from support.client import MIB, OUT_OF_MEMORY, Client, Out
from support.images import CLIENT, Image
from support.sandbox import ADDRESS
from vgpu.host import open_host

CHART = CHECKOUT / "deploy/helm/vgpu"
NAMESPACE = "kube-system"
_WORK_IMAGE = "localhost/work:1"
_SEND_UEVENT = """
import socket, struct, sys
body = "".join(f"{field}\\0" for field in sys.argv[1:]).encode()
with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 15) as kernel:
    kernel.sendto(struct.pack("IHHII", 16 + len(body), 16, 1, 0, 0) + body, (0, 0))
"""


class Rig(OneNode):
    def __init__(self, bench: Bench):
        (bench.folder / "cluster").mkdir()
        self.bench = bench
        self.gpu_ids = [gpu.id for gpu in bench.gpus]
        self._registry = open_host(bench.spec, bench.command_environment).registry
        self._values = None
        self._listeners = {}
        self._clients = []
        self._sockets = bench.folder / "sockets"
        self._sockets.mkdir()
        super().__init__(bench.folder / "cluster", bench.folder)

    def start(self):
        work = Image(self.folder / "work")
        work.add_client(self.bench.toolchain, self.bench.runtime)
        work.add_program(self.bench.toolchain.program("dial", Path(__file__).with_name("dial.c")))
        bare = Image(self.folder / "bare")
        pause = ["sh", "-c", "trap exit TERM; sleep 9999 & wait"]
        self.boot(
            [
                work.save(self.folder / "w.tar", _WORK_IMAGE),
                bare.save(self.folder / "p.tar", PAUSE_IMAGE, pause),
            ]
        )

    def install(self, resource, chart=CHART, more_variables=(), **values):
        """With no registry to pull a base image from, the chart's pods borrow this machine's Python."""
        if (chart, values) == self._values:
            return
        bench = self.bench
        borrowed = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix, CHECKOUT, bench.runtime.prefix}
        paths = sorted({str(path) for path in (*borrowed, bench.folder)})
        variables = {
            "PATH": f"{SCRIPTS}:/bin",
            "KUBERNETES_SERVICE_HOST": ADDRESS,
            "KUBERNETES_SERVICE_PORT": API_PORT,
            "VGPU_SIMULATE": bench.spec,
            "VGPU_STATE_DIR": bench.state,
            "VGPU_ROCM_PATH": bench.runtime.prefix,
            **dict(more_variables),
        }
        setup = {
            "image": {"repository": "localhost/pause", "tag": "1", "pullPolicy": "Never"},
            "hostPaths": {"renderNodes": str(bench.sysroot / "dev/dri")},
            "extraEnv": [{"name": name, "value": str(value)} for name, value in variables.items()],
            "extraVolumes": [{"name": f"v{n}", "hostPath": {"path": path}} for n, path in enumerate(paths)],
            "extraVolumeMounts": [{"name": f"v{n}", "mountPath": path} for n, path in enumerate(paths)],
        }
        file = self.folder / "values.yaml"
        file.write_text(json.dumps({**setup, **values}))
        self.run("helm", "upgrade", "--install", "vgpu", chart, "-n", NAMESPACE, "-f", file, "--wait")
        if resource:
            eventually(lambda: self.allocatable(resource), f"the node to offer {resource}")
        self._values = chart, values

    def allocatable(self, resource):
        return int(self.api.call(NODE)["status"]["allocatable"].get(resource, 0))

    def node_annotations(self):
        return self.api.call(NODE)["metadata"]["annotations"]

    def chart_pod(self, component):
        selector = f"labelSelector=app.kubernetes.io/component={component}&fieldSelector=status.phase=Running"
        path = f"/api/v1/namespaces/{NAMESPACE}/pods"

        def running():
            pods = self.api.call(f"{path}?{selector}")["items"]
            return [pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"]]

        return f"{path}/{eventually(running, f'a pod of {component}')[0]}"

    def plugin_log(self):
        return self.api.text(f"{self.chart_pod('device-plugin')}/log")

    def send_uevent(self, devpath, detail):
        """Through the kernel, to the network namespace of the plugin's pod alone."""
        address = self.api.call(self.chart_pod("device-plugin"))["status"]["podIP"]
        (namespace,) = [
            path.name
            for path in self.sandbox.path("/run/netns").iterdir()
            if f"{address}/" in self.sandbox.run("ip", "-n", path.name, "address").stdout
        ]
        fields = [f"change@{devpath}", "ACTION=change", f"DEVPATH={devpath}", "SUBSYSTEM=drm", detail]
        self.run("ip", "netns", "exec", namespace, sys.executable, "-c", _SEND_UEVENT, *fields)

    def metrics(self):
        return self.api.text(f"{self.chart_pod('vgpud')}:9394/proxy/metrics")

    def create(self, name, *containers, init=(), gpus=(), labels=None, notes=(), launcher=(), **spec):
        """Each container runs the HIP client. HAMi chooses among `gpus`, and `notes` are annotations."""

        def complete(entry):
            path = self._sockets / f"{name}.{entry['name']}"
            listener = self._listeners[path] = socket.create_server(str(path), family=socket.AF_UNIX)
            listener.settimeout(SECONDS)
            path.chmod(0o777)
            return {
                "image": _WORK_IMAGE,
                "imagePullPolicy": "Never",
                "command": ["dial", f"/sockets/{path.name}", *launcher, CLIENT],
                # HIP compiles its own kernels in /tmp.
                "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in ("sockets", "tmp")],
                **entry,
            }

        annotations = {hami_model.USE_GPUS: ",".join(self.gpu_ids[index] for index in gpus), **dict(notes)}
        settings = {
            "initContainers": [complete(entry) for entry in init],
            "containers": [complete(entry) for entry in containers],
            "volumes": [
                {"name": "sockets", "hostPath": {"path": str(self._sockets)}},
                {"name": "tmp", "emptyDir": {}},
            ],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
        }
        metadata = {"name": name, "annotations": annotations, "labels": labels or {}}
        self.api.call(PODS, "POST", {"metadata": metadata, "spec": {**settings, **spec}})

    def is_calling(self, pod, container="app"):
        """Whether `client` would return at once."""
        return bool(select.select([self._listeners[self._sockets / f"{pod}.{container}"]], [], [], 0)[0])

    def client(self, pod, container="app"):
        """Waits for the container to start, or to start again."""
        channel, _ = self._listeners[self._sockets / f"{pod}.{container}"].accept()
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        channel.sendall(b"\n")
        client = Client(channel, (tempfile.TemporaryFile(), tempfile.TemporaryFile()))  # noqa: SIM115
        self._clients.append(client)
        client._greet()
        return client

    def lose_sandbox(self, pod):
        """As in a reboot: its slices go, and the kubelet starts it over with the answers that it has."""
        for entry in self.slices():
            if entry.record.labels["pod"] == pod:
                shutil.rmtree(self._registry.folder / entry.id)
        wanted = f'labels."io.kubernetes.pod.name"=={pod},labels."io.cri-containerd.kind"==sandbox'
        (sandbox,) = self.run("ctr", "--namespace=k8s.io", "containers", "list", "--quiet", wanted).split()
        self.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", sandbox)

    def reboot(self):
        """Every container dies, what the node keeps in memory goes, and the kubelet starts anew."""

        def lose_everything():
            tasks = self.run("ctr", "--namespace=k8s.io", "tasks", "list", "--quiet").split()
            for task in tasks:  # some end with their sandbox
                self.sandbox.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=SIGKILL", task)
            eventually(lambda: not self.run("ctr", "--namespace=k8s.io", "tasks", "list", "-q"), "their end")
            shutil.rmtree(self._registry.folder)
            for spec in self.sandbox.path("/run/cdi").glob("*"):
                spec.unlink()

        self.restart_kubelet(lose_everything)

    def pod(self, name):
        return self.api.call(f"{PODS}/{name}")

    def wait_for_phase(self, name, phase):
        eventually(lambda: self.pod(name)["status"]["phase"] == phase, f"pod {name} to be {phase}")
        return self.pod(name)

    def slices(self):
        return self._registry.live_entries()

    def cus_used(self, client):
        """By physical GPU: where the driver would have run the client's work on each of its devices."""
        for device in range(client.check("hipGetDeviceCount", Out(4)).value):
            client.check("hipSetDevice", device)
            block = client.allocate(MIB)
            client.check("hipMemset", block, 1, MIB)
            client.check("hipDeviceSynchronize")
            client.free(block)
        used = {}
        for queue in self.bench.machine.books().compute_queues:
            if queue.live and queue.pid == client.pid:
                used[queue.gpu] = used.get(queue.gpu, frozenset()) | queue.cus_reached
        return used

    def assert_limit(self, client, limit_bytes, device=0, gpu=0):
        """Filling the client's `device` takes its limit, and no more, of the physical `gpu`."""
        client.check("hipSetDevice", device)
        assert client.memory_info()[1] == limit_bytes
        assert client.fill(most_blocks=128).error == OUT_OF_MEMORY
        (books,) = [process for process in self.bench.machine.books().processes if process.pid == client.pid]
        assert application_bytes(limit_bytes) - 4 * MIB <= books.vram_bytes[gpu] <= limit_bytes
        client.release()

    def clear(self):
        """Deletes the test's pods, and waits until the plugin has freed all that they held."""
        self.api.call(f"{PODS}?gracePeriodSeconds=0", "DELETE")
        for client in self._clients:
            client.close()
        for path, listener in self._listeners.items():
            listener.close()
            with contextlib.suppress(FileNotFoundError):
                path.unlink()
        self._clients, self._listeners = [], {}
        eventually(lambda: not self.slices(), "the slices to be freed")
