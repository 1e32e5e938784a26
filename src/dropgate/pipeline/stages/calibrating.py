"""Which conversations a conversion is calibrated on: the site's, a public set, or the source's own."""

import asyncio
import random
from collections.abc import Iterator

import yaml

from dropgate import paths
from dropgate.config.conversations import Conversation
from dropgate.config.messages import text_of
from dropgate.config.site import CalibrationChoice
from dropgate.conversion.calibration import PUBLIC, Calibration, Pool, drawn_from, load_calibration, public_pool
from dropgate.engine.client.api import Client
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.errors import BootRefusedError
from dropgate.evaluation import items
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.drift.trace import passages, screen_passages
from dropgate.pipeline.model_eval import Bootable, on_bench
from dropgate.pipeline.request import Job
from dropgate.pipeline.stages.source import SOURCE_LOG, launch_of_source
from dropgate.runtime import progress
from dropgate.runtime.values import fingerprint

SELF_WRITTEN = "the source's own writing"
REPLY_TOKENS = 1024


def calibration_for(job: Job, source: Launch, workload: Workload, bench: Bench) -> Calibration:
    """A CPU, where tokens are dear, makes do with the built-in set. So does a source that cannot write."""
    choice, evaluated = job.settings.site.calibration, [*passages(), *screen_passages(), *questions_of(workload)]
    left_to_us = not (choice.file or choice.dataset or choice.self_written or job.settings.machine.spec.is_cpu)
    if left_to_us and (pool := public_pool(choice)):
        return drawn_from(pool, str(PUBLIC["dataset"]), choice, evaluated)
    writer = launch_of_source(job, source, workload) if left_to_us or choice.self_written else None
    if writer and (pool := _written_by(writer, choice, bench)):
        return drawn_from(pool, SELF_WRITTEN, choice, evaluated)
    return load_calibration(choice, evaluated)


def questions_of(workload: Workload) -> Iterator[str]:
    """Each item's own, without the examples before it."""
    for task in workload.tasks.values():
        for request in (item.requests[0] for item in task.items):
            yield (text_of(request.messages[-1]) if request.messages else request.prompt)[-items.PROMPT_TAIL :]


def _written_by(launch: Launch, choice: CalibrationChoice, bench: Bench) -> list[Conversation]:
    """Kept in the source's cache, so every variant gets the same."""
    seeds = yaml.safe_load(paths.bundled("quant", "prompts.yaml").read_bytes())
    prompts = [task.format(subject) for task in seeds["tasks"] for subject in seeds["subjects"]]
    random.Random(0).shuffle(prompts)
    prompts = [prompts[number % len(prompts)] for number in range(choice.samples)]
    length = min(choice.max_tokens, REPLY_TOKENS, launch.candidate.context_tokens // 2)

    async def one(client: Client, seed: int, prompt: str, advance: progress.Advance) -> Conversation:
        asked = {"role": "user", "content": prompt}
        sampling = {"temperature": 0.8, "top_p": 0.95, "seed": seed, "max_tokens": length}
        reply = await (
            client.chat([asked], **sampling) if launch.candidate.chat else client.complete(prompt, **sampling)
        )
        advance(1)
        # As plain content, since a template drops the thinking of earlier turns.
        return [asked, {"role": "assistant", "content": f"{reply.reasoning}\n\n{reply.text}".strip()}]

    async def work(client: Client) -> Pool:
        with progress.bar("writing calibration data", len(prompts), "items") as advance:
            asking = (one(client, seed, prompt, advance) for seed, prompt in enumerate(prompts))
            return Pool(conversations=await asyncio.gather(*asking))

    model = on_bench(
        bench, Bootable(launch), SOURCE_LOG, "Booting the source, to have it write its own calibration data."
    )
    try:
        pool = model.obtain(f"wrote {fingerprint(prompts, length)}", Pool, work)
    except BootRefusedError as refusal:
        progress.say(f"The source does not run. {refusal.message}")
        return []
    if model.asked:
        bench.stop()
    return pool.conversations
