"""Reading an OpenAI-compatible server's HTTP responses, and telling its failures from a model's replies."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Annotated, Any

from pydantic import AfterValidator

from dropgate.errors import RequestRefusedError
from dropgate.runtime.values import Frozen

Json = Mapping[str, Any]
Text = Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())]
"""JSON can hold half a character, which cannot be stored."""
BAD_GATEWAY = 502
"""Stands for a failure that came with HTTP 200, so that the request is tried again."""


class ToolCall(Frozen):
    id: str
    name: Text
    arguments: Text


class Completion(Frozen):
    text: Text
    reasoning: Text = ""
    finish_reason: str
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: int = 0
    prompt_ids: tuple[int, ...] = ()
    ids: tuple[int, ...] = ()
    model: Text = ""


def read_answer(body: bytes, who: str) -> Any:
    """A gateway that has sent its headers can report an error only in the body."""
    try:
        answer = json.loads(body)
    except (RecursionError, UnicodeDecodeError):
        answer = None
    if not isinstance(answer, dict):
        raise RequestRefusedError(f"{who} does not answer in OpenAI's form: {body[:200]!r}", BAD_GATEWAY)
    for part in (answer, *(answer.get("choices") or ())):
        if error := part.get("error") or (part if part.get("object") == "error" else None):
            code = str(error.get("code") if isinstance(error, dict) else "")
            status = int(code) if re.fullmatch(r"[45]\d\d", code) else BAD_GATEWAY
            raise RequestRefusedError(f"{who} answered HTTP 200 with an error: {_words_of(error)}", status)
        check_finished(part.get("finish_reason"), who)
    return answer


def read_completion(body: bytes, who: str) -> Completion:
    """Of chat or of plain text."""
    answer = read_answer(body, who)
    if not answer.get("choices"):
        raise RequestRefusedError(f"{who} answered HTTP 200 with no choices: {_words_of(answer)}", BAD_GATEWAY)
    choice = answer["choices"][0]
    message = choice.get("message") or {"content": choice.get("text")}
    content = message.get("content") or message.get("refusal") or message.get("content")
    tokens = (answer.get("usage") or {}).get("completion_tokens")
    completion = Completion(
        text="".join(part.get("text", "") for part in content) if isinstance(content, list) else content or "",
        reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
        finish_reason=choice.get("finish_reason") or "stop",
        tool_calls=tuple(map(_tool_call, message.get("tool_calls") or ())),
        tokens=tokens or 0,
        prompt_ids=answer.get("prompt_token_ids") or (),
        ids=choice.get("token_ids") or (),
        model=str(answer.get("model") or ""),
    )
    # A model that stops at once, or thinks in secret, has spent tokens. A server that does not count them must at
    # least give an empty text and say how it ended.
    wrote = completion.text or completion.reasoning or completion.tool_calls or completion.ids or tokens
    if not (wrote or (tokens is None and content == "" and choice.get("finish_reason") in ("stop", "length"))):
        raise RequestRefusedError(f"{who} answered HTTP 200, but generated nothing.", BAD_GATEWAY)
    return completion


def check_finished(reason: object, who: str) -> None:
    """An engine that is shutting down answers 200, with a reply that it gave up on."""
    if re.search("abort|error|resource|timeout|cancel|content_filter", str(reason)):
        status = 400 if reason == "content_filter" else 500
        raise RequestRefusedError(f"{who} ended a request with the reason {str(reason)!r}.", status)


def refusal(status: int, headers: Mapping[str, str], body: bytes, who: str) -> RequestRefusedError:
    said = body.decode(errors="replace")[:400]
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        said = _words_of(json.loads(body)["error"])
    return RequestRefusedError(f"{who} answered HTTP {status}: {said}", status, _retry_after_s(headers))


def _retry_after_s(headers: Mapping[str, str]) -> float:
    """Seconds, or a date, which is by the server's clock."""
    after, now = headers.get("Retry-After", "").strip(), time.time()
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    with suppress(ValueError):
        now = parsedate_to_datetime(headers.get("Date", "")).timestamp()
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - now
    return 0


def _tool_call(call: Json) -> ToolCall:
    arguments = call["function"].get("arguments") or ""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(id=call.get("id") or "", name=call["function"]["name"], arguments=text)


def _words_of(error: object) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)[:400]
