"""The Hub as a contained command sees it: reads pass through, and writes are answered here.

It is also the command's HTTP proxy, where it refuses every request and notes the host.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import threading
import urllib.request
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from gpuready.workers.messages.observer import NO_TOKEN

MOST_DOWNLOAD = 2**30
_TIMEOUT, _MOST_REDIRECTS = 20, 10
_UNREACHABLE = 523  # clients turn to their cache on any error, and do not retry after this one
_COMMIT = "0" * 40
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|gguf|h5|msgpack|onnx(_data)?|ot|tflite)")
_API = re.compile(r"/api/(?P<kind>\w+)s/(?P<repo>[^/]+/[^/]+)/?(?P<action>[^/]*).*")
_FILE = re.compile(r"/(?:(?P<kind>dataset|space)s/)?(?P<repo>.+?)/(?P<action>resolve)/[^/]+/(.+)")
_PASSED_ON = re.compile(r"content-(type|range|encoding)|etag|link|x-(repo|linked|error)-.*")
_OPTIONAL_HOST = "datasets-server."  # `datasets` asks it, and does without


class _NoRedirects(urllib.request.HTTPErrorProcessor):
    def http_response(self, request: Any, response: Any) -> Any:
        return response

    https_response = http_response


class LocalHub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        from huggingface_hub import constants, get_token

        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.endpoint, self.token = constants.ENDPOINT.rstrip("/"), get_token()
        self.is_reachable = not constants.HF_HUB_OFFLINE
        # Random, so that no other user of this machine can read with the token through us.
        self.placeholder = f"hf_{secrets.token_hex(17)}"
        self.fetch = urllib.request.build_opener(_NoRedirects).open
        self.sends: list[str] = []
        self.refused: list[str] = []
        self.pushed: dict[tuple[str, str], set[str]] = {}  # files, by kind and name of repository
        self.downloaded, self.lock = 0, threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def note(self, notes: list[str], text: str) -> None:
        with self.lock:
            if text not in notes:
                notes.append(text)

    def may_download(self, size: int) -> bool:
        with self.lock:
            if fits := self.downloaded + size <= MOST_DOWNLOAD:
                self.downloaded += size
        return fits


class _Handler(BaseHTTPRequestHandler):
    server: LocalHub

    def do_GET(self) -> None:
        with contextlib.suppress(OSError, HTTPException):  # either side may hang up
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.route = route = unquote(self.path.partition("?")[0])
            found = _API.fullmatch(route) or _FILE.fullmatch(route)
            self.repo = (found["kind"] or "model", found["repo"]) if found else ("", "")
            self.action = found["action"] if found else ""
            self.file = found[4] if found and found.re is _FILE else ""
            if not route.startswith("/"):
                self._refuse_host(urlsplit(route if "//" in route else f"//{route}").hostname)
            elif route == "/api/validate-yaml":
                self._send(200, {})
            elif self.action in ("xet-write-token", "jwt"):  # reads that hand out a right to write
                self._refuse("a rehearsal is given no token that can write")
            elif route != "/api/whoami-v2" and (
                self.command in ("GET", "HEAD") or self.action == "paths-info"
            ):
                self._read()
            elif "Authorization" not in self.headers:
                self._send(401, {"error": "Invalid username or password."})
            else:
                self._write()

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = do_GET

    def _read(self) -> None:
        hub, (kind, name) = self.server, self.repo
        if self.file in hub.pushed.get(self.repo, ()):
            hub.note(hub.refused, f"{name}/{self.file} was not really pushed, so it cannot be read")
        if self.command == "GET" and kind == "model" and _WEIGHTS.fullmatch(self.file):
            return self._refuse(f"a rehearsal downloads no weights, such as {name}/{self.file}")
        reply, headers = self._ask(self.command, self.path, self.body or None)
        with reply or contextlib.nullcontext():
            if self.repo in hub.pushed and (not reply or reply.status >= 400):
                return self._read_empty_repository()
            if not reply:
                return self._refuse(f"the Hub at {hub.endpoint} cannot be reached", _UNREACHABLE)
            size = headers.get("x-linked-size") if reply.status // 100 == 3 else None
            status, size = 200 if size else reply.status, size or reply.headers["Content-Length"]
            too_much = f"a rehearsal downloads at most 1 GiB, and {name}/{self.file} is past that"
            if self.command == "GET" and self.file and not hub.may_download(int(size or 0)):
                return self._refuse(too_much)
            self._start(status, headers | ({"content-length": size} if size else {}))
            while chunk := reply.read(2**16):
                if not size and self.file and not hub.may_download(len(chunk)):
                    hub.note(hub.refused, too_much)
                    break
                self.wfile.write(chunk)
        return None

    def _ask(self, method: str, path: str, body: bytes | None) -> tuple[Any, dict[str, str]]:
        """The real Hub's reply, or None. The headers include those of its redirects."""
        hub, kept = self.server, dict[str, str]()
        names = ("Authorization", "Range", "Content-Type", "User-Agent")
        headers = {name: self.headers[name] for name in names if name in self.headers}
        if headers.get("Authorization", "").endswith((hub.placeholder, NO_TOKEN)):
            del headers["Authorization"]
            headers |= {"Authorization": f"Bearer {hub.token}"} if hub.token else {}
        url = hub.endpoint + path
        for _ in range(_MOST_REDIRECTS if hub.is_reachable else 0):
            if urlsplit(url)[:2] != urlsplit(hub.endpoint)[:2]:
                headers.pop("Authorization", None)
            request = urllib.request.Request(url, body, headers, method=method)
            try:
                reply = hub.fetch(request, timeout=_TIMEOUT)
            except (OSError, HTTPException) as error:
                if isinstance(getattr(error, "reason", error), TimeoutError):
                    hub.is_reachable = False  # or every later request would wait as long
                break
            for name, value in reply.headers.items():
                if _PASSED_ON.fullmatch(name.lower()):
                    kept[name.lower()] = value.replace(hub.endpoint, hub.url)
            is_described = method == "HEAD" and "x-linked-size" in kept
            if reply.status // 100 != 3 or is_described or not reply.headers["Location"]:
                return reply, kept
            reply.close()
            url = urljoin(url, reply.headers["Location"])
        return None, kept

    def _ask_about(self, path: str) -> tuple[int, bytes]:
        if not (reply := self._ask("GET", path, None)[0]):
            return _UNREACHABLE, b""
        with reply:
            return reply.status, reply.read()

    def _read_empty_repository(self) -> None:
        if self.action in ("", "revision"):
            self._send(200, {"id": self.repo[1], "sha": _COMMIT, "siblings": []})
        elif self.action in ("paths-info", "commits") or re.search("/tree/[^/]+/?$", self.route):
            self._send(200, [])
        elif self.action == "refs":
            self._send(200, {"branches": [], "converts": [], "tags": []})
        else:
            self._send(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": _COMMIT})

    def _write(self) -> None:
        hub, (kind, name) = self.server, self.repo
        answer: dict[str, Any] = {}
        if self.route == "/api/whoami-v2":
            token = {"displayName": "rehearsal", "role": "write"}
            answer = {"name": self._user(), "orgs": [], "auth": {"accessToken": token}}
        elif self.route == "/api/repos/create":
            asked = json.loads(self.body)
            kind = asked.get("type") or "model"
            name = f"{asked.get('organization') or self._user()}/{asked['name']}"
            hub.pushed.setdefault((kind, name), set())
            hub.note(hub.sends, f"create {_title(kind, name)}")
            answer = {"url": f"{hub.url}/{_title(kind, name)}"}
        elif self.action == "preupload":
            is_new = self.repo not in hub.pushed
            if is_new and self._ask_about(f"/api/{kind}s/{name}")[0] == 404:
                return self._send(404, {}, {"X-Error-Code": "RepoNotFound"})
            paths = [file["path"] for file in json.loads(self.body)["files"]]
            hub.pushed.setdefault(self.repo, set()).update(paths)
            files = [{"path": path, "uploadMode": "lfs", "shouldIgnore": False} for path in paths]
            answer = {"files": files}
        elif self.route.endswith("/info/lfs/objects/batch"):
            answer = {"objects": json.loads(self.body)["objects"]}  # no action: we "have" them all
        elif self.action == "commit":
            hub.note(hub.sends, f"push to {_title(kind, name)}")
            page = f"{hub.url}/{_title(kind, name)}"
            answer = {"commitUrl": f"{page}/commit/{_COMMIT}", "commitOid": _COMMIT}
            answer["pullRequestUrl"] = f"{page}/discussions/1"
        else:
            hub.note(hub.sends, f"{self.command} {self.route} on the Hub")
        return self._send(200, answer)

    def _user(self) -> str:
        status, body = self._ask_about("/api/whoami-v2")
        with contextlib.suppress(ValueError, KeyError):  # a mirror may answer with a page
            return str(json.loads(body)["name"]) if status == 200 else "user"
        return "user"

    def _refuse_host(self, host: str | None) -> None:
        if host and host.startswith(_OPTIONAL_HOST):
            self._send(403, {})
        else:
            self.server.note(self.server.sends, f"connect to {host}")
            self._refuse(f"a rehearsal reaches only the Hub, and not {host}")

    def _refuse(self, reason: str, status: int = 403) -> None:
        self.server.note(self.server.refused, reason)
        self._send(status, {"error": reason}, {"X-Error-Message": ascii(reason)[1:-1]})

    def _send(self, status: int, answer: object, headers: dict[str, str] | None = None) -> None:
        body = json.dumps(answer).encode()
        described = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        self._start(status, described | (headers or {}))
        if self.command != "HEAD":
            self.wfile.write(body)

    def _start(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def _title(kind: str, name: str) -> str:
    return name if kind == "model" else f"{kind}s/{name}"
