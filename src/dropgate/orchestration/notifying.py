"""Telling people, through Prefect's notification blocks or a webhook. A failure here never changes a verdict."""

import os
from collections.abc import Mapping
from functools import partial

import httpx2

from dropgate.config.site import Notify
from dropgate.runtime import progress

TIMEOUT_S = 15
DEFUSED = str.maketrans({"<": "\u2039", ">": "\u203a", "@": "@\u200b", "[": "(", "]": ")"})
"""Messages quote strangers' files, which must not become mentions or links in a chat."""


def notify(where: Notify, subject: str, body: str, fields: Mapping[str, object]) -> None:
    subject, body = subject.translate(DEFUSED), body.translate(DEFUSED)
    senders = {f"The block {slug}": partial(_through_block, slug, subject, body) for slug in where.blocks}
    if where.webhook:
        senders["The webhook"] = partial(_post, where.webhook, {"text": f"{subject}\n{body}", **fields})
    for name, send in senders.items():
        try:
            send()
        except Exception as error:  # Only its kind is shown: the text may hold a secret address.
            progress.say(f"{name} could not be notified ({type(error).__name__}).")


def _through_block(slug: str, subject: str, body: str) -> None:
    from prefect.blocks import notifications  # noqa: F401 (registers the blocks)
    from prefect.blocks.core import Block

    Block.load(slug).notify(body, subject)  # type: ignore[union-attr]


def _post(address: str, payload: Mapping[str, object]) -> None:
    httpx2.post(os.path.expandvars(address), json=payload, timeout=TIMEOUT_S).raise_for_status()
