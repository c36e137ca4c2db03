"""A stand-in for the Hugging Face Hub on loopback, which serves one repository to the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

REPOSITORY = "org/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.files, self.downloaded = {}, {}, []

    def publish(self, folder, revision="main"):
        commit = hashlib.sha1(revision.encode()).hexdigest()
        self.commits |= {revision: commit, commit: commit}
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        self.files[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.005], daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models").removeprefix(f"/{REPOSITORY}")
        route, revision, name = map(unquote, [*path.split("/", 3)[1:], "", "", ""][:3])
        if route not in ("", "revision", "tree", "resolve"):
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (commit := self.server.commits.get(revision or "main")):
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.files[commit]
        if route == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            return self._reply(200, json.dumps(listing).encode())
        if route != "resolve":
            return self._reply(200, json.dumps({"id": REPOSITORY, "sha": commit}).encode())
        if name not in files:
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloaded.append(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self._reply(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
