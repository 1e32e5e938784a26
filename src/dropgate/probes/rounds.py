"""Questions put to the live engine before any suite, in one table."""

import asyncio
from collections.abc import Awaitable, Callable

from dropgate.engine.client.api import Client
from dropgate.findings import Finding
from dropgate.probes import prompts, replies, sight, skills
from dropgate.probes.subject import Subject

PROBES_FORMAT = 2
"""Raise it when a probe changes, so that stored answers are not reused."""
Probe = Callable[[Client, Subject], Awaitable[list[Finding]]]


def probes_for(subject: Subject) -> list[list[Probe]]:
    """In rounds. A round's probes run at once, and a block ends the later rounds."""
    if not subject.candidate.chat:
        return [[replies.numbers_finite]]
    needs = subject.needs
    wanted: dict[Probe, bool] = {skills.calls_tools: needs.tools, skills.follows_schema: needs.json_schema}
    wanted[sight.sees_images] = needs.images
    return [
        [prompts.served_prompts, prompts.bos_matters, replies.numbers_finite],
        [replies.replies_sound, replies.thinking_off],
        [replies.streams_alike],
        [probe for probe, needed in wanted.items() if needed],
    ]


async def run_probes(client: Client, subject: Subject) -> tuple[Finding, ...]:
    findings: list[Finding] = []
    for probes in probes_for(subject):
        for found in await asyncio.gather(*(probe(client, subject) for probe in probes)):
            findings += found
        if any(finding.ends_run and finding.code not in subject.waived for finding in findings):
            break
    return tuple(findings)
