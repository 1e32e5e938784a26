"""`serve`'s proxy, under load and abuse, with a stand-in for the engine."""

import asyncio
import gzip
import hashlib
import os
import resource
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import psutil
import pytest

from dropgate.engine.client.api import Endpoint, is_healthy
from dropgate.runtime.processes import free_port
from dropgate.runtime.values import MIB
from dropgate.serving import front as fronting
from dropgate.serving import listener
from dropgate.serving import proxy as proxying
from dropgate.serving.front import find_haproxy
from dropgate.serving.proxy import Proxy
from tests.support.command import wait_for
from tests.support.proxied import listening

KEY = "a key, with 'odd' $signs"
ENDLESS = {"max_tokens": 10**6, "first_s": 0, "gap_s": 1}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with listening(tmp_path_factory.mktemp("engine"), "upstream") as (url, _):
        yield url


@pytest.fixture(params=["python", "haproxy"])
def front(request):
    if request.param == "haproxy" and not find_haproxy():
        pytest.skip("HAProxy is not installed")
    return find_haproxy() if request.param == "haproxy" else ""


@pytest.fixture
def proxy(engine, front, monkeypatch):
    monkeypatch.setattr(proxying, "MOST_BODY_BYTES", 4 * MIB)
    for module in (listener, fronting):
        monkeypatch.setattr(module, "IDLE_S", 3)
    with Proxy("127.0.0.1", port := free_port(), KEY, drain_s=0.5, haproxy=front) as proxy:
        proxy.open(Endpoint(engine, "key"), {})
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as proxy.client:
            proxy.client.headers["Authorization"] = f"Bearer {KEY}"
            yield proxy


async def streams_at_once(url, clients):
    """Each stays open until all have been answered."""

    async def first_event(session):
        response = await session.post("/v1/completions", json=ENDLESS)
        assert await (response.content.readline() if response.ok else response.read())
        return response

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        responses = await asyncio.gather(*(first_event(session) for _ in range(clients)))
        assert (await session.get("/health")).status == 200
        return Counter(response.status for response in responses)


@pytest.mark.parametrize(
    ("hard_limit", "clients", "answers"), [(4096, 2100, {200: 2000, 429: 100}), (1024, 700, {200: 464, 429: 236})]
)
def test_it_holds_streams_to_its_limit_and_refuses_the_rest(engine, front, tmp_path, hard_limit, clients, answers):
    listener.claim_files()
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096:
        pytest.skip("this machine allows too few open files")
    with listening(tmp_path, "proxied", engine, "key", hard_limit, front) as (url, _):
        assert asyncio.run(streams_at_once(url, clients)) == answers
    assert not (tmp_path / "proxied.log").read_text()


def test_our_own_want_of_files_says_nothing_of_the_engine():
    nobody, limits = Endpoint(f"http://127.0.0.1:{free_port()}", ""), resource.getrlimit(resource.RLIMIT_NOFILE)
    assert is_healthy(nobody) is False
    resource.setrlimit(resource.RLIMIT_NOFILE, (1, limits[1]))
    try:
        healthy = is_healthy(nobody)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert healthy is None


@pytest.mark.parametrize("size", [0, 100, 3 * MIB])
@pytest.mark.parametrize("sent", ["plain", "gzip", "chunked"])
def test_a_body_reaches_the_engine_whole_and_plain(proxy, size, sent):
    body = os.urandom(size)
    content = {"plain": body, "gzip": gzip.compress(body), "chunked": iter([body])}[sent]
    headers = {"Content-Type": "application/json"} | ({"Content-Encoding": "gzip"} if sent == "gzip" else {})
    seen = proxy.client.post("/v1/echo", content=content, headers=headers).json()
    assert seen["sha256"] == hashlib.sha256(body).hexdigest()
    named = ("Content-Encoding", "Content-Length", "Content-Type", "Authorization")
    assert [seen["headers"].get(name) for name in named] == [None, str(size), "application/json", "Bearer key"]


@pytest.mark.parametrize(
    ("content", "encoding", "status"),
    [(bytes(4 * MIB + 1), "identity", 413), (gzip.compress(bytes(50 * MIB)), "gzip", 413), (b"not gzip", "gzip", 400)],
    ids=["large", "large once unpacked", "not as it says"],
)
def test_a_body_that_is_too_large_or_broken_is_refused(proxy, content, encoding, status):
    assert proxy.client.post("/v1/echo", content=content, headers={"Content-Encoding": encoding}).status_code == status


def test_a_swap_cuts_off_a_request_that_never_ends_and_holds_the_next(proxy, engine):
    with proxy.client.stream("POST", "/v1/completions", json=ENDLESS) as endless, ThreadPoolExecutor() as pool:
        events = endless.iter_lines()
        assert next(events).startswith("data: ")
        proxy.drain()
        with pytest.raises(httpx.TransportError):
            list(events)
        held = pool.submit(proxy.client.post, "/v1/echo")
        assert proxy.client.get("/health").status_code == 503
        proxy.open(Endpoint(engine, "next"), {})
        assert held.result().json()["headers"]["Authorization"] == "Bearer next"


def test_half_an_answer_is_not_passed_off_as_a_whole_one(proxy):
    with pytest.raises(httpx.TransportError):
        proxy.client.post("/v1/completions", json={"max_tokens": 3, "dies": True})
    proxy.open(Endpoint(f"http://127.0.0.1:{free_port()}", "key"), {})
    assert proxy.client.post("/v1/echo").status_code == 503


def test_a_connection_that_says_nothing_is_closed(proxy):
    with socket.create_connection(("127.0.0.1", proxy.client.base_url.port), timeout=30) as silent:
        assert silent.makefile("rb").read()[:12] in (b"", b"HTTP/1.1 408")
    assert proxy.client.post("/v1/completions", json={"max_tokens": 2, "gap_s": 4}).text.endswith("[DONE]\n\n")


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer key", f"Bearer {KEY}x", f"Bearer {KEY.upper()}"])
def test_nothing_reaches_the_engine_without_the_key(proxy, given):
    assert proxy.client.post("/v1/echo", content=b"a", headers={"Authorization": given}).status_code == 401


def test_an_engine_is_heard_only_while_it_answers(proxy):
    with proxy.client.stream("POST", "/v1/completions", json=ENDLESS | {"gap_s": 0.05}) as endless:
        events = endless.iter_lines()
        for _ in range(2):
            wait_for(lambda: next(events) and proxy.hears_engine(), 30)
    proxy.open(Endpoint(f"http://127.0.0.1:{free_port()}", "key"), {})
    wait_for(lambda: not proxy.hears_engine(), 30)
    assert (proxy.client.post("/v1/echo").json()["error"]["code"], proxy.hears_engine()) == (503, False)


@pytest.mark.parametrize("front", ["haproxy"], indirect=True)
def test_haproxy_takes_the_usual_request_past_python_and_is_restarted_if_it_dies(proxy, monkeypatch):
    monkeypatch.setattr(Proxy, "_forward", None)
    (process,) = (each for each in psutil.Process().children(True) if each.name() == "haproxy")
    process.kill()
    wait_for(lambda: not process.is_running(), 30)
    proxy.hears_engine()
    assert proxy.client.post("/v1/echo", content=b"a").json()["headers"]["Authorization"] == "Bearer key"
