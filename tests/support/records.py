"""Outcomes made by hand, for what comes after a verdict."""

import time
from contextlib import suppress

from huggingface_hub import constants

from dropgate import Verdict
from dropgate.checkpoint.hub import snapshot_folder
from dropgate.config.flags import Flags
from dropgate.config.items.columns import Naming
from dropgate.config.items.reader import read_team_items
from dropgate.engine.candidate import Candidate
from dropgate.engine.install.environment import Engine
from dropgate.gate.task import TaskResult
from dropgate.outcome.run import Outcome
from dropgate.registry.outbox import Envelope
from dropgate.registry.store import Registry
from tests.support.hub import OWN_CACHE
from tests.support.tiny import Tiny


def passed(slot, model, **changes):
    engine, flags = Engine(package="vllm", version="0.35.0"), Flags.of(max_model_len=4096)
    return Outcome(
        verdict=Verdict.PASS,
        candidate=Candidate(model=model, commit="c" * 40, digest=model, engine=engine, flags=flags),
        tasks=(TaskResult(name="t", items=9, items_used=9, margin=2, score=0.5, verdict=Verdict.PASS),),
        digest=model,
        started_s=time.time(),
        **{"model": model, "slot": slot, "suite": "s", "engine": "e", "host": "h", "gpu": "g"},
    ).model_copy(update=changes)


def delivered(outcome):
    """In a test with a hub cache of its own, the candidate's weights are put there, so that it can be promoted."""
    if (candidate := outcome.candidate) and candidate.on_hub and constants.HF_HUB_CACHE.endswith(OWN_CACHE):
        with suppress(FileExistsError):
            Tiny(snapshot_folder(candidate.model.partition("@")[0], candidate.commit))
    envelope = Envelope.new()
    envelope.keep(outcome)
    outcome = envelope.deliver(Registry())
    envelope.discard()
    return outcome


def read_own_items(path):
    return [{"prompt": item.prompt, "answer": item.answers[0]} for item in read_team_items(path, Naming()).items]
