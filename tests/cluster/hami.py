"""HAMi as its chart sets it up: a webhook, and a kube-scheduler of its own that asks an extender.

Both are served by HAMi's binary if the tests are given one, and else by the stand-in.
"""

from __future__ import annotations

import base64
import json
import os
import signal
import sys

from cluster import extender
from cluster.one_node import eventually
from cluster.proxy import NODE, PODS, RefusedError
from kubernetes_plugin import hami_model
from kubernetes_plugin.hami_model import ALLOCATED, PHASE, RESOURCES
from support import CHECKOUT

_URL = f"https://127.0.0.1:{extender.PORT}"
_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


class Hami:
    def __init__(self, rig, binary=None):
        self._rig, self._binary = rig, binary
        self._processes = []
        self._certificate, self._key = rig.folder / "certificate", rig.folder / "key"

    def start(self):
        """Once the plugin has registered, or the binary would take 15 s more to learn of the GPUs."""
        if self._processes:
            return
        rig = self._rig
        if self._binary:
            self._start_binary()
        else:
            words = ["-m", extender.__name__, rig.folder / "api.sock", self._certificate, self._key]
            self._start("hami", sys.executable, *words, env={"PYTHONPATH": str(CHECKOUT / "tests")})
        self._start_kube_scheduler()
        self._add_webhook()

    def close(self):
        if self._processes:
            self._rig.api.call(f"{_WEBHOOKS}/hami", "DELETE")
        for process in self._processes:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def disagreements(self):
        """Where the stand-in would have written something else on a pod than the binary did."""
        if not self._binary:
            return []
        node, first_seen = self._rig.api.call(NODE), {}
        lines = (self._rig.folder / "pods.json").read_text().splitlines(keepends=True)
        lines = [line for line in lines if line.endswith("\n")]
        for line in lines:
            pod = json.loads(line)["object"]
            if pod.get("metadata", {}).get("annotations", {}).get(PHASE) == "allocating":
                first_seen.setdefault(pod["metadata"]["uid"], pod)
        gpus, found = {gpu["id"]: gpu for gpu in hami_model.registered(node)}, []
        for pod in first_seen.values():
            written = pod["metadata"]["annotations"]
            chosen = [
                [gpus[name] for name, *_ in entry]
                for entry in hami_model.entries(written[ALLOCATED])
                if entry
            ]
            ours = hami_model.filter_annotations(pod, node, chosen) | hami_model.bind_annotations()
            theirs = {
                key: written[key]
                for key in written.keys() - {hami_model.POLICY}
                if key.startswith("hami.io/")
            }
            found += [
                (pod["metadata"]["name"], key, theirs.get(key), ours.get(key))
                for key in ours.keys() | theirs.keys()
                if (key in ours) != (key in theirs)
                or (ours[key] != theirs[key] and not key.endswith("-time"))
            ]
        assert json.loads(lines[-1])["type"] != "ERROR", lines[-1]
        return found

    def _start(self, name, *words, log_suffix=".log", **options):
        log = self._rig.folder / f"{name}{log_suffix}"
        self._processes.append(self._rig.sandbox.start(*words, log=log, **options))
        return log

    def _write(self, name, content):
        (self._rig.folder / name).write_text(json.dumps(content))
        return self._rig.folder / name

    def _start_binary(self):
        """Its metrics would listen on every address. Profiling and leader election are off by default."""
        names = dict(
            zip(("resourceCountName", "resourceMemoryName", "resourceCoreName"), RESOURCES, strict=True)
        )
        log = self._start(
            *("hami", self._binary, f"--http_bind=127.0.0.1:{extender.PORT}"),
            *("--metrics-bind-address=127.0.0.1:9395", f"--scheduler-name={extender.SCHEDULER_NAME}"),
            *(f"--cert_file={self._certificate}", f"--key_file={self._key}"),
            f"--device-config-file={self._write('hami-devices.json', {'amd': names})}",
        )
        self._start(
            "pods", "kubectl", "get", f"--raw={PODS}?watch=true&resourceVersion=0", log_suffix=".json"
        )
        eventually(lambda: "Node device added" in log.read_text(), "HAMi to learn of the GPUs")

    def _start_kube_scheduler(self):
        asks = {
            "urlPrefix": _URL,
            "enableHTTPS": True,
            "tlsConfig": {"caFile": str(self._certificate)},
            "filterVerb": "filter",
            "bindVerb": "bind",
            "nodeCacheCapable": True,
            "httpTimeout": "30s",
            "managedResources": [{"name": name, "ignoredByScheduler": True} for name in RESOURCES],
        }
        settings = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": self._rig.sandbox.environment["KUBECONFIG"]},
            "leaderElection": {"leaderElect": False},
            "profiles": [{"schedulerName": extender.SCHEDULER_NAME}],
            "extenders": [asks],
        }
        file = self._write("hami-scheduler.json", settings)
        self._start("hami-kube-scheduler", "kube-scheduler", "--secure-port=0", f"--config={file}")

    def _add_webhook(self):
        api, not_ignored = (
            self._rig.api,
            {"key": "hami.io/webhook", "operator": "NotIn", "values": ["ignore"]},
        )
        bundle = base64.b64encode(self._certificate.read_bytes()).decode()
        webhook = {
            "name": "vgpu.hami.io",
            "admissionReviewVersions": ["v1beta1"],
            "clientConfig": {"url": f"{_URL}/webhook", "caBundle": bundle},
            "objectSelector": {"matchExpressions": [not_ignored]},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
            ],
            "sideEffects": "None",
        }
        api.call(_WEBHOOKS, "POST", {"metadata": {"name": "hami"}, "webhooks": [webhook]})
        trial = {"metadata": {"name": "trial"}, "spec": {"containers": [hami_model.container(image="none")]}}

        def is_in_force():
            try:
                return (
                    api.call(f"{PODS}?dryRun=All", "POST", trial)["spec"]["schedulerName"]
                    == extender.SCHEDULER_NAME
                )
            except RefusedError:
                return False

        eventually(is_in_force, "the webhook")
