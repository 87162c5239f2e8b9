"""The calls of an API server that the plugin makes, with faults on demand. tests/cluster has a real one."""

from __future__ import annotations

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

NODE_NAME = "node1"
HANG_UP = 0


class ApiServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.node = {"metadata": {"name": NODE_NAME, "resourceVersion": "1", "annotations": {}}}
        self.pods = {}
        self.events = {}
        self.fault = lambda method, path: None
        """May return a status to answer with, or HANG_UP."""
        self.changed = threading.Condition()
        self.version = 1
        self.is_closed = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def write_kubeconfig(self, path):
        settings = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path.write_text(json.dumps(settings))
        return path

    @contextlib.contextmanager
    def changing(self):
        with self.changed:
            yield
            self.version += 1
            self.changed.notify_all()

    def annotate(self, target, changes):
        with self.changing():
            metadata = target["metadata"]
            merged = {**metadata.get("annotations", {}), **changes}
            metadata["annotations"] = {key: value for key, value in merged.items() if value is not None}
            metadata["resourceVersion"] = str(self.version + 1)

    def close(self):
        with self.changing():
            self.is_closed = True
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A plugin that stops hangs up on its watch."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        if "watch=" in url.query:
            self._watch()
        elif not self._is_faulty():
            listing = {"items": list(self.server.pods.values())}
            self._reply(200, listing if url.path == "/api/v1/pods" else self.server.node)

    def do_POST(self):
        event = self._body()
        if not self._is_faulty():
            is_new = self.server.events.setdefault(event["metadata"]["name"], event) is event
            self._reply(201 if is_new else 409, {})

    def do_PATCH(self):
        body = self._body()
        if self._is_faulty():
            return
        if "/events/" in self.path:
            self.server.events[self.path.rpartition("/")[2]].update(body)
            self._reply(200, {})
            return
        patch = body["metadata"]
        with self.server.changed:
            is_node = "/nodes/" in self.path
            target = self.server.node if is_node else self.server.pods.get(self.path.rpartition("/")[2])
            if target is None:
                self._reply(404, {})
            elif any(patch[key] != target["metadata"][key] for key in patch.keys() - {"annotations"}):
                self._reply(409, {})
            else:
                self.server.annotate(target, patch["annotations"])
                self._reply(200, target)

    def _body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def _is_faulty(self):
        status = self.server.fault(self.command, self.path)
        if status:
            self._reply(status, {})
        self.close_connection = status is not None
        return status is not None

    def _reply(self, status, content):
        with self.server.changed:
            body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _watch(self):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.close_connection = True
        with self.server.changed:
            while not self.server.is_closed:
                self.wfile.write(b"3\r\n{}\n\r\n")
                self.server.changed.wait()
