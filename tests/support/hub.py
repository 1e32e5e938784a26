"""A hub on loopback for the real client to talk to, with faults on demand."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from huggingface_hub import constants

COMMIT = "c0ffee" + "0" * 34
OWN_CACHE = "hub-cache"


def _sha256(path):
    return hashlib.sha256(path.read_bytes() if path.stat().st_size < 2**28 else path.name.encode()).hexdigest()


def use_own_cache(patch, folder):
    """For this process, and for commands that it starts."""
    patch.setenv("HF_HUB_CACHE", str(folder / OWN_CACHE))
    patch.setattr(constants, "HF_HUB_CACHE", str(folder / OWN_CACHE))


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.info, self.extra_entries = {}, {}, []
        self.commits, self.heads = {}, {}
        self.sent = Counter()
        self.statuses = []
        """Answered, one each, to the next requests."""
        self.weight_faults = []
        """`half` or `flip`, one each, for the next downloads of weights."""
        self.locked = set()
        self.after_a_branch_is_listed = None
        """With it, commits cannot be looked up, as on some mirrors."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, age_s=86400, **info):
        """As a new commit, which is returned."""
        commit = f"{len(self.commits):040x}" if name in self.repos else COMMIT
        self.commits[name, commit], self.heads[name] = folder, (commit, datetime.now(UTC) - timedelta(seconds=age_s))
        self.repos[name], self.info[name] = folder, info
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.statuses:
            return self._json({"error": "injected"}, hub.statuses.pop(0))
        if path == "/api/models":
            return self._listing()
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not match or match[1] not in hub.repos:
            return self._json({"error": "Repository not found"}, 404, "RepoNotFound")
        repo, verb, revision, name = match.groups()
        self.commit = hub.heads[repo][0] if revision in (None, "main") else revision
        if (folder := hub.commits.get((repo, self.commit))) is None:
            return self._json({"error": "Invalid rev id"}, 404, "RevisionNotFound")
        if hub.after_a_branch_is_listed and verb in ("tree", "revision") and revision != "main":
            return self._respond(404, {"Content-Length": 0}, b"")
        if verb == "tree":
            if hub.after_a_branch_is_listed:
                hub.after_a_branch_is_listed()
            return self._json(
                [_entry(folder, file) for file in folder.rglob("*") if file.is_file()] + hub.extra_entries
            )
        if verb != "resolve":
            return self._json({"id": repo, "sha": self.commit, **hub.info[repo]})
        if repo in hub.locked:
            return self._json({"error": "Access is restricted"}, 403, "GatedRepo")
        return self._file(folder / name)

    def _listing(self):
        """Two repos a page."""
        query = dict(parse_qsl(urlsplit(self.path).query))
        author, start = query["author"], int(query.get("cursor", 0))
        rows = [
            {"id": repo, "sha": commit, "lastModified": changed.strftime("%Y-%m-%dT%H:%M:%S.000Z")}
            for repo, (commit, changed) in self.server.heads.items()
            if repo.startswith(f"{author}/")
        ]
        data = json.dumps(rows[start : start + 2]).encode()
        more = {"Link": f'<{self.server.url}/api/models?author={author}&cursor={start + 2}>; rel="next"'}
        self._respond(200, {"Content-Length": len(data), **(more if rows[start + 2 :] else {})}, data)

    def _json(self, body, status=200, code=None):
        data = json.dumps(body).encode()
        self._respond(status, {"Content-Length": len(data), **({"X-Error-Code": code} if code else {})}, data)

    def _file(self, path):
        hub, size = self.server, path.stat().st_size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), int(wanted[2] or size - 1)) if wanted else (0, size - 1)
        headers = {"ETag": f'"{_sha256(path)}"', "X-Repo-Commit": self.commit, "Content-Length": end - start + 1}
        headers |= {"Content-Range": f"bytes {start}-{end}/{size}"} if wanted else {}
        data = b""
        if self.command == "GET":
            with path.open("rb") as file:
                file.seek(start)
                data = file.read(min(end - start + 1, 2**26))
            if path.suffix == ".safetensors" and not (wanted and wanted[2]) and hub.weight_faults:
                fault = hub.weight_faults.pop(0)
                data = data[: len(data) // 2] if fault == "half" else data[:-1] + bytes([data[-1] ^ 1])
        hub.sent[path.name] += len(data)
        self._respond(206 if wanted else 200, headers, data)

    def _respond(self, status, headers, data):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(data if self.command == "GET" else b"")


def _entry(folder, file):
    size = file.stat().st_size
    entry = {"type": "file", "path": file.relative_to(folder).as_posix(), "size": size, "oid": _sha256(file)[:40]}
    if file.suffix == ".safetensors":
        entry["lfs"] = {"oid": _sha256(file), "size": size, "pointerSize": 130}
    return entry
