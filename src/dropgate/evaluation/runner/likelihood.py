"""The likelihood of a text, asked of the engine in as few and as cheap calls as will give it."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from dropgate.engine.client.api import Client
from dropgate.errors import RequestRefusedError, TooLongError
from dropgate.evaluation.requests import Reply, Request
from dropgate.gate.drift import TOP

K = TypeVar("K")
T = TypeVar("T")
Scored = Sequence[tuple[float, bool]]
"""For each token, its log-probability and whether it was the likeliest."""
CONTEXTS_KEPT = 1024
"""An item's choices are asked one after another, so only those in flight are needed."""
JOINT_TOKENS = 3
"""A choice that followed these last tokens of a context as one token of its own does so after any context."""


def _shared(call: Callable[[K], Coroutine[Any, Any, T]]) -> Callable[[K], Awaitable[T]]:
    """Requests that need the same call wait for one."""
    return functools.lru_cache(CONTEXTS_KEPT)(lambda key: asyncio.create_task(call(key)))


class Likelihoods:
    def __init__(self, client: Client, context_tokens: int, prefix_id: int, *, by_next_token: bool = False) -> None:
        """`by_next_token`: the log-probabilities that come with a reply are the model's own, as by vLLM's default."""
        self._client, self._context_tokens, self._prefix_id = client, context_tokens, prefix_id
        self._by_next_token = by_next_token
        self._head = _shared(functools.partial(client.tokenize, special=True))
        self._next = _shared(functools.partial(client.continue_greedily, length=1, top=TOP, cache_salt="likelihood"))
        self._gathering: dict[str, tuple[list[str], asyncio.Task[Sequence[Scored | None]]]] = {}
        self._choices: dict[tuple[object, ...], list[int]] = {}

    async def ask(self, request: Request) -> Reply:
        if request.kind == "loglikelihood":
            return _reply(await self._of_pair(request.text, request.continuation))
        from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

        ids = await self._client.tokenize(request.text, special=False)
        windows = get_rolling_token_windows(ids, self._prefix_id, self._context_tokens - 2, context_len=1)
        parts = [_reply(await self._of_tokens(*make_disjoint_window(window))) for window in windows]
        return Reply(logprob=sum(part.logprob for part in parts))

    async def _of_pair(self, context: str, continuation: str) -> Scored:
        """Split where lm-eval splits: trailing space belongs to the continuation."""
        if not context:
            return await self._of_tokens([self._prefix_id], await self._client.tokenize(continuation, special=False))
        head = await self._head(stripped := context.rstrip()) or [self._prefix_id]
        added = context[len(stripped) :] + continuation
        # No byte makes more than one token, so this much is sure to fit.
        fits = len(head) + len(added.encode(errors="replace")) < self._context_tokens
        if " " in added.strip() and fits and (scored := await self._of_ending(stripped, head, added)):
            return scored
        if not (tail := self._choices.get(joint := (*head[-JOINT_TOKENS:], added))):
            whole = await self._client.tokenize(context + continuation, special=True)
            tail = whole[len(head) :]
            if whole[:-1] == head:
                self._choices[joint] = tail
        return await self._of_tokens(head, tail)

    async def _of_ending(self, context: str, head: list[int], ending: str) -> Scored | None:
        """An item's choices have all waited for its head, so they come at the same moment, and go in one call."""

        async def send() -> Sequence[Scored | None]:
            return await self._client.logprobs_after(head, self._gathering.pop(context)[0])

        if context not in self._gathering:
            self._gathering[context] = [], asyncio.create_task(send())
        texts, call = self._gathering[context]
        place = len(texts)
        texts.append(context + ending)
        return (await call)[place]

    async def _of_tokens(self, context: list[int], continuation: list[int]) -> Scored:
        """vLLM reads no prefix from its cache to score a prompt. So a choice of one token is first looked for among the
        likeliest next ones, which takes one call for all the choices, and only the part that is not cached."""
        if (tokens := len(context) + len(continuation)) >= self._context_tokens:
            raise too_long(tokens + 1, self._context_tokens)
        if self._by_next_token and len(continuation) == 1:
            (likeliest,), (place,) = await self._next(tuple(context))
            if continuation[0] in place:
                return [(place[continuation[0]], continuation[0] == likeliest)]
        return await self._client.logprobs([*context, *continuation], first=len(context))


def _reply(scored: Scored) -> Reply:
    total = sum(logprob for logprob, _ in scored)
    if not math.isfinite(total):
        raise RequestRefusedError("vLLM returned a log-probability that is not a number.", 422)
    return Reply(logprob=total, greedy=all(likeliest for _, likeliest in scored))


def too_long(tokens: int, context_tokens: int) -> TooLongError:
    return TooLongError(f"it needs {tokens:,} tokens, and the context holds {context_tokens:,}.")
