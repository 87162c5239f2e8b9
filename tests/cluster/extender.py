"""Stands in for HAMi 2.10's scheduler: its webhook, and its extender for kube-scheduler.

python -m cluster.extender API_SOCKET CERTIFICATE KEY
"""

from __future__ import annotations

import base64
import calendar
import json
import ssl
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from cluster.proxy import NODE, Api, RefusedError
from kubernetes_plugin import hami_model
from kubernetes_plugin.hami_model import ALLOCATED, LOCK

PORT = 8099
SCHEDULER_NAME = "hami-scheduler"
_LOCK_SECONDS = 300


class Scheduler:
    def __init__(self, api):
        self._api = api
        self._assigned = {}
        """By uid, as first written. HAMi reads a change only once the pod's init containers are done."""

    def webhook(self, review):
        pod, response = review["request"]["object"], {"uid": review["request"]["uid"], "allowed": True}
        limits = {
            name for entry in hami_model.all_containers(pod) for name in entry["resources"].get("limits", {})
        }
        if limits & {*hami_model.RESOURCES}:
            if pod["spec"].get("nodeName"):
                response |= {"allowed": False, "status": {"message": "pod has node assigned"}}
            else:
                patch = json.dumps(
                    [{"op": "replace", "path": "/spec/schedulerName", "value": SCHEDULER_NAME}]
                )
                response |= {"patchType": "JSONPatch", "patch": base64.b64encode(patch.encode()).decode()}
        return {"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}

    def filter(self, request):
        pod, node = request["Pod"], self._api.call(NODE)
        self._assigned.pop(pod["metadata"]["uid"], None)
        chosen = hami_model.choose(pod, node, self._books())
        if chosen is None:
            return {"FailedNodes": {node["metadata"]["name"]: "no room"}}
        annotations = hami_model.filter_annotations(pod, node, chosen)
        self._assigned[pod["metadata"]["uid"]] = annotations[ALLOCATED]
        self._api.annotate(_path(pod["metadata"]["namespace"], pod["metadata"]["name"]), annotations)
        return {"NodeNames": [node["metadata"]["name"]]}

    def bind(self, request):
        path = _path(request["PodNamespace"], request["PodName"])
        pod = self._api.call(path)
        if hami_model.takes_lock(pod):
            if self._is_locked():
                return {"Error": "the node is locked"}
            self._api.annotate(NODE, {LOCK: hami_model.lock_for(pod)})
        self._api.annotate(path, hami_model.bind_annotations())
        target = {"kind": "Node", "name": request["Node"]}
        self._api.call(
            f"{path}/binding", "POST", {"metadata": {"name": request["PodName"]}, "target": target}
        )
        return {}

    def _books(self):
        books = []
        for pod in self._api.call("/api/v1/pods")["items"]:
            text = self._assigned.get(pod["metadata"]["uid"])
            if text and pod["status"]["phase"] not in ("Succeeded", "Failed"):
                states = [entry["state"] for entry in pod["status"].get("initContainerStatuses", ())]
                if states and all(state.get("terminated", {}).get("exitCode") == 0 for state in states):
                    books.append(
                        hami_model.use_of(pod, pod["metadata"]["annotations"][ALLOCATED], with_init=False)
                    )
                else:
                    books.append(hami_model.use_of(pod, text, with_init=True))
        return books

    def _is_locked(self):
        if not (lock := self._api.call(NODE)["metadata"]["annotations"].get(LOCK)):
            return False
        since, namespace, name = lock.split(",")
        age_seconds = time.time() - calendar.timegm(time.strptime(since, hami_model.TIME_FORMAT))
        return age_seconds <= _LOCK_SECONDS and self._api.answers(_path(namespace, name))


def _path(namespace, name):
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            reply = getattr(self.server.scheduler, self.path[1:].partition("?")[0])(request)
        except RefusedError as error:
            reply = {"Error": str(error)}
        body = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", PORT), Handler)
    server.scheduler = Scheduler(Api(sys.argv[1]))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*sys.argv[2:])
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
