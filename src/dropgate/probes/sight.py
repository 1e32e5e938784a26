"""Whether a model sees."""

import re

from PIL import Image

from dropgate.config.messages import image_part
from dropgate.engine.client.api import Client
from dropgate.errors import RequestRefusedError
from dropgate.findings import Finding, block
from dropgate.probes.subject import STILL_REASONING, Subject
from dropgate.template.conversations import Message, user

COLOURS = ("red", "green", "blue", "yellow")
ENOUGH = 3
"""One that sees nothing, and guesses, gets so many in one run of twenty. The suite's task then catches it."""
SIDE = 224
ANSWER_TOKENS = 48


async def sees_images(client: Client, subject: Subject) -> list[Finding]:
    """It proves the plumbing. How well it sees is the suite's question."""
    try:
        replies = [await subject.ask(client, [_question(colour)], ANSWER_TOKENS) for colour in COLOURS]
    except RequestRefusedError as error:
        if error.status != 400:
            raise
        fix = "The slot needs a vision model, served without --language-model-only."
        return [block("images-refused", f"vLLM refuses an image for this model: {error.message}", fix)]
    named = [re.search(rf"\b({'|'.join(COLOURS)})\b", reply.text.lower()) for reply in replies]
    if (right := sum(bool(name and name[1] == colour) for name, colour in zip(named, COLOURS, strict=True))) >= ENOUGH:
        return []
    if any(reply.finish_reason == "length" and reply.reasoning and not reply.text for reply in replies):
        return [STILL_REASONING]
    shown = "\n".join(f"{colour}: {reply.text[:90]!r}" for colour, reply in zip(COLOURS, replies, strict=True))
    message = f"It names the colour of {right} of {len(COLOURS)} plain images."
    return [block("images-unseen", message, "Check the processor's files, and the template's image marker.", shown)]


async def takes_images(client: Client) -> bool:
    try:
        await client.chat([_question(COLOURS[0])], max_tokens=1)
    except RequestRefusedError as error:
        if error.status != 400:
            raise
        return False
    return True


def _question(colour: str) -> Message:
    picture = image_part(Image.new("RGB", (SIDE, SIDE), colour))
    return user([picture, {"type": "text", "text": "What color is this image? Answer in one word."}])
