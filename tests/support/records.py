"""Outcomes made by hand, for what comes after a verdict."""

import time

from dropgate import Verdict
from dropgate.config.flags import Flags
from dropgate.config.item_columns import Naming
from dropgate.config.team_items import read_team_items
from dropgate.engine.candidate import Candidate
from dropgate.engine.environment import Engine
from dropgate.gate.task import TaskResult
from dropgate.outcome.run import Outcome
from dropgate.registry.outbox import Envelope
from dropgate.registry.store import Registry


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
    envelope = Envelope.new()
    envelope.keep(outcome)
    outcome = envelope.deliver(Registry())
    envelope.discard()
    return outcome


def read_own_items(path):
    return [{"prompt": item.prompt, "answer": item.answers[0]} for item in read_team_items(path, Naming()).items]
