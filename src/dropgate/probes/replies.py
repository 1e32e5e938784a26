"""Are the replies those of a working chat model? How good they are is the suite's question."""

import asyncio
import math
import re

from dropgate.engine.client.api import Client
from dropgate.engine.client.replies import is_degenerate, split_thinking
from dropgate.engine.client.responses import Completion
from dropgate.errors import RequestRefusedError
from dropgate.findings import Finding, block, warn
from dropgate.probes.subject import FIXED_TEXT, STILL_REASONING, Subject
from dropgate.template.conversations import user
from dropgate.template.parsers import can_switch_thinking
from dropgate.template.thinking import CLOSING, OPENING

PROMPTS = ("Say hello.", "What is 2 + 2? Be brief.", "Name one colour.", "Is ice cold? Answer yes or no.")
ANSWER_TOKENS = 64
STREAMED_TOKENS = 12
OVERFLOW = "If it is served in float16, use --dtype bfloat16; otherwise suspect the weights or the kernel."
NOT_FINITE = block("non-finite-output", "The model's log-probabilities are NaN.", OVERFLOW)


async def numbers_finite(client: Client, subject: Subject) -> list[Finding]:
    try:
        scored = await client.logprobs(await client.tokenize(FIXED_TEXT, special=True))
        finite = all(math.isfinite(logprob) for logprob, _ in scored)
    except RequestRefusedError as error:
        if not error.is_about_nan:
            raise
        finite = False
    return [] if finite else [NOT_FINITE]


async def replies_sound(client: Client, subject: Subject) -> list[Finding]:
    replies = await asyncio.gather(*(subject.ask(client, [user(prompt)], ANSWER_TOKENS) for prompt in PROMPTS))
    if findings := _flaws(subject, replies):
        return findings
    if subject.needs.reasoning and not any(reply.reasoning.strip() for reply in replies):
        fix = "Switch thinking on with --default-chat-template-kwargs, or name another --reasoning-parser."
        return [
            block(
                "no-reasoning", "The slot needs reasoning apart from the answer, and none came.", fix, replies[0].text
            )
        ]
    return []


async def thinking_off(client: Client, subject: Subject) -> list[Finding]:
    if not (subject.candidate.sampling.reasons and can_switch_thinking(subject.rendering)):
        return []
    off = {"enable_thinking": False, "thinking": False}
    replies = await asyncio.gather(
        *(subject.ask(client, [user(p)], ANSWER_TOKENS, chat_template_kwargs=off) for p in PROMPTS)
    )
    return [
        flaw.model_copy(update={"message": f"With thinking off: {flaw.message}"}) for flaw in _flaws(subject, replies)
    ]


def _flaws(subject: Subject, replies: list[Completion]) -> list[Finding]:
    """One odd reply is a small model's right. A fault shows in most, or as a marker that no reply should hold."""
    wrote = [reply.reasoning + reply.text for reply in replies]
    loops = [text for text in wrote if is_degenerate(text)]
    if 2 * len(loops) > len(replies):
        return [block("degenerate-output", "Most replies are one thing repeated.", OVERFLOW, loops[0][-300:])]
    parser_fix = "Name the model's parser with --vllm-arg=--reasoning-parser=NAME."
    if leak := next((r.text for r in replies if OPENING.search(r.text) or CLOSING.search(r.text)), None):
        return [block("thinking-leaks", "Think tags reach the answer.", parser_fix, leak[:300])]
    if all(reply.finish_reason == "length" for reply in replies):
        if subject.candidate.sampling.reasons and not any(split_thinking(reply)[1].strip() for reply in replies):
            return [STILL_REASONING]
        fix = "Check that the token which ends its turns is in eos_token_id of generation_config.json."
        return [
            block(
                "never-stops", f"None of {len(replies)} short questions got a reply that ended.", fix, wrote[0][-300:]
            )
        ]
    if not any(reply.text.strip() for reply in replies):
        fix = parser_fix if any(wrote) else OVERFLOW
        return [block("empty-replies", "Every answer is empty.", fix, wrote[0][:300])]
    prompt = subject.rendering.renders["follow-up"].text if subject.rendering.renders else ""
    known = subject.rendering.tokenizer.marker_pieces if subject.rendering.tokenizer else {}
    markers = [marker for marker in known if marker in prompt and re.search(r"[|\uff5c]|_turn|INST", marker)]
    if leak := next((reply.text for reply in replies if any(marker in reply.text for marker in markers)), None):
        fix = "Mark the token as special in the tokenizer, and as a stop token if it ends turns."
        return [block("marker-leaks", "The template's control markers reach the answer.", fix, leak[:300])]
    return []


async def streams_alike(client: Client, subject: Subject) -> list[Finding]:
    """A GPU may pick other tokens for the same request, so only the same tokens must give the same text."""
    options = subject.options(STREAMED_TOKENS) | {"return_token_ids": True}
    if subject.candidate.sampling.reasons:  # The whole reply, since the parser's work is where the thinking ends.
        options["max_tokens"] = min(subject.candidate.sampling.thinking_tokens, subject.candidate.context_tokens // 2)
    for prompt in PROMPTS:
        whole = await client.chat([user(prompt)], **options)
        streamed = await client.chat_streamed([user(prompt)], **options)
        if whole.text.strip() == streamed.text.strip():
            return []
        if whole.ids == streamed.ids and not (whole.finish_reason == "length" and whole.reasoning):
            evidence = f"whole: {whole.text[:250]!r}\nstreamed: {streamed.text[:250]!r}"
            return [
                block(
                    "streaming-differs",
                    "The same tokens give another answer when streamed.",
                    "Try another parser.",
                    evidence,
                )
            ]
    return [
        warn(
            "streaming-unverified", "The same request never gave the same tokens twice, so streaming was not compared."
        )
    ]
