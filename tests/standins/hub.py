"""The Hugging Face Hub on loopback: models and datasets to read, and a record of every request."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse
from pathlib import Path

_INFO = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/revision/([^/]+))?")
_TREE = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)/tree/([^/]+)(?:/(.*))?")
_FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = home / "hub"
        # For a child process. The `hub` fixture sets them.
        self.variables = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_DISABLE_XET": "1",
        }
        self.requests = []  # (method, path)
        self.repositories = {}  # (kind, name) to {revision: (commit, files)}
        self.refusals = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add_dataset(self, name, files, revision="main"):
        """Each file is bytes, text or a list of rows. Returns the commit."""
        return self._add("dataset", name, files, revision)

    def add_model(self, name, files, revision="main"):
        if isinstance(files, Path):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        return self._add("model", name, files, revision)

    def refuse(self, name, status, code="", message=""):
        """As with a gated repository, the list of its files stays public."""
        self.refusals[name] = (status, code, message)

    def close(self):
        self.shutdown()
        self.server_close()

    def _add(self, kind, name, files, revision):
        files = {path: _as_bytes(content) for path, content in files.items()}
        commit = hashlib.sha1(repr([(path, _etag(c)) for path, c in files.items()]).encode())
        version = (commit.hexdigest(), files)
        self.repositories.setdefault((kind, name), {}).update(
            {revision: version, version[0]: version}
        )
        return version[0]


def _as_bytes(content):
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    return content.encode() if isinstance(content, str) else content


def _etag(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, urllib.parse.unquote(path)))
        match = _INFO.fullmatch(path) or _TREE.fullmatch(path) or _FILE.fullmatch(path)
        if not match:
            return self._refuse(404)
        kind, name, revision, *file = (urllib.parse.unquote(part or "") for part in match.groups())
        versions = self.server.repositories.get((kind or "model", name))
        if name in self.server.refusals and (match.re is _FILE or not versions):
            return self._refuse(*self.server.refusals[name])
        if not versions:
            return self._refuse(404, "RepoNotFound")
        if (revision or "main") not in versions:
            return self._refuse(404, "RevisionNotFound")
        commit, files = versions[revision or "main"]
        if match.re is _INFO:
            siblings = [{"rfilename": path, "size": len(data)} for path, data in files.items()]
            return self._send(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}))
        if match.re is _TREE:
            return self._send_tree(files, *file)
        return self._send_file(commit, files.get(*file))

    do_HEAD = do_GET

    def do_POST(self):
        self.server.requests.append((self.command, self.path))
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._refuse(403, message="This Hub is read-only")

    do_PUT = do_PATCH = do_DELETE = do_POST

    def _send_tree(self, files, folder):
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": _etag(data)}
            for path, data in files.items()
            if not folder or path.startswith(f"{folder}/")
        ]
        return (
            self._send(200, json.dumps(entries)) if entries else self._refuse(404, "EntryNotFound")
        )

    def _send_file(self, commit, content):
        headers = {"X-Repo-Commit": commit}
        if content is None:
            return self._send(404, "", headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{_etag(content)}"'
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[int(asked[1]) : int(asked[2]) + 1], headers)
        return self._send(200, content, headers)

    def _refuse(self, status, code="", message=""):
        self._send(status, "", {"X-Error-Code": code, "X-Error-Message": message})

    def _send(self, status, content, headers=None):
        content = _as_bytes(content)
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
