"""Package indexes on loopback: `/default` for pip's own source, and `/whl/LABEL` for PyTorch's."""

import hashlib
import http.server
import threading
import urllib.parse


class Index(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.wheels = {}
        self.releases = {}
        self.requests = []
        self.dropped = set()  # packages whose downloads stop halfway
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, *wheels, at="default"):
        self.wheels |= {(at, item.filename): item for item in wheels}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        *place, name, filename = urllib.parse.unquote(self.path).lstrip("/").split("/")
        if place == ["releases"]:  # flash-attn's, by their file names alone
            content = self.server.releases.get(filename)
            return self._send(content, "application/zip") if content else self.send_error(404)
        found = [
            w
            for (at, _), w in self.server.wheels.items()
            if at == "/".join(place) and w.name == name
        ]
        if not found:
            self.send_error(404)
        elif filename:
            content = next(item.content for item in found if item.filename == filename)
            self._send(content, "application/octet-stream", cut=name in self.server.dropped)
        else:
            digests = {w.filename: hashlib.sha256(w.content).hexdigest() for w in found}
            links = (
                f'<a href="{urllib.parse.quote(f)}#sha256={d}">x</a>' for f, d in digests.items()
            )
            self._send("".join(links).encode(), "text/html")
        return None

    def _send(self, content, kind, cut=False):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if cut else content)

    def log_message(self, *_):
        pass
