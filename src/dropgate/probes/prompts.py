"""Is the prompt that vLLM really builds the one that was checked?"""

import statistics

from dropgate.engine.client.api import Client
from dropgate.errors import RequestRefusedError
from dropgate.findings import Finding, block
from dropgate.probes.subject import FIXED_TEXT, Subject
from dropgate.template import conversations as c
from dropgate.template.facts import marked, shared_start

SENTINELS = {
    "user": (c.QUESTION,),
    "system and follow-up": (c.SYSTEM, c.QUESTION, c.ANSWER, c.FOLLOW_UP),
    "many turns": c.TURNS,
    "foreign": (),
    "parts": (c.QUESTION, c.SECOND_PART, c.ANSWER),
    "tool result": (c.TOOL, c.ARGUMENT, c.RESULT),
}
CLOCK_TOKENS = 24
"""How much of a prompt may differ when it holds the date, which can change between the rendering and the boot."""
BOS_GAP_NATS = 1.0


async def served_prompts(client: Client, subject: Subject) -> list[Finding]:
    for name, sentinels in SENTINELS.items():
        conversation = c.CONVERSATIONS[name]
        render = None if subject.native else subject.rendering.renders[name]
        if (render and render.error) or (conversation.tools and not subject.needs.tools):
            continue
        try:
            if name == "user":  # From a real request, in case the tokenize endpoint takes another path.
                reply = await client.chat(conversation.messages, **subject.options(1), return_token_ids=True)
            ids = list(reply.prompt_ids) if name == "user" else []
            ids = ids or await client.tokenize_chat(conversation.messages, tools=list(conversation.tools) or None)
        except RequestRefusedError as error:
            if error.status != 400:
                raise
            if error.is_about_length:
                continue
            return [block("chat-refused", f"vLLM refuses an ordinary conversation ({name}): {error.message}")]
        text = await client.detokenize(ids)
        # vLLM rewrites tool definitions, so only their arrival can be judged.
        if (
            render
            and not conversation.tools
            and (finding := _compare(subject, ids, list(render.ids), text, render.text))
        ):
            return [finding]
        if lost := [s for s in sentinels if s not in text and (render is None or s in render.text)]:
            return [
                block("turn-dropped", f"{lost[0]!r} is not in the prompt that vLLM builds ({name}).", "", text[-600:])
            ]
    return []


def _compare(subject: Subject, served: list[int], expected: list[int], served_text: str, text: str) -> Finding | None:
    bos = subject.rendering.tokenizer.bos_id if subject.rendering.tokenizer else None
    if served == expected:
        return None
    if served[:2] == [bos, bos]:
        return block("double-bos", "The prompt that vLLM builds opens with BOS twice.", "", marked(served_text, 0))
    head = shared_start(served, expected)
    tail = shared_start(served[::-1], expected[::-1])
    if subject.rendering.reads_clock and head and max(len(served), len(expected)) - head - tail <= CLOCK_TOKENS:
        return None
    place = shared_start(served_text, text)
    return block(
        "served-ids-differ",
        f"vLLM's ids differ from transformers' at token {head}: {served[head:][:4]}, not {expected[head:][:4]}.",
        "Look for a --tokenizer-mode or content format that changes the prompt, or try another engine.",
        f"vLLM: {marked(served_text, place)}\ntransformers: {marked(text, place)}",
    )


async def bos_matters(client: Client, subject: Subject) -> list[Finding]:
    """Where chat prompts lack the BOS that plain text gets: does the model need it?"""
    tokenizer = subject.rendering.tokenizer
    if subject.native or not tokenizer or not tokenizer.adds_bos or tokenizer.bos_id is None:
        return []
    if tokenizer.bos_id in subject.rendering.renders["user"].ids[:2]:
        return []
    ids = await client.tokenize(FIXED_TEXT, special=False)
    without = [logprob for logprob, _ in await client.logprobs(ids)]
    with_bos = [logprob for logprob, _ in await client.logprobs([tokenizer.bos_id, *ids])][1:]
    if (gap := statistics.fmean(with_bos) - statistics.fmean(without)) > BOS_GAP_NATS:
        message = f"Chat prompts lack {tokenizer.bos}, and without it the model loses {gap:.1f} nats a token."
        return [block("missing-bos", message, "Start the template with {{ bos_token }}.")]
    return []
