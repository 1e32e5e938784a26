"""A server that somebody else runs, of which only OpenAI's API is assumed."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

from dropgate.credentials import keep_secret
from dropgate.engine.client import Client, Completion, Endpoint, Json
from dropgate.errors import EngineLostError, InfrastructureError, InputError, RequestRefusedError

T = TypeVar("T")
ATTEMPTS = 6
REPLY_LIMIT_S = 3600.0
"""It shows no progress, so a long reply cannot be told from a hang."""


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


class Remote(Client):
    """Its failures are plain errors of our side: they are no engine's death, and never an answer."""

    def __init__(self, url: str, model: str, key_variable: str | None, body: Json | None = None) -> None:
        """`body` is added to every request for a reply, and a field that is null in it is left out."""
        key = os.environ.get(key_variable or "", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{key_variable} holds characters that no key has.")
        keep_secret(key)
        super().__init__(Endpoint(url.removesuffix("/v1"), key, model), ATTEMPTS)
        self.who, self._body, self._key_variable = url, body or {}, key_variable

    def run(self, work: Callable[[Client], Awaitable[T]]) -> T:
        try:
            return super().run(work)
        except EngineLostError as error:
            raise InfrastructureError(
                f"{self.who} does not answer ({error.__cause__}).", "Check the address."
            ) from error
        except RequestRefusedError as error:
            key = f"Put its key in {self._key_variable}." if self._key_variable else "Name its key_variable."
            fixes = {401: key, 403: key, 404: f"Check the address, and that it serves {self._endpoint.name}."}
            raise InfrastructureError(error.message, fixes.get(error.status, "")) from error

    async def chat(self, messages: Sequence[Json], **options: Any) -> Completion:
        return await self._reply(super().chat(messages, **self._fields(options)))

    async def complete(self, prompt: str | Sequence[int], **options: Any) -> Completion:
        return await self._reply(super().complete(prompt, **self._fields(options)))

    def _fields(self, options: Json) -> Json:
        return {name: value for name, value in {**options, **self._body}.items() if value is not None}

    async def _reply(self, asking: Awaitable[Completion]) -> Completion:
        try:
            return await asyncio.wait_for(asking, REPLY_LIMIT_S)
        except TimeoutError:
            raise InfrastructureError(f"{self.who} gave no reply in {REPLY_LIMIT_S:.0f} s.") from None
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InfrastructureError(f"{self.who} does not answer in OpenAI's form ({error!r:.200}).") from error

    async def _check_progress(self) -> None:
        """It may have no counters to ask for."""


def body_from(text: str | None) -> dict[str, Any]:
    try:
        body = json.loads(text or "{}")
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict) or body.keys() & {"messages", "prompt", "model", "stream"}:
        raise InputError("--body must be a JSON object of sampling fields,", "such as '{\"temperature\": null}'.")
    return body
