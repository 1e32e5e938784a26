"""Turns one of lm-eval's requests into calls to the engine, and the answer into a reply."""

from functools import partial
from typing import Any

from dropgate.engine.candidate import Candidate, Sampling
from dropgate.engine.client.api import Client
from dropgate.engine.client.replies import is_degenerate, split_thinking
from dropgate.engine.client.responses import Completion
from dropgate.errors import RequestRefusedError
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.runner.likelihood import Likelihoods, too_long

SERVER_STOP_STRINGS = 4
"""vLLM takes no more. All of them are applied here afterwards."""
TASK_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
ADAPTED = ("max_tokens", "max_completion_tokens", "stop")
"""Of an item's own fields, those that are sent with an allowance for thinking."""


class Sender:
    def __init__(self, client: Client, candidate: Candidate, prefix_id: int) -> None:
        """`prefix_id` stands before a text that has no context: BOS, or EOS where there is none, as in lm-eval."""
        self._client = client
        self._candidate = candidate
        plain = not any(flag in candidate.flags for flag in ("--logprobs-mode", "--max-logprobs"))
        self._likelihoods = Likelihoods(client, candidate.context_tokens, prefix_id, by_next_token=plain)

    async def ask(self, request: Request) -> Reply:
        return await (self._generate if request.kind == "generate_until" else self._likelihoods.ask)(request)

    async def _generate(self, request: Request) -> Reply:
        sampling = self._candidate.sampling
        stops = [stop for stop in request.options["until"] if stop]
        options, context = sampling.for_request() | _task_options(request, sampling), self._candidate.context_tokens
        options["seed"] += request.repeat
        if not sampling.reasons:  # The server would match them inside the thinking too.
            options["stop"] = stops[:SERVER_STOP_STRINGS]
        try:
            completion = await _send(self._client, request, options)
        except RequestRefusedError as error:
            if error.status != 400 or (room := await self._room_left(request)) >= options["max_tokens"]:
                raise
            if room < request.options["max_gen_toks"]:
                raise too_long(context - room + request.options["max_gen_toks"], context) from None
            completion = await _send(self._client, request, options | {"max_tokens": room})
        return reply_from(completion, stops, reasons=sampling.reasons)

    async def _room_left(self, request: Request) -> int:
        if request.messages:
            tools, own = request.options.get("tools"), request.options.get("fields", {}).get("chat_template_kwargs")
            options = {"tools": tools, "chat_template_kwargs": own, **_continuing(request)}
            ids = await self._client.tokenize_chat(request.messages, **options)
        else:
            ids = await self._client.tokenize(request.text, special=True)
        return self._candidate.context_tokens - len(ids)


class RemoteSender:
    """For a server of which only OpenAI's own fields are assumed, and whose model may or may not think."""

    def __init__(self, client: Client, sampling: Sampling, context_tokens: int, prefix_id: int) -> None:
        self._client, self._sampling = client, sampling
        self._likelihoods = Likelihoods(client, context_tokens, prefix_id)
        self.sampling = {"temperature": 0} | sampling.model_dump(exclude_unset=True, exclude={"thinking_tokens"})
        """Only what is set is sent: a vendor may refuse the rest."""

    async def ask(self, request: Request) -> Reply:
        if request.kind != "generate_until":
            return await self._likelihoods.ask(request)
        stops, sampling = [stop for stop in request.options["until"] if stop], self._sampling
        options, fields = self.sampling | _task_options(request, sampling), request.options.get("fields", {})
        if "max_completion_tokens" in fields:  # Some vendors take only this name.
            options["max_completion_tokens"] = options.pop("max_tokens")
        if "seed" in options:
            options["seed"] += request.repeat
        if ("stop" in fields or not request.messages) and not sampling.reasons:  # Plain text would run on.
            options["stop"] = stops[:SERVER_STOP_STRINGS] or None
        completion = await _send(self._client, request, options)
        thinking, said = split_thinking(completion)
        # A vendor may hide the thinking, and a server with no parser gives it as text, its opening tag in the prompt.
        if (
            completion.finish_reason == "length"
            and not (thinking or completion.tool_calls)
            and (sampling.reasons or not said)
        ):
            completion = completion.model_copy(update={"reasoning": said or "hidden", "text": ""})
        return reply_from(completion, stops, reasons=True).model_copy(update={"model": completion.model})


def _task_options(request: Request, sampling: Sampling) -> dict[str, Any]:
    names = [*TASK_SAMPLING * bool(request.options["do_sample"]), *["tools"] * bool(request.options.get("tools"))]
    own = {name: request.options[name] for name in names if name in request.options}
    own |= {name: value for name, value in request.options.get("fields", {}).items() if name not in ADAPTED}
    return own | {"max_tokens": request.options["max_gen_toks"] + sampling.thinking_tokens}


async def _send(client: Client, request: Request, options: dict[str, Any]) -> Completion:
    if request.messages:
        return await client.chat(request.messages, **options, **_continuing(request))
    return await client.complete(request.text, **options)


def _continuing(request: Request) -> dict[str, bool]:
    """A task may write the start of the answer itself."""
    started = request.messages[-1]["role"] == "assistant"
    return {"continue_final_message": True, "add_generation_prompt": False} if started else {}


def reply_from(completion: Completion, stops: list[str], *, reasons: bool) -> Reply:
    thinking, answer = split_thinking(completion) if reasons else ("", completion.text)
    if completion.tool_calls:
        answer = "\n".join(call.model_dump_json(exclude={"id"}) for call in completion.tool_calls)
    reply = partial(
        Reply, tokens=completion.tokens, imitates_call=not completion.tool_calls and '"arguments"' in answer
    )
    ends = [position for stop in stops if (position := answer.find(stop)) >= 0]
    if ends or completion.finish_reason != "length":
        return reply(text=answer[: min(ends, default=None)])
    # Babble that never ends is a wrong answer, and no reason to ask for a larger budget.
    still_thinking = bool(thinking) and not answer.strip() and not is_degenerate(thinking)
    return reply(text=answer, cut="thinking" if still_thinking else "answer")
