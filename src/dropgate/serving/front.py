"""HAProxy on the slot's port. It takes the usual request straight to the engine, at less cost than Python's, and hands
all others to the proxy behind it: those without the key, compressed or of unknown length, and all during a swap."""

import csv
import hashlib
import os
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from dropgate.engine.client.api import RESOURCE_ERRNOS, Endpoint
from dropgate.errors import InfrastructureError
from dropgate.runtime import progress
from dropgate.runtime.processes import Child, child_environment
from dropgate.serving.listener import IDLE_S, Limits

SERVER = "engine/vllm"
START_S = 10
CONFIG = """\
global
  maxconn {connections}
  nbthread 1
  noreuseport
  stats socket {folder}/socket mode 600 level admin
defaults
  mode http
  option http-no-delay
  http-reuse always
  option abortonclose
  option contstats
  retries 0
  timeout connect 30s
  timeout client 10m
  timeout server 24d
  timeout http-request {idle_s}s
  timeout http-keep-alive {idle_s}s
  http-error status 502 {gone}
  http-error status 503 {gone}
frontend slot
  bind {address}:{port}
  backlog 8192
  acl keyed {keyed}
  acl call path_beg /v1/
  acl sized req.hdr_val(content-length) le {most_bytes}
  acl packed req.hdr(content-encoding) -m found
  acl ready nbsrv(engine) gt 0
  http-request return status 429 {full} hdr Retry-After 1 if keyed call {{ be_conn(engine) ge {requests} }}
  http-after-response set-header Connection close if {{ status ge 429 }}
  use_backend engine if keyed call sized !packed ready
  default_backend proxy
backend engine
  http-request set-header Authorization "Bearer %[str(key),map({folder}/key)]"
  server vllm 127.0.0.1:1 disabled
backend proxy
  server dropgate 127.0.0.1:{behind}
"""


def find_haproxy() -> str | None:
    return shutil.which("haproxy", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))


class Front:
    def __init__(
        self, program: str, where: tuple[str, int], key: str | None, behind: int, limits: Limits, most_bytes: int
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="dropgate-")
        self._folder = Path(self._scratch.name)
        self._command = [program, "-db", "-f", str(self._folder / "config")]
        self._engine: Endpoint | None = None
        self._counts = (0, 0)
        # By its hash, which needs no quoting, and whose comparison's time gives nothing away.
        digest = hashlib.sha256(f"Bearer {key}".encode()).hexdigest().upper()
        self._config = CONFIG.format(
            folder=self._folder,
            address=where[0],
            port=where[1],
            behind=behind,
            keyed=f"req.fhdr(authorization),sha2,hex -m str {digest}" if key else "always_true",
            connections=limits.requests + 24,
            requests=limits.requests,
            most_bytes=most_bytes,
            idle_s=IDLE_S,
            gone=_reply(503, "The engine is being restarted or replaced."),
            full=_reply(429, f"This server takes {limits.requests:,} requests at a time."),
        )
        self._start()

    def stop(self) -> None:
        self._child.stop()
        self._scratch.cleanup()

    def open(self, engine: Endpoint) -> None:
        self._engine, port = engine, engine.url.rpartition(":")[2]
        self._tell(f"set map {self._folder}/key key {engine.key}; set server {SERVER} addr 127.0.0.1 port {port}")
        self._tell(f"enable server {SERVER}")

    def close(self) -> None:
        """To new requests, which then wait behind it."""
        self._engine = None
        self._tell(f"disable server {SERVER}")

    def drain(self, deadline_s: float) -> None:
        while self._figures()["scur"] and time.monotonic() < deadline_s:
            time.sleep(0.05)
        self._tell(f"shutdown sessions server {SERVER}")

    def hears_engine(self) -> bool:
        """Whether answers have passed since this was last asked, and none was an error."""
        try:
            figures = self._figures()
        except (OSError, InfrastructureError) as error:  # The engine must not be stopped for it.
            progress.say(f"HAProxy cannot be asked: {error}")
            return False
        (sent, errors), self._counts = (
            self._counts,
            (figures["bout"], figures["econ"] + figures["eresp"] + figures["hrsp_5xx"]),
        )
        return self._counts[0] > sent and self._counts[1] == errors

    def _figures(self) -> dict[str, int]:
        row = next(csv.DictReader(self._tell("show stat engine 4 -1").splitlines()))
        return {name: int(row[name] or 0) for name in ("scur", "bout", "econ", "eresp", "hrsp_5xx")}

    def _tell(self, commands: str) -> str:
        """One that has died is started again, as it was."""
        try:
            return self._exchange(commands)
        except OSError as error:
            if error.errno in RESOURCE_ERRNOS:
                raise
            progress.say(f"HAProxy does not answer ({error}); starting it again.")
        self._child.stop()
        self._start()
        if self._engine:
            self.open(self._engine)
        return self._exchange(commands)

    def _exchange(self, commands: str) -> str:
        with socket.socket(socket.AF_UNIX) as control:
            control.settimeout(30)
            control.connect(str(self._folder / "socket"))
            control.sendall(f"{commands}\n".encode())
            with control.makefile(encoding="utf-8") as answer:
                if text := answer.read():
                    return text
        raise ConnectionResetError("it hung up")

    def _start(self) -> None:
        self._folder.mkdir(0o700, exist_ok=True)  # A host may clear old temporary files.
        (self._folder / "config").write_text(self._config, encoding="utf-8")
        (self._folder / "key").write_text("key none\n")
        self._child = Child(self._command, env=child_environment(), log=self._folder / "log")
        deadline = time.monotonic() + START_S
        while self._child.status is None and time.monotonic() < deadline:
            with suppress(OSError):
                self._exchange("show info")
                return
            time.sleep(0.05)
        self._child.stop()
        raise InfrastructureError(f"HAProxy did not start: {self._child.output()[-400:]}", "Or pass --no-haproxy.")


def _reply(status: int, message: str) -> str:
    return f"""content-type application/json string '{{"error": {{"message": "{message}", "code": {status}}}}}'"""
