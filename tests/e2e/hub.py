"""A stand-in for the Hugging Face hub, with faults on demand."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from cluster import HOST

REPOSITORY = "owner/model"


class Hub(ThreadingHTTPServer):
    """Like the real one, it redirects downloads to another origin, which must not be sent the token."""

    def __init__(self, home: Path) -> None:
        super().__init__((HOST, 0), _Handler)
        self.storage = ThreadingHTTPServer((HOST, 0), _Handler)
        self.hub = self.storage.hub = self  # type: ignore[attr-defined]
        self.files: dict[str, bytes] = {}
        self.token = ""
        self.faults: list[str] = []  # one for each download to come: cut, flip, 403, 503, or whole (ignores Range)
        self.downloads: list[tuple[str, int]] = []  # path and first byte
        self.env = {
            "HF_ENDPOINT": f"http://{HOST}:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": "",
            "HF_TOKEN": "",
        }
        for server in (self, self.storage):
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self) -> None:
        for server in (self, self.storage):
            server.shutdown()
            server.server_close()

    def listing(self) -> list[dict[str, Any]]:
        return [
            {"type": "file", "path": path, "size": len(data), "oid": _git_digest(data)}
            | ({} if path.endswith(".json") else {"lfs": {"oid": hashlib.sha256(data).hexdigest()}})
            for path, data in self.files.items()
        ]

    def commit(self) -> str:
        return _git_digest(json.dumps(self.listing()).encode())


def _git_digest(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def answer(self, status: int, body: bytes = b"", length: int = 0, location: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        hub: Hub = self.server.hub  # type: ignore[attr-defined]
        files = f"/{REPOSITORY}/resolve/{hub.commit()}/"
        if self.server is hub.storage:
            self.send_file(hub, unquote(self.path[1:]))
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401, b'{"error": "Invalid credentials"}')
        elif self.path == f"/api/models/{REPOSITORY}/revision/main":
            self.answer(200, json.dumps({"sha": hub.commit()}).encode())
        elif self.path == f"/api/models/{REPOSITORY}/tree/{hub.commit()}?recursive=true":
            self.answer(200, json.dumps(hub.listing()).encode())
        elif self.path.startswith(files):
            self.answer(302, location=f"http://localhost:{hub.storage.server_port}/{self.path.removeprefix(files)}")
        else:
            self.answer(404, b'{"error": "Repository not found"}')

    def send_file(self, hub: Hub, path: str) -> None:
        fault = hub.faults.pop(0) if hub.faults else ""
        first = 0 if fault == "whole" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.downloads.append((path, first))
        data, status = hub.files[path][first:], 206 if first else 200
        if "Authorization" in self.headers:
            self.answer(400, b"the token has leaked")
        elif fault.isdigit():
            self.answer(int(fault))
        elif fault == "cut":
            self.answer(status, data[: len(data) // 2], len(data))
        else:
            self.answer(status, bytes([data[0] ^ 1]) + data[1:] if fault == "flip" else data)
