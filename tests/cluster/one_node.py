"""etcd, the control plane, containerd and a kubelet, in a sandbox.

One token serves everybody but the pods, and the kubelet's port is open: the network has no way in or out.
"""

from __future__ import annotations

import json
import os
import resource
import signal
import time
from pathlib import Path

from cluster.proxy import NODE, Api
from support import need_prefix, need_program, wait_for
from support.sandbox import ADDRESS, HOSTNAME, Sandbox

PAUSE_IMAGE = "localhost/pause:1"
API_PORT = 6443
SECONDS = 120
# Both are on by default from Kubernetes 1.36.
_FEATURE_GATES = "--feature-gates=DRAConsumableCapacity=true,ResourceHealthStatus=true"


def eventually(probe, what):
    """As wait_for, but easier on the processors that the cluster needs."""
    return wait_for(lambda: probe() or time.sleep(0.1), what, SECONDS)


class OneNode:
    def __init__(self, folder: Path, writable: Path):
        self.folder = folder
        self.api = Api(folder / "api.sock")
        self._runc_and_cni = need_prefix("containerd") / "usr"
        programs = [
            need_prefix("kubernetes") / "bin",
            need_prefix("containerd-cdi") / "usr/bin",
            self._runc_and_cni / "sbin",
        ]
        self.sandbox = Sandbox([writable], programs)
        self._kubeconfig = folder / "kubeconfig"
        self.sandbox.environment["KUBECONFIG"] = str(self._kubeconfig)
        self._daemons = {}

    def run(self, *words):
        return self.sandbox.run(*words, check=True).stdout

    def boot(self, archives):
        key, certificate = self.folder / "key", self.folder / "certificate"
        self.run(
            *(need_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
            *("-keyout", key, "-out", certificate, "-addext", f"subjectAltName=IP:127.0.0.1,IP:{ADDRESS}"),
        )
        self._write_kubeconfig(certificate)
        self._start_api_server(key, certificate)
        self._start_containerd(archives)
        self._start("kubectl", "proxy", f"--unix-socket={self.folder}/api.sock")
        eventually(lambda: self.api.answers("/readyz"), "the API server")
        self._start_controllers(key, certificate)
        self._start_kubelet()
        default_account = "/api/v1/namespaces/default/serviceaccounts/default"
        eventually(lambda: self.api.answers(default_account) and self.api.answers(NODE), "the node")
        eventually(lambda: not self.api.call(NODE)["spec"].get("taints"), "the node to be ready")

    def restart_kubelet(self, meanwhile=lambda: None):
        os.killpg(self._daemons["kubelet"].pid, signal.SIGKILL)
        self._daemons["kubelet"].wait()
        meanwhile()
        self._start_kubelet()

    def signal_kubelet(self, number):
        os.killpg(self._daemons["kubelet"].pid, number)

    def logs(self):
        paths = [*self.folder.glob("*.log"), *self.sandbox.path("/var/log/pods").glob("*/*/*.log")]
        return "\n".join(f"--- {path}\n{path.read_text(errors='replace')[-1500:]}" for path in paths)

    def close(self):
        self.sandbox.close()
        for daemon in self._daemons.values():
            daemon.wait(SECONDS)

    def _start(self, program, *arguments, **options):
        name = Path(program).name
        log = self.folder / f"{name}.log"
        self._daemons[name] = self.sandbox.start(program, *arguments, log=log, **options)

    def _write(self, name, content):
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return self.folder / name

    def _write_kubeconfig(self, certificate):
        server = {"server": f"https://127.0.0.1:{API_PORT}", "certificate-authority": str(certificate)}
        settings = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self._write(self._kubeconfig.name, settings).chmod(0o600)

    def _start_api_server(self, key, certificate):
        etcd = "http://127.0.0.1:2379"
        self._start(
            *("etcd", "--data-dir=/run/etcd", "--listen-peer-urls=http://127.0.0.1:2380"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        )
        tokens = self._write("tokens", "test,admin,admin,system:masters\n")
        self._start(
            *("kube-apiserver", f"--etcd-servers={etcd}", f"--advertise-address={ADDRESS}"),
            *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
            *(f"--token-auth-file={tokens}", "--authorization-mode=RBAC", "--allow-privileged"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.96.0.0/24"),
            *("--kubelet-preferred-address-types=InternalIP", _FEATURE_GATES),
        )

    def _start_containerd(self, archives):
        addresses = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        network = {"cniVersion": "0.4.0", "name": "test", "plugins": [{"type": "ptp", "ipam": addresses}]}
        (self.folder / "cni").mkdir()
        self._write("cni/test.conflist", network)
        # aufs would call modprobe. The rest keeps within the rights of a root without CAP_SYS_RESOURCE.
        settings = f"""
            version = 2
            disabled_plugins = ["io.containerd.snapshotter.v1.aufs"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{PAUSE_IMAGE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            disable_hugetlb_controller = true
            enable_cdi = true
            cni = {{ bin_dir = "{self._runc_and_cni}/lib/cni", conf_dir = "{self.folder}/cni" }}
        """
        self._start("containerd", "--config", self._write("containerd.toml", settings))
        eventually(self.sandbox.path("/run/containerd/containerd.sock").exists, "containerd")
        for archive in archives:
            self.run("ctr", "--namespace=k8s.io", "images", "import", archive)

    def _start_controllers(self, key, certificate):
        settings = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self._kubeconfig)},
            "leaderElection": {"leaderElect": False},
        }
        file = self._write("scheduler.json", settings)
        self._start("kube-scheduler", "--secure-port=0", _FEATURE_GATES, "--config", file)
        self._start(
            *("kube-controller-manager", f"--kubeconfig={self._kubeconfig}", "--leader-elect=false"),
            *("--secure-port=0", f"--root-ca-file={certificate}", "--flex-volume-plugin-dir=/run/flex"),
            *(f"--service-account-private-key-file={key}", _FEATURE_GATES),
            "--controllers=serviceaccount,root-ca-cert-publisher,nodelifecycle,daemonset,resource-claim-controller",
        )

    def _start_kubelet(self):
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "address": ADDRESS,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            "protectKernelDefaults": True,
            "oomScoreAdj": 0,
            "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            "makeIPTablesUtilChains": False,
            "localStorageCapacityIsolation": False,
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
            "volumePluginDir": "/run/flex",
            "nodeStatusUpdateFrequency": "1s",
        }
        self._start(
            *("kubelet", "--config", self._write("kubelet.json", settings), _FEATURE_GATES),
            *(f"--kubeconfig={self._kubeconfig}", f"--node-ip={ADDRESS}", f"--hostname-override={HOSTNAME}"),
        )
