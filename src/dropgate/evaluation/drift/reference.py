"""What one stack computes on fixed token sequences, so that another engine, driver or GPU can be compared with it."""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Iterable, Sequence
from typing import Literal, TypeVar

from dropgate.engine.client.api import Client
from dropgate.evaluation.drift.trace import passages
from dropgate.gate.drift import TOP, Drift, Part, Trace, joined, measure_drift
from dropgate.runtime.values import Frozen

T = TypeVar("T")

REFERENCE_FILE = "reference.json"
BRIEF, THOROUGH = (6, 4, 12), (32, 12, 32)
"""Passages that are scored, passages that are continued, and the tokens of a continuation."""
CUE_TOKENS = 12


class Stack(Frozen):
    engine: str
    flags: str
    placement: str
    host: str
    gpu: str
    driver: str
    cuda: str
    kernels: str

    def changes_since(self, earlier: "Stack") -> tuple[str, ...]:
        return tuple(
            f"{name}: {old} -> {new}" for (name, old), (_, new) in zip(earlier, self, strict=True) if old != new
        )


class Sample(Frozen):
    part: Part
    text: str
    """For people."""
    prompt: tuple[int, ...]
    trace: Trace
    """Of the tokens that follow the prompt."""


class ReferenceAnswers(Frozen):
    format: Literal[1] = 1
    stack: Stack
    samples: tuple[Sample, ...]
    noise: dict[Part, float]
    """The stack's KL from itself at another batch size. Empty for a brief reference."""

    @property
    def thorough(self) -> bool:
        return bool(self.noise)

    def within(self, context_tokens: int) -> "ReferenceAnswers":
        fitting = (each for each in self.samples if len(each.prompt) + len(each.trace.tokens) < context_tokens)
        return self.model_copy(update={"samples": tuple(fitting)})


async def take_reference(client: Client, stack: Stack, context_tokens: int, *, thorough: bool) -> ReferenceAnswers:
    """A brief one, for a CPU's triage, leaves out the full context and the noise."""
    scored, continued, length = THOROUGH if thorough else BRIEF
    salt, texts = secrets.token_hex(8), passages()
    encoded = [(await client.tokenize(text, special=True))[: context_tokens - length - 2] for text in texts[:scored]]

    async def score(text: str, ids: list[int]) -> Sample:
        trace = Trace(tokens=tuple(ids[1:]), logprobs=tuple(await client.top_logprobs(ids, TOP)))
        return Sample(part="prefill", text=text, prompt=tuple(ids[:1]), trace=trace)

    async def go_on(ids: list[int]) -> Sample:
        trace = await _continue(client, ids, length, salt)
        return Sample(part="decode", text=await client.detokenize(ids), prompt=tuple(ids), trace=trace)

    samples = await asyncio.gather(
        *map(score, texts, encoded), *(go_on(ids[:CUE_TOKENS]) for ids in encoded[:continued])
    )
    noise = {}
    if thorough:
        samples += await at_full_context(client, context_tokens, length)
        noise = {part: drift.kl for part, drift in by_part(samples, await replay(client, samples, at_once=3)).items()}
        noise["full-context"] = max(noise.values())  # It has few tokens, and little company in its batch.
    return ReferenceAnswers(stack=stack, samples=tuple(samples), noise=noise)


async def at_full_context(client: Client, context_tokens: int, length: int) -> list[Sample]:
    """One ending asks for the very first passage again, which takes attention across the whole context."""
    first, *others = passages()
    ids = await client.tokenize(first, special=True)
    pieces, rng = [await client.tokenize(f"\n\n{text}", special=False) for text in others], random.Random(0)
    while len(ids) < context_tokens:
        ids += rng.choice(pieces)
    samples, salt = [], secrets.token_hex(8)
    for ending in (" ".join(first.split()[:5]), "Years later, somebody"):
        cue = await client.tokenize(f"\n\n{ending}", special=False)
        prompt = ids[: context_tokens - length - len(cue) - 1] + cue
        trace = await _continue(client, prompt, length, salt)
        text = f"[{len(prompt):,} tokens] {ending}"
        samples.append(Sample(part="full-context", text=text, prompt=tuple(prompt), trace=trace))
    return samples


async def replay(client: Client, samples: Sequence[Sample], *, at_once: int = 64) -> list[Trace]:
    """This engine's distributions on the samples' own tokens."""
    salt = secrets.token_hex(8)  # So that nothing comes from the prefix cache of an earlier pass.
    short, long = await asyncio.gather(
        _limited([_again(client, s, salt) for s in samples if s.part != "full-context"], at_once),
        _limited([_again(client, s, salt) for s in samples if s.part == "full-context"], 1),  # They share a prefix.
    )
    return short + long


def by_part(samples: Sequence[Sample], traces: Sequence[Trace]) -> dict[Part, Drift]:
    pairs = list(zip(samples, traces, strict=True))
    return {
        part: measure_drift(
            joined(sample.trace for sample, _ in pairs if sample.part == part),
            joined(trace for sample, trace in pairs if sample.part == part),
        )
        for part in dict.fromkeys(sample.part for sample in samples)
    }


async def _again(client: Client, sample: Sample, salt: str) -> Trace:
    tokens = sample.trace.tokens
    if sample.part == "prefill":
        return Trace(tokens=tokens, logprobs=tuple(await client.top_logprobs([*sample.prompt, *tokens], TOP)))
    # Decoding cannot be told which token to take. Where it takes another, it is started again from the right one.
    places: list[dict[int, float]] = []
    while (done := len(places)) < len(tokens):
        written = await _continue(client, [*sample.prompt, *tokens[:done]], len(tokens) - done, salt)
        for wanted, taken, place in zip(tokens[done:], written.tokens, written.logprobs, strict=False):
            places.append(place)
            if taken != wanted:
                break
    return Trace(tokens=tokens, logprobs=tuple(places))


async def _continue(client: Client, prompt: Sequence[int], length: int, salt: str) -> Trace:
    tokens, places = await client.continue_greedily(prompt, length, TOP, salt)
    return Trace(tokens=tuple(tokens), logprobs=tuple(places))


async def _limited(jobs: Iterable[Awaitable[T]], at_once: int) -> list[T]:
    turns = asyncio.Semaphore(at_once)

    async def in_turn(job: Awaitable[T]) -> T:
        async with turns:
            return await job

    return await asyncio.gather(*map(in_turn, jobs))
