"""The reference: what a stack of engine, flags, GPU and driver computes on fixed text."""

from dropgate.engine.candidate import Candidate
from dropgate.engine.client.api import Client
from dropgate.engine.diagnosis.log import BootFigures
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.evaluation.drift.reference import ReferenceAnswers, Stack, take_reference
from dropgate.hardware.machine import Machine
from dropgate.runtime import progress
from dropgate.runtime.values import fingerprint


async def reference_of(client: Client, bench: Bench, *, thorough: bool, context_tokens: int = 0) -> ReferenceAnswers:
    """Of the model that the bench is running."""
    stack, context = stack_of(bench.launch, bench.figures), context_tokens or bench.launch.candidate.context_tokens
    if thorough:
        progress.say(f"Recording the answers of {stack.engine}, up to {context:,} tokens of context, and their noise.")
    return await take_reference(client, stack, context, thorough=thorough)


def stack_of(launch: Launch, figures: BootFigures) -> Stack:
    machine = launch.machine
    return Stack(
        engine=str(launch.candidate.engine),
        flags=str(launch.candidate.flags),
        placement=str(launch.placement),
        host=machine.name,
        gpu=machine.gpu,
        driver=machine.driver,
        cuda=machine.cuda,
        kernels="; ".join(figures.kernels),
    )


def reference_key(candidate: Candidate, machine: Machine) -> str:
    """Without the driver, which is what a rehearsal may have changed."""
    return fingerprint(candidate.id, machine.gpu)[:32]
