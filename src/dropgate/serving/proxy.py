"""The slot's fixed port. It guards every path with the key, and holds requests while the engine is swapped."""

import asyncio
import secrets
import threading
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any, Self

import aiohttp
from aiohttp import web

from dropgate.engine.client import Endpoint
from dropgate.errors import InputError
from dropgate.values import MIB

HOLD_S = 600.0
DRAIN_S = 600.0
ABOUT = "/dropgate"
NOT_FORWARDED = {"host", "authorization", "connection", "keep-alive", "content-length", "transfer-encoding", "expect"}


class Proxy:
    def __init__(self, address: str, port: int, key: str | None) -> None:
        self._address, self._port, self._key = address, port, key
        self._loop = asyncio.new_event_loop()
        self._open = asyncio.Event()
        self._engine = Endpoint("", "")
        self._about: Mapping[str, object] = {}
        self._in_flight = 0

    def __enter__(self) -> Self:
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        try:
            self._call(self._start())
        except OSError as error:
            self.__exit__()
            raise InputError(f"Cannot listen on {self._address}:{self._port}: {error.strerror}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._call(self._runner.cleanup())
        self._call(self._session.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def open(self, engine: Endpoint, about: Mapping[str, object]) -> None:
        self._engine, self._about = engine, about
        self._loop.call_soon_threadsafe(self._open.set)

    def drain(self) -> None:
        """Returns when the requests that have begun are answered. New ones wait for the next `open`."""
        self._call(self._drain())

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self) -> None:
        connector, forever = aiohttp.TCPConnector(limit=0, keepalive_timeout=3), aiohttp.ClientTimeout(total=None)
        self._session = aiohttp.ClientSession(connector=connector, timeout=forever, auto_decompress=False)
        app = web.Application(client_max_size=256 * MIB)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # A client that goes away must end its generation too.
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._address, self._port, backlog=2048).start()

    async def _drain(self) -> None:
        self._open.clear()
        deadline = self._loop.time() + DRAIN_S
        while self._in_flight and self._loop.time() < deadline:
            await asyncio.sleep(0.05)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if request.path == "/health":
            return web.Response(status=200 if self._open.is_set() else 503)
        given = request.headers.get("Authorization", "").encode("utf-8", "replace")
        if self._key and not secrets.compare_digest(given, f"Bearer {self._key}".encode()):
            return _refusal(401, "The API key is missing or wrong.")
        if request.path == ABOUT:
            return web.json_response({**self._about, "ready": self._open.is_set()})
        body = await request.read()
        try:
            async with asyncio.timeout(HOLD_S):
                while not self._open.is_set():
                    await self._open.wait()
        except TimeoutError:
            return _refusal(503, "The model is not up yet.")
        self._in_flight += 1
        try:
            return await self._forward(request, body)
        finally:
            self._in_flight -= 1

    async def _forward(self, request: web.Request, body: bytes) -> web.StreamResponse:
        headers = _forwarded(request.headers) | {"Authorization": f"Bearer {self._engine.key}"}
        url = f"{self._engine.url}{request.rel_url.raw_path_qs}"
        try:
            answer = await self._session.request(request.method, url, headers=headers, data=body, allow_redirects=False)
        except aiohttp.ClientError:
            return _refusal(503, "The engine is being restarted.")
        async with answer:
            response = web.StreamResponse(status=answer.status, headers=_forwarded(answer.headers))
            with suppress(ConnectionResetError):
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
        return response


def _forwarded(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in NOT_FORWARDED}


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
