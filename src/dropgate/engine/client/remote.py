"""A server that somebody else runs, of which only OpenAI's API is assumed."""

import asyncio
import json
import os
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

from dropgate.credentials import keep_secret
from dropgate.engine.client.api import SILENCE_S, Client, Endpoint
from dropgate.engine.client.responses import Completion, Json
from dropgate.errors import EngineLostError, InfrastructureError, InputError, RequestError, RequestRefusedError
from dropgate.runtime import progress
from dropgate.runtime.progress import duration

T = TypeVar("T")
ATTEMPTS = 6
OPENAI_KEY = "OPENAI_API_KEY"
TRIES_AT_SILENCE = 3
LEAST_WAIT_S = 30.0
SLOWEST_TOKENS_PER_S = 10
SLOWEST_PROMPT_BYTES_PER_S = 2000
LONGEST_PROMPT_WAIT_S = 300
TIMES_THE_SLOWEST = 5
UNLIMITED_TOKENS = 1024
"""What is waited for where a request sets no limit."""


def checked_url(url: str) -> str:
    url = url.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if sound and (parts.username or parts.password or parts.query or parts.fragment):
        raise ValueError("the address holds a password or a query, which would be stored. Keys come from variables")
    if not (sound and parts.path.endswith("/v1")):
        raise ValueError("the address must begin with http:// or https:// and end in /v1, as http://host:8000/v1")
    return url


def checked_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("give the name of a variable, such as JUDGE_API_KEY, and never the key")
    return name


def usual_key_variable(url: str) -> str | None:
    """OpenAI's key goes only where OpenAI's own client would send it."""

    def place(address: str) -> tuple[object, ...]:
        parts = urlsplit(address.strip())
        return (
            parts.scheme,
            parts.hostname,
            parts.port or {"http": 80, "https": 443}.get(parts.scheme),
            parts.path.rstrip("/"),
        )

    scheme, host, port, _ = place(url)
    if (scheme, port) == ("https", 443) and re.fullmatch(r"([a-z]+\.)?api\.openai\.com", str(host)):
        return OPENAI_KEY
    with suppress(ValueError):
        if place(os.environ.get("OPENAI_BASE_URL", "")) == place(url):
            return OPENAI_KEY
    return None


class Remote(Client):
    """Its failures are plain errors of our side: they are no engine's crash, and never an answer."""

    def __init__(
        self,
        url: str,
        model: str,
        key_variable: str | None,
        body: Json | None = None,
        *,
        timeout_s: float | None = None,
        without_key: str = "Name its key_variable.",
    ) -> None:
        """`body` is added to every request for a reply, and a field that is null in it is left out. `without_key` is
        the advice when it wants a key and none was named."""
        key = os.environ.get(key_variable or "", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{key_variable} holds characters that no key has.")
        keep_secret(key)
        super().__init__(Endpoint(url.removesuffix("/v1"), key, model), ATTEMPTS)
        self.who, self._body, self._timeout_s, self._slowest_s = url, body or {}, timeout_s, 0.0
        self._key_advice = f"Put its key in {key_variable}." if key_variable else without_key

    def run(self, work: Callable[[Client], Awaitable[T]]) -> T:
        try:
            return super().run(work)
        except EngineLostError as error:
            raise InfrastructureError(
                f"{self.who} does not answer ({error.__cause__}).", "Check the address."
            ) from error
        except RequestRefusedError as error:
            fixes = dict.fromkeys((401, 403), self._key_advice)
            fixes[404] = f"Check the address, and that it serves {self._endpoint.name}."
            raise InfrastructureError(error.message, fixes.get(error.status, error.fix)) from error

    async def chat(self, messages: Sequence[Json], **options: Any) -> Completion:
        return await self._reply(super().chat(messages, **self.fields(options)))

    async def complete(self, prompt: str | Sequence[int], **options: Any) -> Completion:
        return await self._reply(super().complete(prompt, **self.fields(options)))

    def fields(self, options: Json) -> Json:
        return {name: value for name, value in {**options, **self._body}.items() if value is not None}

    async def _reply(self, asking: Awaitable[Completion]) -> Completion:
        try:
            return await asking
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise RequestError(f"{self.who} does not answer in OpenAI's form ({error!r:.200}).") from error

    async def _attempt(self, path: str, body: Json) -> bytes:
        """It shows no progress, so a request counts as hung once it has taken far longer than it should."""
        for silences in range(TRIES_AT_SILENCE):
            began, pending = time.monotonic(), asyncio.ensure_future(self._exchange(path, body))
            try:
                while (left_s := began + self._patience_s(body, silences) - time.monotonic()) > 0:
                    if (await asyncio.wait([pending], timeout=min(left_s, SILENCE_S / 3)))[0]:
                        said = pending.result()
                        self._slowest_s = max(self._slowest_s, time.monotonic() - began)
                        return said
                    self._tell_of_silence()
            finally:
                pending.cancel()
            waited = duration(time.monotonic() - began)
            progress.say(
                f"A request to {self.who} got no reply in {waited} (try {silences + 1} of {TRIES_AT_SILENCE})."
            )
        raise RequestError(f"{self.who} gave no reply in {TRIES_AT_SILENCE} tries; the last waited {waited}.")

    def _patience_s(self, body: Json, silences: int) -> float:
        if self._timeout_s:
            return self._timeout_s
        limits = [body.get(name) for name in ("max_completion_tokens", "max_tokens")]
        tokens = next((limit for limit in limits if isinstance(limit, int)), UNLIMITED_TOKENS)
        reading_s = len(str(body.get("messages") or body.get("prompt"))) / SLOWEST_PROMPT_BYTES_PER_S
        usual_s = LEAST_WAIT_S + min(reading_s, LONGEST_PROMPT_WAIT_S) + tokens / SLOWEST_TOKENS_PER_S
        # Until it has answered something, it may just be a slow server.
        return max(usual_s, TIMES_THE_SLOWEST * self._slowest_s) if self._slowest_s else usual_s * 2.0**silences


def body_from(text: str | None) -> dict[str, Any]:
    try:
        body = json.loads(text or "{}")
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict) or body.keys() & {"messages", "prompt", "model", "stream"}:
        raise InputError("--body must be a JSON object of sampling fields,", "such as '{\"temperature\": null}'.")
    return body
