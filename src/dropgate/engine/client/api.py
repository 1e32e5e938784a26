"""The one module that speaks to vLLM's HTTP API."""

import asyncio
import errno
import json
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import aiohttp
import msgspec

from dropgate.engine.client.responses import Completion, Json, check_finished, read_answer, read_completion, refusal
from dropgate.engine.client.scored import ScoredPrompt, read_scored
from dropgate.errors import EngineHungError, EngineLostError, RequestRefusedError
from dropgate.runtime import cancellation, direct_http, progress
from dropgate.runtime.progress import duration

SERVED_NAME = "candidate"
ATTEMPTS = 4
STALL_S = 300.0
"""An engine that has requests and processes no token for this long has hung."""
SILENCE_S = 30.0
RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
UNREADABLE = (aiohttp.ClientError, json.JSONDecodeError, msgspec.DecodeError, RecursionError)
T = TypeVar("T")


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str
    name: str = SERVED_NAME


def is_healthy(endpoint: Endpoint) -> bool | None:
    """None when this process could not ask, for want of a file, a port or memory: that says nothing of the engine."""
    try:
        # With the key, so that another program on the port is not taken for the engine.
        with direct_http.get(endpoint.url, "/v1/models", authorization=f"Bearer {endpoint.key}") as response:
            return response.status == 200 and endpoint.name.encode() in response.read()
    except direct_http.NO_ANSWER as error:
        return None if getattr(error, "errno", None) in RESOURCE_ERRNOS else False


def has_crashed(endpoint: Endpoint) -> bool:
    """By vLLM's own word, which it gives while its front end outlasts the engine. To be slow is no crash."""
    try:
        with direct_http.get(endpoint.url, "/health") as response:
            return response.status == 503
    except direct_http.NO_ANSWER as error:
        return isinstance(error, ConnectionError)


def _worth_retrying(error: BaseException) -> bool:
    if isinstance(error, RequestRefusedError):
        return error.status >= 500 or error.status in (408, 429)
    return isinstance(error, UNREADABLE)


class Client:
    who = "vLLM"

    def __init__(self, endpoint: Endpoint, attempts: int = ATTEMPTS) -> None:
        self._endpoint, self._attempts = endpoint, attempts
        self._last_progress = self._told_s = time.monotonic()
        self._tokens_seen = -1.0

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._endpoint.key}"} if self._endpoint.key else {},
            trust_env=self._endpoint.url.startswith("https:"),  # A vendor may lie behind the site's proxy.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(total=None),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def run(self, work: Callable[["Client"], Awaitable[T]]) -> T:
        """From code that is not asynchronous. The work is dropped as soon as this process is asked to stop."""

        async def watched() -> T:
            async with self:
                task = asyncio.ensure_future(work(self))
                try:
                    while not (task.done() or cancellation.signalled() or cancellation.reason()):
                        await asyncio.wait([task], timeout=0.25)
                finally:
                    task.cancel()
                    await asyncio.wait([task])
                return task.result()

        try:
            return asyncio.run(watched())
        finally:
            cancellation.check_signal()
            cancellation.check_cancelled()

    async def tokenize(self, text: str, *, special: bool) -> list[int]:
        return list((await self._post("/tokenize", {"prompt": text, "add_special_tokens": special}))["tokens"])

    async def detokenize(self, ids: Sequence[int]) -> str:
        return str((await self._post("/detokenize", {"tokens": ids}))["prompt"])

    async def tokenize_chat(self, messages: Sequence[Json], **options: Any) -> list[int]:
        return list((await self._post("/tokenize", {"messages": messages, **options}))["tokens"])

    async def chat(self, messages: Sequence[Json], **options: Any) -> Completion:
        return await self._send("/v1/chat/completions", {"messages": messages, **options}, self._completion)

    async def chat_streamed(self, messages: Sequence[Json], **options: Any) -> Completion:
        body = await self._send("/v1/chat/completions", {"messages": messages, "stream": True, **options}, bytes.decode)
        events = [json.loads(line[6:]) for line in body.split("\n") if line.startswith("data: {")]
        choices = [choice for event in events for choice in event.get("choices", ())]
        if not choices or any("error" in event for event in events):
            raise RequestRefusedError(f"vLLM broke off a streamed reply: {body[-300:]}", 500)
        return Completion(
            text="".join(choice["delta"].get("content") or "" for choice in choices),
            finish_reason=str(choices[-1].get("finish_reason")),
            ids=tuple(token for choice in choices for token in choice.get("token_ids") or ()),
        )

    async def complete(self, prompt: str | Sequence[int], **options: Any) -> Completion:
        return await self._send("/v1/completions", {"prompt": prompt, **options}, self._completion)

    async def logprobs(self, ids: Sequence[int], first: int = 1) -> list[tuple[float, bool]]:
        """For each token from that place on: its log-probability, and whether it was the likeliest."""
        return (await self._prompts_scored(ids, 0))[0].own(ids, first)

    async def logprobs_after(self, head: Sequence[int], texts: Sequence[str]) -> list[list[tuple[float, bool]] | None]:
        """The same for the tokens of each text that follow `head`, in one call and with none to tokenize them. None for
        a text that does not begin with those."""
        return [choice.after(head) for choice in await self._prompts_scored(texts, 0, return_token_ids=True)]

    async def top_logprobs(self, ids: Sequence[int], top: int) -> list[dict[int, float]]:
        """For each token after the first: itself, and the likeliest tokens in its place."""
        return (await self._prompts_scored(ids, top))[0].likeliest()

    async def continue_greedily(
        self, prompt: Sequence[int], length: int, top: int, cache_salt: str
    ) -> tuple[list[int], list[dict[int, float]]]:
        """Exactly `length` tokens, and the likeliest in the place of each."""
        request = {"prompt": prompt, "max_tokens": length, "logprobs": top, "cache_salt": cache_salt}
        request |= {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "return_tokens_as_token_ids": True}
        found = (await self._post("/v1/completions", request))["choices"][0]["logprobs"]

        def number(token: str) -> int:
            return int(token.removeprefix("token_id:"))

        places = [{number(token): float(value) for token, value in place.items()} for place in found["top_logprobs"]]
        return list(map(number, found["tokens"])), places

    async def _prompts_scored(
        self, prompt: Sequence[str] | Sequence[int], top: int, **options: Any
    ) -> list[ScoredPrompt]:
        def read(body: bytes) -> list[ScoredPrompt]:
            try:
                choices = read_scored(body)
            except TypeError:
                read_answer(body, self.who)  # It may be an error.
                raise
            for choice in choices:
                check_finished(choice.finish_reason, self.who)
            return choices

        request = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "prompt_logprobs": top, **options}
        return await self._send("/v1/completions", request, read)

    async def counters(self) -> dict[str, float]:
        """vLLM's Prometheus figures, summed over their labels."""
        totals: dict[str, float] = {}
        async with self._session.get(
            f"{self._endpoint.url}/metrics", timeout=aiohttp.ClientTimeout(total=10)
        ) as response:
            for name, value in re.findall(r"^vllm:(\w+)(?:\{.*\})? (\S+)$", await response.text(), re.MULTILINE):
                totals[name] = totals.get(name, 0) + float(value)
        return totals

    async def _post(self, path: str, body: Json) -> Any:
        return await self._send(path, body, partial(read_answer, who=self.who))

    def _completion(self, body: bytes) -> Completion:
        return read_completion(body, self.who)

    async def _send(self, path: str, body: Json, read: Callable[[bytes], T]) -> T:
        """tenacity would add a fifth to the CPU time of every call."""
        body = {"model": self._endpoint.name, **body}
        try:
            for failures in range(self._attempts - 1):
                try:
                    return read(await self._attempt(path, body))
                except Exception as error:
                    if not _worth_retrying(error):
                        raise
                    await asyncio.sleep(self._pause_s(error, failures))
            return read(await self._attempt(path, body))
        except UNREADABLE as error:
            raise EngineLostError(f"The engine stopped answering ({type(error).__name__}: {error}).") from error

    def _pause_s(self, error: Exception, failures: int) -> float:
        asked_s = error.retry_after_s if isinstance(error, RequestRefusedError) else 0
        return min(max(asked_s, 0.25 * 2.0**failures), 60)

    async def _exchange(self, path: str, body: Json) -> bytes:
        async with self._session.post(self._endpoint.url + path, json=body) as response:
            said = await response.read()
        if response.status != 200:
            raise refusal(response.status, response.headers, said, self.who)
        self._last_progress = time.monotonic()
        return said

    async def _attempt(self, path: str, body: Json) -> bytes:
        pending = asyncio.ensure_future(self._exchange(path, body))
        try:
            while not (await asyncio.wait([pending], timeout=STALL_S / 5))[0]:
                await self._check_progress()
                self._tell_of_silence()
            return pending.result()
        finally:
            pending.cancel()

    def _tell_of_silence(self) -> None:
        now = time.monotonic()
        if now - max(self._last_progress, self._told_s) > SILENCE_S:
            self._told_s = now
            progress.say(f"Waiting for {self.who}, which has been silent for {duration(now - self._last_progress)}.")

    async def _check_progress(self) -> None:
        """A long reply is no hang as long as the engine's token counters move."""
        if time.monotonic() - self._last_progress < STALL_S / 5:
            return
        with suppress(aiohttp.ClientError, TimeoutError):
            counters = await self.counters()
            tokens = counters.get("prompt_tokens_total", 0) + counters.get("generation_tokens_total", 0)
            tokens += counters.get("kv_cache_usage_perc", 0)  # A prompt is counted only when its prefill is over.
            if tokens != self._tokens_seen:
                self._tokens_seen, self._last_progress = tokens, time.monotonic()
        if time.monotonic() - self._last_progress > STALL_S:
            raise EngineHungError(f"The engine processed no token for {STALL_S:.0f} s.")
