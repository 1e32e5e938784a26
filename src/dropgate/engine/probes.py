"""Questions put to the live engine before any suite, in one table."""

import asyncio
from collections.abc import Awaitable, Callable

from dropgate.engine import prompt_probes, reply_probes, skill_probes
from dropgate.engine.client import Client
from dropgate.engine.subject import Subject
from dropgate.findings import Finding

PROBES_FORMAT = 2
"""Raise it when a probe changes, so that stored answers are not reused."""
Probe = Callable[[Client, Subject], Awaitable[list[Finding]]]


def probes_for(subject: Subject) -> list[list[Probe]]:
    """In rounds. A round's probes run at once, and a block ends the later rounds."""
    if not subject.candidate.chat:
        return [[reply_probes.numbers_finite]]
    needs = subject.needs
    skills: dict[Probe, bool] = {skill_probes.calls_tools: needs.tools, skill_probes.follows_schema: needs.json_schema}
    return [
        [prompt_probes.served_prompts, prompt_probes.bos_matters, reply_probes.numbers_finite],
        [reply_probes.replies_sound, reply_probes.thinking_off],
        [reply_probes.streams_alike],
        [probe for probe, needed in skills.items() if needed],
    ]


async def run_probes(client: Client, subject: Subject) -> tuple[Finding, ...]:
    findings: list[Finding] = []
    for probes in probes_for(subject):
        for found in await asyncio.gather(*(probe(client, subject) for probe in probes)):
            findings += found
        if any(finding.ends_run and finding.code not in subject.waived for finding in findings):
            break
    return tuple(findings)
