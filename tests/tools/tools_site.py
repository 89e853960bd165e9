"""A web site on loopback whose pages each test sets."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.routes = {}
        self.requests = []
        self.host = None  # the Host header of the latest request

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()

    def url(self, path):
        return f"http://127.0.0.1:{self.server_port}{path}"

    def page(self, path, body, kind="text/html", status=200, **headers):
        """`body` is text, bytes, or chunks of bytes."""
        body = body.encode() if isinstance(body, str) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        chunks = [body] if isinstance(body, bytes) else body
        self.routes[path] = (status, {"Content-Type": kind, **headers}, chunks)
        return self.url(path)

    def redirect(self, path, target):
        return self.page(path, "", status=302, Location=target)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, body.decode()))
        self.server.host = self.headers["Host"]
        status, headers, chunks = self.server.routes.get(self.path, (404, {}, []))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            for chunk in chunks:
                self.wfile.write(chunk)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
