"""A suite against a server that is already running. It is recorded for `compare`, and never promoted."""

import json
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from dropgate.config.site import Site, Slot, site_path
from dropgate.engine.candidate import Sampling
from dropgate.engine.client.api import Client
from dropgate.engine.client.remote import Remote, usual_key_variable
from dropgate.engine.client.responses import Json
from dropgate.errors import InputError, RequestRefusedError
from dropgate.evaluation import items
from dropgate.evaluation.cache import ResponseCache
from dropgate.evaluation.dataset.workload import Workload, build_workload
from dropgate.evaluation.requests import Reply, Request
from dropgate.evaluation.results import item_results, task_results
from dropgate.evaluation.runner import loop
from dropgate.evaluation.runner.loop import Enough, Tally
from dropgate.evaluation.runner.sender import RemoteSender
from dropgate.evaluation.suite import find_suite, load_suite
from dropgate.findings import Finding, Severity, Staged, hold, some, warn
from dropgate.gate.explain import explain_gate
from dropgate.gate.suite import Gate
from dropgate.outcome.parts import Identity, Scores
from dropgate.outcome.run import Outcome
from dropgate.pipeline.model_eval import ModelEval, Work
from dropgate.pipeline.run import Run
from dropgate.pipeline.stages.fitting import DEFAULT_CONTEXT_TOKENS
from dropgate.pipeline.stages.sampling import THINKING_TOKENS
from dropgate.registry.store import Registry
from dropgate.runtime import cancellation
from dropgate.runtime.values import fingerprint

T = TypeVar("T")
WITHOUT_KEY = "No key was sent. Put it in a variable, and pass --key-variable NAME."
RESUME = "With --reuse it goes on from the replies so far."


@dataclass(frozen=True)
class Order:
    url: str
    model: str
    body: Json
    suite: str | None = None
    slot: str | None = None
    base: bool = False
    thinking_tokens: int | None = None
    concurrency: int = 16
    reuse: bool = False
    key_variable: str | None = None
    timeout_s: float | None = None


def score_server(order: Order, site: Site) -> Outcome:
    slotless = order.slot is None and order.suite is not None and len(site.slots) > 1 and "default" not in site.slots
    slot_name = "none" if slotless else site.slot_name(order.slot)
    slot = Slot() if slotless else site.slots[slot_name]
    path = find_suite(order.suite) if order.suite else find_suite(slot.suite, site_path().parent)
    key_variable = order.key_variable or usual_key_variable(order.url)
    remote = Remote(
        order.url, order.model, key_variable, order.body, timeout_s=order.timeout_s, without_key=WITHOUT_KEY
    )
    workload = build_workload(
        load_suite(path),
        chat=not order.base,
        context_tokens=slot.needs.context or DEFAULT_CONTEXT_TOKENS[False],
        tools=slot.needs.tools,
        images=slot.needs.images,
        generated_code=site.allow.generated_code,
    )
    words = [
        "dropgate",
        "evaluate",
        f"--url={order.url}",
        f"--model={order.model}",
        f"--suite={order.suite or slot.suite}",
    ]
    words += [f"--slot={slot_name}"] * (not slotless) + ["--base"] * order.base
    words += [f"--thinking-tokens={order.thinking_tokens}"] * (order.thinking_tokens is not None)
    words += [f"--key-variable={order.key_variable}"] * bool(order.key_variable)
    outcome = Outcome(
        kind="evaluation",
        model=order.model,
        slot=slot_name,
        suite=path.stem,
        engine=order.url,
        host=site.this_host()[0],
        gpu="",
        command=shlex.join(words + [f"--body={json.dumps(order.body)}"] * bool(order.body)),
        barred="It scored a running server, whose weights are not known.",
        stage="evaluate",
        findings=tuple(workload.notes),
        started_s=time.time(),
    )
    with cancellation.watching_signals(), Run(outcome, Registry(site), to_resume=RESUME) as run:
        run.attempt(evaluate, order, _sampling(order, slot), workload, remote, run.folder)
    return run.outcome


def _sampling(order: Order, slot: Slot) -> Sampling:
    chosen = {"thinking_tokens": THINKING_TOKENS * slot.needs.reasoning} | slot.sampling.model_dump(exclude_none=True)
    asked = {} if order.thinking_tokens is None else {"thinking_tokens": order.thinking_tokens}
    return Sampling.model_validate(chosen | asked)


@dataclass
class _Running:
    """A server that somebody else has started."""

    remote: Remote
    sender: RemoteSender
    concurrency: int

    def start(self) -> None:
        pass

    def use(self, work: Work[T]) -> T:
        return self.remote.run(work)

    def answer(self, tally: Tally, cache: ResponseCache, enough: Enough) -> None:
        outdated = [*tally.missing_at()]

        async def ask(request: Request) -> Reply:
            """Older replies to these items go once a new one has come, so that --reuse never mixes the two."""
            reply = await self.sender.ask(request)
            if outdated:
                cache.forget_replies(outdated)
                outdated.clear()
            return reply

        self.use(lambda _: loop.run(tally, ask, cache, self.concurrency, enough=enough))


def evaluate(order: Order, sampling: Sampling, workload: Workload, remote: Remote, folder: Path) -> Staged[None]:
    kinds = {name: task.items[0].requests[0].kind for name, task in workload.tasks.items()}
    start = remote.run(_start_of_text) if set(kinds.values()) != {"generate_until"} else None
    reasons = {name: "is judged against an incumbent" for name, t in workload.tasks.items() if t.rule.head_to_head}
    if start is None:
        reasons |= {
            n: "needs likelihoods, which this server does not give" for n in kinds if kinds[n] != "generate_until"
        }
    findings = [*_left_out(workload, reasons)]
    workload = replace(workload, tasks={name: task for name, task in workload.tasks.items() if name not in reasons})
    if start and not start.is_bos and (rolling := [name for name in kinds if kinds[name] == "loglikelihood_rolling"]):
        message = f"The server names no BOS, so a line break stands before each text of {some(rolling)}."
        findings.append(warn("no-bos", message, "Compare that score only with other `evaluate` runs."))
    workload.vet_judges()
    # Nothing shows what stands behind an address, so its replies are used again only on a person's word.
    cache = ResponseCache(f"endpoint-{fingerprint(order.url, order.model, order.body, sampling.model_dump())[:32]}")
    tally = Tally(workload, Gate(workload.rules, seed=workload.seed), cache.replies() if order.reuse else {})
    cached = len(tally.scores)
    sender = RemoteSender(remote, sampling, workload.context_tokens, start.token if start else 0)
    ModelEval(cache, _Running(remote, sender, order.concurrency)).answer(tally)
    items.write_items(folder / items.FILE_NAME, item_results(tally))
    summary = f"{len(tally.scores):,} items" + f" ({cached:,} from cached replies)" * bool(cached)
    more_thinking = {"fix": f"Pass --thinking-tokens, such as {max(2 * sampling.thinking_tokens, THINKING_TOKENS)}."}
    findings += [
        f.model_copy(update=more_thinking) if f.code == "cut-while-reasoning" else f for f in explain_gate(tally.gate)
    ]
    if changed := _model_changed(tally):  # No one model has earned these scores, so none has failed by them.
        findings = [changed, *(f.model_copy(update={"severity": Severity.HOLD}) if f.ends_run else f for f in findings)]
    sent = {
        n: v
        for n, v in remote.fields(sender.sampling).items()
        if n in Sampling.model_fields and type(v) in (int, float)
    }
    return Staged(None, summary, tuple(findings), (Scores(tasks=tuple(task_results(tally))), Identity(sampling=sent)))


def _model_changed(tally: Tally) -> Finding | None:
    requests = (request for task in tally.workload.tasks.values() for item in task.items for request in item.requests)
    names = Counter(filter(None, (tally.replies[request.key].model for request in requests)))
    if len(names) < 2:
        return None
    counts = some((f"{name[:80]} ({count:,})" for name, count in names.most_common()), 5)
    fix = "Name one model, or wait until the server has settled, and run it again without --reuse."
    return hold("model-changed", f"The replies came from more than one model: {counts}.", fix)


def _left_out(workload: Workload, reasons: dict[str, str]) -> Iterator[Finding]:
    if len(reasons) == len(workload.tasks):
        raise InputError("No task can run: " + "; ".join(f"{name} {why}" for name, why in reasons.items()) + ".")
    for name, why in reasons.items():
        rule = workload.tasks[name].rule
        said = (f"{name} {why}, so it was left out.", "Name a suite without it, or triage the weights.")
        yield hold("task-left-out", *said) if rule.blocking and rule.floor is not None else warn("task-left-out", *said)


@dataclass(frozen=True)
class _Start:
    token: int
    is_bos: bool


async def _start_of_text(client: Client) -> _Start | None:
    """What stands before a text that is scored; None unless the server tokenizes and scores as vLLM does."""
    try:
        plain, whole = [await client.tokenize("\n", special=special) for special in (False, True)]
        await client.logprobs([*whole, *plain])
        return _Start(whole[0], len(whole) > len(plain))
    except RequestRefusedError as error:
        if error.status not in (400, 404, 405, 422, 501):
            raise
    except (LookupError, TypeError, ValueError):
        pass
    return None
