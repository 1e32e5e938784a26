"""What `serve`'s proxy costs, beside the bare engine. The two sides take turns, so that both meet the same noise.

Run: python -m benchmarks.proxy. It takes about ten minutes on two cores.
"""

import asyncio
import resource
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil

from dropgate.engine.client.api import Endpoint
from dropgate.engine.server.bench import Bench
from dropgate.runtime.values import MIB
from dropgate.serving.front import find_haproxy
from tests.support.proxied import listening
from tests.support.real import SMALL, staged

FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[1]


async def stream(session: aiohttp.ClientSession, url: str, model: str, tokens: int) -> float:
    """Seconds to its first token."""
    asked = {"model": model, "prompt": "Once upon a time", "max_tokens": tokens, "stream": True, "ignore_eos": True}
    began = time.perf_counter()
    async with session.post(f"{url}/v1/completions", json=asked, raise_for_status=True) as response:
        await response.content.readline()
        first_s = time.perf_counter() - began
        await response.read()
    return first_s


async def compare(engine: Endpoint, proxy: str, process: psutil.Process, users: list[int], tokens: int) -> None:
    headers, sides = {"Authorization": f"Bearer {engine.key}"}, (engine.url, proxy)
    async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        firsts = [[await stream(session, url, engine.name, 1) for url in sides] for _ in range(200)]
        bare_ms = 1000 * statistics.median(bare for bare, _ in firsts)
        added_ms = 1000 * statistics.median(proxied - bare for bare, proxied in firsts)
        print(
            f"  first token: {bare_ms:.1f} ms bare, {added_ms:+.2f} ms or {added_ms / bare_ms:+.1%} through the proxy"
        )
        for count in users:
            rates: dict[str, list[float]] = {url: [] for url in sides}
            cpu_s = sum(process.cpu_times()[:2])
            for url in (*sides, *sides[::-1]) * 3:
                began = time.perf_counter()
                await asyncio.gather(*(stream(session, url, engine.name, tokens) for _ in range(count)))
                rates[url].append(count * tokens / (time.perf_counter() - began))
            bare, proxied = (statistics.median(rates[url]) for url in sides)
            cpu_us = 1e6 * (sum(process.cpu_times()[:2]) - cpu_s) / (6 * count * tokens)
            print(
                f"  {count} users: {bare:,.0f} tokens/s bare, {proxied / bare - 1:+.1%}; {cpu_us:.0f} us of CPU a token"
            )


async def upload(proxy: str, process: psutil.Process) -> None:
    async def pieces():
        for _ in range(100):
            yield bytes(MIB)

    before = process.memory_info().rss
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(session.post(f"{proxy}/v1/echo", data=pieces()) for _ in range(4)))
    peak = int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    print(f"  four bodies of 100 MiB: {before / MIB:.0f} MiB before, {peak / MIB:.0f} MiB at the peak")


def measure(folder: Path, engine: Endpoint, users: list[int], tokens: int, *, uploads: bool = False) -> None:
    for front in sorted({"", find_haproxy() or ""}):
        print(f" through {front or 'Python alone'}")
        with listening(folder, "proxied", engine.url, engine.key, FILES, front) as (proxy, _):
            found = [
                p
                for p in psutil.Process().children(True)
                if p.cmdline()[1:3] in (["-m", "tests.support.proxied"], ["-db", "-f"])
            ]
            if uploads:
                asyncio.run(upload(proxy, found[0]))
            asyncio.run(compare(engine, proxy, found[-1], users, tokens))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        print("A stand-in at a GPU's pace: 30 ms to the first token, then one every 15 ms")
        with listening(scratch, "upstream") as (url, _):
            measure(Path(scratch), Endpoint(url, "key"), [1, 64, 256], 256, uploads=True)
        print(f"vLLM with {SMALL}, on the same cores as the proxy")
        with Bench(Path(scratch)) as bench:
            bench.boot(staged(SMALL)[3])
            measure(Path(scratch), bench.endpoint, [1, 32], 32)


if __name__ == "__main__":
    main()
