"""The proxy in front of a team's MLflow server. It asks for a password, and a test can break it."""

import base64
import http.client
import mimetypes
import secrets
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PASSWORD = "hunter2"


class Gateway:
    def __init__(self, server):
        self.upstream, self.password, self.port = server.port, PASSWORD, 0
        self.client, self.experiment = server.client(), f"team-{secrets.token_hex(4)}"
        # Called with each request's path and a function that sends it on. Returns the answer,
        # or None to hang up without one.
        self.relay = lambda path, send: send()
        self.open()

    @property
    def uri(self):
        return f"http://me:{self.password}@127.0.0.1:{self.port}"

    @property
    def words(self):
        return f"tracking.uri='{self.uri}'", f"tracking.experiment={self.experiment}"

    def runs(self):
        experiment = self.client.get_experiment_by_name(self.experiment)
        return self.client.search_runs([experiment.experiment_id]) if experiment else []

    def open(self):
        self._listener = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._listener.gateway, self.port = self, self._listener.server_port
        threading.Thread(target=self._listener.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        """Connections are refused until it is opened again."""
        self._listener.shutdown()
        self._listener.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        gateway = self.server.gateway
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        secret = base64.b64encode(f"me:{gateway.password}".encode()).decode()

        def send():
            headers = dict(self.headers) | {"Host": f"127.0.0.1:{gateway.upstream}"}
            with closing(http.client.HTTPConnection("127.0.0.1", gateway.upstream)) as upstream:
                upstream.request(self.command, self.path, body, headers)
                response = upstream.getresponse()
                return response.status, response.read()

        known = self.headers["Authorization"] == f"Basic {secret}"
        if answer := gateway.relay(self.path, send) if known else (401, b"Who is it?"):
            with suppress(ConnectionError):
                self.send_response(answer[0])
                self.send_header("Content-Length", len(answer[1]))
                # A browser needs these two.
                self.send_header("WWW-Authenticate", "Basic")
                if kind := mimetypes.guess_type(self.path)[0]:
                    self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(answer[1])

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_request

    def log_message(self, *_):
        pass
