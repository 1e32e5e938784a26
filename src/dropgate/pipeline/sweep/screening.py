"""The stage with which a search's screen ends: a conversion's drift from its source, on text that no item has."""

from contextlib import suppress

from dropgate.conversion.calibration import overlapping
from dropgate.engine.server.bench import Bench
from dropgate.engine.server.process import Launch
from dropgate.errors import BootRefusedError, InputError
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.drift.trace import screen_passages
from dropgate.findings import Staged, hold
from dropgate.gate.drift import measure_drift
from dropgate.outcome.parts import Drifts
from dropgate.pipeline.model_eval import Bootable, on_bench
from dropgate.pipeline.request import Job
from dropgate.pipeline.stages.calibrating import questions_of
from dropgate.pipeline.stages.source import SOURCE_LOG, launch_of_source
from dropgate.pipeline.stages.trial import boot_and_blame, nan_blocks


@nan_blocks
def screen(job: Job, source: Launch, launch: Launch, workload: Workload, bench: Bench) -> Staged[None]:
    texts, original = screen_text(workload), launch_of_source(job, source, workload)
    wanted = None
    with suppress(BootRefusedError):
        wanted = original and on_bench(bench, Bootable(original), SOURCE_LOG).trace(texts)
    if not wanted:
        message = "The source does not run on this bench, so the conversion cannot be compared with it."
        return Staged(None, "no source", (hold("no-reference", message, "Search on larger GPUs.", halts=True),))
    model = on_bench(bench, Bootable(launch))
    if model.cached_trace(texts) is None and (refusals := boot_and_blame(launch, job, bench).findings):
        return Staged(None, "it does not boot", refusals)
    drift = measure_drift(wanted, model.trace(texts))
    summary = f"top-1 agreement {drift.top1_agreement:.1%}, KL {drift.kl:.3f}"
    ending = hold("screened", f"It was only screened, by drift: {summary}.", f"To judge it: {job.command}", halts=True)
    return Staged(None, summary, (ending,), (Drifts(drift=drift),))


def screen_text(workload: Workload) -> list[str]:
    """Choosing the best of many on the suite's own items would flatter the winner."""
    texts = screen_passages()
    shared = overlapping([[{"role": "user", "content": text}] for text in texts], questions_of(workload))
    if len(shared) == len(texts):
        raise InputError("The suite holds all of quant/screen.txt, which leaves a search nothing to screen on.")
    return [text for number, text in enumerate(texts) if number not in shared]
