"""The slot's fixed port. It guards every path with the key, and holds requests while the engine is swapped."""

import asyncio
import secrets
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Self

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from dropgate import paths
from dropgate.engine.client.api import Endpoint
from dropgate.errors import InputError
from dropgate.runtime.values import KIB, MIB
from dropgate.serving.front import Front
from dropgate.serving.listener import IDLE_S, Listener, claim_files

HOLD_S = 600.0
DRAIN_S = 60.0
MOST_BODY_BYTES = 256 * MIB
PIECE_BYTES = 128 * KIB
"""A larger body waits on disk."""
ABOUT = "/dropgate"
NOT_FORWARDED = {"host", "authorization", "connection", "keep-alive", "content-length", "transfer-encoding", "expect"}


class Proxy:
    def __init__(
        self, address: str, port: int, key: str | None, drain_s: float = DRAIN_S, haproxy: str | None = None
    ) -> None:
        """With the program `haproxy`, that takes the port, and this listens behind it."""
        self._haproxy = haproxy
        self._front: Front | None = None
        self._address, self._port, self._key, self._drain_s = address, port, key, drain_s
        self._loop = asyncio.new_event_loop()
        self._open = asyncio.Event()
        self._engine = Endpoint("", "")
        self._about: Mapping[str, object] = {}
        self._spool = str(paths.cache())
        self._requests = 0
        self._in_flight: set[asyncio.Timeout] = set()
        self._heard = False

    def __enter__(self) -> Self:
        self.limits = claim_files()
        try:
            self._listener = Listener(self._address, self._port, self.limits.connections)
        except OSError as error:
            raise InputError(f"Cannot listen on {self._address}:{self._port}: {error.strerror}.") from None
        if self._haproxy:
            self._listener.close()
            self._listener, where = Listener("127.0.0.1", 0, self.limits.connections), (self._address, self._port)
            self._front = Front(self._haproxy, where, self._key, self._listener.port, self.limits, MOST_BODY_BYTES)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._call(self._start())
        return self

    def __exit__(self, *_: object) -> None:
        if self._front:
            self._front.stop()
        self._call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def hears_engine(self) -> bool:
        """Whether it has sent clients any part of a good answer since this was last asked."""
        heard, self._heard = self._heard, False
        return bool(self._front and self._front.hears_engine()) or heard

    def open(self, engine: Endpoint, about: Mapping[str, object]) -> None:
        self._engine, self._about = engine, about
        self._loop.call_soon_threadsafe(self._open.set)
        if self._front:
            self._front.open(engine)

    def drain(self) -> None:
        """Returns when the requests that have begun are answered or cut off. New ones wait for the next `open`."""
        deadline_s = time.monotonic() + self._drain_s
        if self._front:
            self._front.close()
        self._call(self._drain())
        if self._front:
            self._front.drain(deadline_s)

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type"),
        )
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        # A client that goes away must end its generation too.
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=1, keepalive_timeout=IDLE_S
        )
        await self._runner.setup()
        assert self._runner.server is not None
        self._accepting = asyncio.create_task(self._listener.accept(self._runner.server))

    async def _stop(self) -> None:
        self._accepting.cancel()
        await self._runner.cleanup()
        await self._session.close()

    async def _drain(self) -> None:
        self._open.clear()
        deadline = self._loop.time() + self._drain_s
        for request in self._in_flight:
            if request.when() is None:
                request.reschedule(deadline)
        while self._in_flight:
            await asyncio.sleep(0.05)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self._listener.heard_from(request)
        if request.path == "/health":
            return web.Response(status=200 if self._open.is_set() else 503)
        given = request.headers.get("Authorization", "").encode("utf-8", "replace")
        if self._key and not secrets.compare_digest(given, f"Bearer {self._key}".encode()):
            return _refusal(401, "The API key is missing or wrong.")
        if request.path == ABOUT:
            return web.json_response({**self._about, "ready": self._open.is_set()})
        if self._requests >= self.limits.requests:
            return _refusal(429, f"This server takes {self.limits.requests:,} requests at a time.")
        self._requests += 1
        try:
            with SpooledTemporaryFile(PIECE_BYTES, dir=self._spool) as body:
                if (refusal := await _read(request, body)) is None and (refusal := await self._wait()) is None:
                    return await self._forward(request, body)
                return refusal
        finally:
            self._requests -= 1

    async def _wait(self) -> web.Response | None:
        try:
            async with asyncio.timeout(HOLD_S):
                while not self._open.is_set():
                    await self._open.wait()
        except TimeoutError:
            return _refusal(503, "The model is not up yet.")
        return None

    async def _forward(self, request: web.Request, body: IO[bytes]) -> web.StreamResponse:
        # aiohttp has undone any compression, which vLLM would not.
        headers = {
            name: value for name, value in _forwarded(request.headers).items() if name.lower() != "content-encoding"
        }
        size = body.tell()
        headers |= {"Authorization": f"Bearer {self._engine.key}", "Content-Length": str(size)}
        url = f"{self._engine.url}{request.rel_url.raw_path_qs}"
        body.seek(0)
        data, response = body.read() if size <= PIECE_BYTES else _pieces(body), web.StreamResponse()
        cut_off = asyncio.timeout(None)
        try:
            async with cut_off:
                self._in_flight.add(cut_off)
                async with self._session.request(
                    request.method, url, headers=headers, data=data, allow_redirects=False
                ) as answer:
                    response = web.StreamResponse(status=answer.status, headers=_forwarded(answer.headers))
                    await response.prepare(request)
                    async for chunk in answer.content.iter_any():
                        self._heard |= answer.ok
                        await response.write(chunk)
        except (aiohttp.ClientError, OSError):
            if not response.prepared:
                return _refusal(503, "The engine is being restarted or replaced.")
            if request.transport:  # A clean end would pass half an answer off as a whole one.
                request.transport.abort()
        finally:
            self._in_flight.discard(cut_off)
        return response


async def _read(request: web.Request, body: IO[bytes]) -> web.Response | None:
    too_large = f"A request may have {MOST_BODY_BYTES // MIB} MiB."
    if (request.content_length or 0) > MOST_BODY_BYTES:
        return _refusal(413, too_large)
    try:
        async with asyncio.timeout(IDLE_S) as patience:
            async for piece in request.content.iter_any():
                if body.tell() + len(piece) > MOST_BODY_BYTES:
                    return _refusal(413, too_large)
                body.write(piece)
                patience.reschedule(asyncio.get_running_loop().time() + IDLE_S)
    except (web.RequestPayloadError, HttpProcessingError):
        return _refusal(400, "The body is cut short, or is not in its Content-Encoding.")
    except TimeoutError:
        return _refusal(408, f"Nothing of the body came for {IDLE_S} s.")
    except OSError as error:
        return _refusal(503, f"The body cannot be kept: {error.strerror}.")
    return None


async def _pieces(body: IO[bytes]) -> AsyncIterator[bytes]:
    with body:
        while piece := body.read(PIECE_BYTES):
            yield piece


def _forwarded(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in NOT_FORWARDED}


def _refusal(status: int, message: str) -> web.Response:
    retry = {"Retry-After": "1"} if status in (429, 503) else {}
    response = web.json_response({"error": {"message": message, "code": status}}, status=status, headers=retry)
    response.force_close()
    return response
