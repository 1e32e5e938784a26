"""Which commits on the hub are new checkpoints."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal

from dropgate.checkpoint import hub
from dropgate.checkpoint.metadata import read_checkpoint
from dropgate.checkpoint.source import ModelRef, Source
from dropgate.config.site import Watch
from dropgate.errors import DropgateError, InputError
from dropgate.findings import Verdict
from dropgate.registry.store import Registry
from dropgate.runtime.values import Frozen, fingerprint

MOST_TRIES = 3
State = Literal[
    "started", "triaged", "queued", "unchanged", "uploading", "incomplete", "unreadable", "postponed", "abandoned"
]
SETTLED = ("triaged", "unchanged", "incomplete", "abandoned")
"""Nothing more is done for such a commit. A commit in any other state is looked at again by the next poll."""
StartTriage = Callable[[dict[str, object], str], bool]
"""Takes the flow's parameters and a key for them. False when it has given up."""


class Sighting(Frozen):
    model: str
    state: State
    detail: str = ""
    run_id: str | None = None


class WatchOutcome(Frozen):
    results: tuple[Sighting, ...] = ()


class Ledger(Frozen):
    format: Literal[1] = 1
    commits: dict[str, str]
    """For each repo, the last commit that was settled."""


def poll(registry: Registry, watch: Watch, slot: str, start: StartTriage) -> Iterator[Sighting]:
    """The first poll only notes what is there: a back catalogue has not just dropped."""
    name = f"watch-{fingerprint(watch.models, slot)[:16]}"
    stored = registry.shared.read(name)
    try:
        listed = [head for head in hub.heads(watch.author) if watch.covers(head.repo)]
    except DropgateError as error:
        yield Sighting(model=watch.models, state="postponed", detail=error.message)
        return
    if stored is None:
        registry.shared.keep(name, Ledger(commits={head.repo: head.commit for head in listed}).model_dump_json())
        yield Sighting(model=watch.models, state="started", detail=f"{len(listed):,} repos are there already.")
        return
    ledger = Ledger.model_validate_json(stored)
    for head in sorted(listed, key=lambda head: head.changed_s):
        before = ledger.commits.get(head.repo)
        if before == head.commit or watch.skips(head.repo):
            continue
        try:
            state, detail, run_id = _handle(registry, watch, slot, head, before, start)
        except DropgateError as error:
            state, detail, run_id = "unreadable" if isinstance(error, InputError) else "postponed", str(error), None
        if state in SETTLED:
            ledger = Ledger(commits=ledger.commits | {head.repo: head.commit})
            registry.shared.keep(name, ledger.model_dump_json())
        yield Sighting(model=f"{head.repo}@{head.commit}", state=state, detail=detail, run_id=run_id)


def contents(source: Source) -> str:
    """The same for two commits that differ only in files which vLLM never reads."""
    names = [*source.metadata_files(), *source.with_suffix(".safetensors")]
    return fingerprint({name: source.files[name].sha256 or source.files[name].blob for name in names})[:32]


def _handle(
    registry: Registry, watch: Watch, slot: str, head: hub.Head, before: str | None, start: StartTriage
) -> tuple[State, str, str | None]:
    if time.time() - head.changed_s < watch.settle:
        return "uploading", "Its last commit is too recent for the upload to be over.", None
    source = hub.resolve(ModelRef(name=head.repo, revision=head.commit))
    key = contents(source)
    with suppress(InputError):  # A squashed history has lost the earlier commit.
        if before and contents(hub.resolve(ModelRef(name=head.repo, revision=before))) == key:
            return "unchanged", "The commit leaves the checkpoint as it was.", None
    if found := _verdict(registry, key, slot):
        return found
    checkpoint = read_checkpoint(source, tokenizer=False)
    tokenizer = any(name.startswith(("tokenizer", "tekken", "vocab")) for name in source.metadata_files())
    if not (checkpoint.config and checkpoint.whole and tokenizer):
        return "incomplete", "It lacks its config, tokenizer or some weights. Its next commit is looked at.", None
    parameters = {"model": str(source), "slot": slot, "wait": not watch.promote, "tags": {"checkpoint": key}}
    if not start(parameters, f"{key}-{slot}"):
        return "abandoned", f"It was cancelled, or {MOST_TRIES} flow runs ended with no verdict; see Prefect.", None
    return _verdict(registry, key, slot) or ("queued", "It has no verdict yet.", None)


def _verdict(registry: Registry, key: str, slot: str) -> tuple[State, str, str] | None:
    runs = registry.runs.recent(MOST_TRIES, checkpoint=key, slot=slot)
    judged = [run for run in runs if run.verdict != Verdict.ERROR or run.decision] or runs[: len(runs) == MOST_TRIES]
    return ("triaged", f"{judged[0].verdict}: {judged[0].reason}", judged[0].run_id) if judged else None
