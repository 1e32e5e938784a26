"""The slot's incumbent as a model to evaluate: where its cached replies and its weights are found."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from dropgate.checkpoint.metadata import Checkpoint
from dropgate.engine.arithmetic import flags_to_match
from dropgate.engine.candidate import Candidate
from dropgate.engine.server.bench import Bench
from dropgate.errors import BootRefusedError, InfrastructureError, InputError
from dropgate.evaluation import items
from dropgate.evaluation.cache import ResponseCache, cache_key
from dropgate.evaluation.dataset.workload import Workload
from dropgate.evaluation.results import item_results
from dropgate.evaluation.runner.loop import Tally
from dropgate.outcome.parts import CacheKeys
from dropgate.pipeline.context import Context
from dropgate.pipeline.model_eval import Bootable, ModelEval, OnBench, look_up
from dropgate.pipeline.settings import Settings
from dropgate.pipeline.shared_replies import BASELINE_CRASHES_FILE, BASELINE_FILE, sharing
from dropgate.pipeline.stages.inspection import inspection_of
from dropgate.pipeline.stages.placement import launch_of
from dropgate.registry.promotion import weights
from dropgate.registry.slots.version import Version
from dropgate.registry.store import Registry

LOG_NAME = "baseline_engine.log"
TAKES_NO_IMAGES = "takes no images"


def incumbent_eval(
    context: Context, version: Version, incumbent: Candidate, workload: Workload, notice: str = ""
) -> ModelEval:
    settings = replace(context.job.settings, engine=incumbent.engine)

    def bootable(checkpoint: Checkpoint) -> Bootable:
        launch = launch_of(incumbent, checkpoint, settings, workload.within(incumbent.context_tokens))
        if launch.plan and launch.plan.answer not in ("fits", "marginal"):
            raise BootRefusedError(f"it does not fit {launch.plan.where}.")
        return Bootable(launch, inspection_of(incumbent, checkpoint).rendering)

    def where_it_was_judged() -> Bootable | None:
        return bootable(own) if (own := weights.own_copy(incumbent)) else None

    def as_published() -> Bootable:
        try:
            checkpoint = weights.fetch(context.registry, version, incumbent)
        except InputError as error:
            raise BootRefusedError(error.message) from error
        return bootable(checkpoint)

    server = OnBench(context.bench, LOG_NAME, [where_it_was_judged, as_published], notice)
    cache = ResponseCache(cache_key(incumbent, settings.machine))
    return ModelEval(cache, server, partial(sharing, context.job, context.registry))


@contextmanager
def explaining_failure(version: Version, incumbent: Candidate) -> Iterator[None]:
    try:
        yield
    except BootRefusedError as error:
        raise InfrastructureError(
            f"The incumbent (version {version.version}, {incumbent.model_ref}) cannot be evaluated again: "
            f"{error.message}",
            "Mend that, or triage where it runs. The candidate has not been judged.",
        ) from error


def look_up_incumbent(cache: ResponseCache, incumbent: Candidate, workload: Workload, registry: Registry) -> Tally:
    """On the tasks that it can take, with the replies that this host or MLflow has."""
    shared = workload.within(incumbent.context_tokens)
    if "--tool-call-parser" not in incumbent.flags:
        shared = shared.without("tools")
    if "images" in shared.needs and cache.note(TAKES_NO_IMAGES):
        shared = shared.without("images")
    return look_up(cache, shared, runs=registry)


def attach_replies(tally: Tally, cache: ResponseCache, bench: Bench) -> CacheKeys:
    items.write_items(bench.folder / BASELINE_FILE, item_results(tally))
    if (died := cache.crashes()).causes:
        (bench.folder / BASELINE_CRASHES_FILE).write_text(died.model_dump_json(), encoding="utf-8")
    return CacheKeys(baseline_evidence=cache.key)


def as_on_the_bench(incumbent: Candidate, version: Version, settings: Settings) -> Candidate:
    """It must compute here what it does in production."""
    if not version.kernel_path or "--linear-backend" in incumbent.flags:
        return incumbent
    matching = flags_to_match(settings.machine, settings.production, experts=True)
    return incumbent.model_copy(update={"flags": matching | incumbent.flags})
