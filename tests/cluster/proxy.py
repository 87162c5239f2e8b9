"""The API server, through the socket of `kubectl proxy`: a file reaches across network namespaces."""

from __future__ import annotations

import http.client
import json
import socket

NODE = "/api/v1/nodes/node1"
PODS = "/api/v1/namespaces/default/pods"


class RefusedError(Exception):
    pass


class Api:
    def __init__(self, path, headers=()):
        self._path, self._headers = str(path), dict(headers)

    def text(self, path, method="GET", body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(60)
            connection.sock.connect(self._path)
            connection.request(
                method, path, body and json.dumps(body), {"Content-Type": kind, **self._headers}
            )
            response = connection.getresponse()
            text = response.read().decode()
        if response.status >= 300:
            raise RefusedError(f"{method} {path}: {response.status} {text}")
        return text

    def call(self, path, method="GET", body=None):
        return json.loads(self.text(path, method, body))

    def annotate(self, path, annotations, **metadata):
        self.call(path, "PATCH", {"metadata": {"annotations": annotations, **metadata}})

    def answers(self, path):
        try:
            self.text(path)
        except (OSError, RefusedError, http.client.HTTPException):
            return False
        return True
