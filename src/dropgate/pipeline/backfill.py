"""Asks an incumbent that passed early the rest of its suite, so that no triage has to boot it."""

import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from dropgate.engine.server.bench import Bench
from dropgate.errors import TransientError
from dropgate.evaluation.cache import ResponseCache, cache_key
from dropgate.pipeline.context import Context
from dropgate.pipeline.criteria import criteria_of
from dropgate.pipeline.finalize import keep_crash
from dropgate.pipeline.rehearsal.stages import fetch, plan_rehearsal
from dropgate.pipeline.shared_replies import BACKFILL, Progress
from dropgate.pipeline.stages.fitting import fit
from dropgate.pipeline.stages.incumbent import as_on_the_bench, incumbent_eval, look_up_incumbent
from dropgate.pipeline.stages.plausibility import Record
from dropgate.pipeline.stages.preparation import prepare
from dropgate.registry.store import Registry
from dropgate.runtime.values import Frozen, fingerprint

CLAIMS = "backfills"
RENEW_S, LAPSES_S = 60, 1200
"""A claim is renewed only while replies arrive, so it must outlast a boot."""


class Claim(Frozen):
    """So that two benches do not ask the same items. A slot has one for each kind of GPU and driver."""

    format: Literal[1] = 1
    key: str
    host: str
    at_s: float
    done: str = ""
    """The slot's criteria when it was finished, since another suite has other items."""


def backfill(slot: str) -> str:
    """Says what it did. Only on a stack where the incumbent has begun the suite, since others may never need it."""
    plan = plan_rehearsal(slot, None, None, None, here=True)
    job, version, machine = plan.job, plan.version, plan.job.settings.machine
    registry = Registry(job.settings.site)
    incumbent = as_on_the_bench(plan.old.model_copy(update={"engine": job.settings.engine}), version, job.settings)
    key = cache_key(incumbent, machine)
    if not (ResponseCache(key).replies() or registry.runs.recent(1, evidence=key)):
        return "it has no answers for this engine, GPU and driver"
    name, criteria = (
        f"{slot} {fingerprint(machine.gpu, machine.driver)}",
        criteria_of(job.settings.slot, job.settings.site),
    )
    claim = _claim(registry, name, key, machine.name, criteria)
    if claim is None:
        return "that has been done"
    inspection = fetch(plan, registry).value
    workload = prepare(job, inspection, fit(inspection, job.settings).value).value
    with tempfile.TemporaryDirectory() as folder, Bench(Path(folder), on_crash=partial(keep_crash, "triage")) as bench:
        model = incumbent_eval(Context(job, registry, bench), version, incumbent, workload)
        tally = look_up_incumbent(model.cache, incumbent, workload, registry)
        model.answer(tally, claim)
    if (bench.lease.health and bench.lease.health.fault(machine.name)) or Record(registry, version).doubts(tally):
        model.cache.forget()  # A triage will ask again, and say what is wrong.
        return "its answers were not as on record, and were discarded"
    found = Progress(replies=tally.replies, deaths=model.cache.crashes())
    registry.shared.keep(BACKFILL + key, found.model_dump_json(exclude_defaults=True))
    _state(registry, name, Claim(key=key, host=machine.name, at_s=time.time(), done=criteria))
    return f"it has now answered all {len(tally.scores):,} items"


def _claim(registry: Registry, name: str, key: str, host: str, criteria: str) -> Callable[[], bool] | None:
    """Gives what renews it, and never says that there is enough."""
    if text := registry.shared.tags(CLAIMS).get(name):
        if (last := Claim.model_validate_json(text)).key != key:
            registry.shared.drop(BACKFILL + last.key)
        elif last.done == criteria:
            return None
        elif not last.done and last.host != host and time.time() - last.at_s < LAPSES_S:
            raise TransientError(f"{last.host} is doing it.")
    renewed_s = 0.0

    def renew() -> bool:
        nonlocal renewed_s
        if time.time() - renewed_s > RENEW_S:
            renewed_s = time.time()
            with suppress(TransientError):
                _state(registry, name, Claim(key=key, host=host, at_s=renewed_s))
        return False

    renew()
    return renew


def _state(registry: Registry, name: str, claim: Claim) -> None:
    registry.shared.set_tag(CLAIMS, name, claim.model_dump_json())
