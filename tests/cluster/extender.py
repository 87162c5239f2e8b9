"""Stands in for HAMi's scheduler, behind the real kube-scheduler. It checks for no room: the tests do."""

from __future__ import annotations

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from cluster.proxy import NODE, Api, RefusedError
from kubernetes_plugin import hami_model

PORT = 8099


def bind(api, request):
    path = f"/api/v1/namespaces/{request['PodNamespace']}/pods/{request['PodName']}"
    pod, node = api.call(path), api.call(NODE)
    deadline = time.monotonic() + 10
    while hami_model.LOCK in node["metadata"]["annotations"]:
        if time.monotonic() > deadline:
            return {"Error": "the node is locked"}
        time.sleep(0.1)
        node = api.call(NODE)
    is_padded = pod["metadata"].get("labels", {}).get("padded") == "true"
    api.annotate(path, hami_model.assign(pod, node, is_padded))
    api.annotate(NODE, {hami_model.LOCK: hami_model.lock_for(pod)})
    target = {"kind": "Node", "name": request["Node"]}
    api.call(f"{path}/binding", "POST", {"metadata": {"name": request["PodName"]}, "target": target})
    return {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            reply = bind(Api(sys.argv[1]), request)
        except (KeyError, RefusedError) as error:
            reply = {"Error": repr(error)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
