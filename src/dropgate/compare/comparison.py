"""The gate on two sets of item scores that already exist."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from dropgate.compare.comparable import best_filter, doubts
from dropgate.errors import InputError
from dropgate.evaluation.items import FILE_NAME, read_items
from dropgate.evaluation.logs.samples import Side
from dropgate.evaluation.scorers.matches import MATCHES
from dropgate.findings import Finding, Verdict, hold, note, some, verdict_of, warn, worst_first
from dropgate.gate.explain import blind_spots, explain_gate
from dropgate.gate.overall import Overall
from dropgate.gate.pooled import Pooled
from dropgate.gate.slices import SlicedItem, with_slices
from dropgate.gate.standard import Standard
from dropgate.gate.suite import Gate
from dropgate.gate.task import DEFAULT_MARGIN_PERCENT, Rule, Strictness, TaskResult, sized_margin_points
from dropgate.gate.wording import guarantee
from dropgate.runtime.values import Frozen

if TYPE_CHECKING:
    from dropgate.registry.store import Registry


RUN_WHOLE = "If they are too few, triage both with --whole."


class Flips(Frozen):
    lost: tuple[str, ...]
    gained: tuple[str, ...]


class Comparison(Frozen):
    verdict: Verdict
    difference_points: float | None
    """Candidate less baseline, over the items of all tasks that are judged in points."""
    items: int
    items_used: int
    tasks: tuple[TaskResult, ...]
    flips: dict[str, Flips]
    findings: tuple[Finding, ...]
    overall: Overall | None = None
    pooled: Pooled | None = None

    @property
    def reason(self) -> str:
        if self.verdict is Verdict.PASS:
            return f"With 95% confidence, {guarantee(self.tasks, self.overall, 'the baseline')}."
        return worst_first(self.findings)[0].message


def read_run(registry: "Registry", run_id: str) -> dict[str, Side]:
    sides = {
        task.name: Side(
            task.metric,
            "",
            task.higher_is_better,
            task.relative,
            task.margin if task.margin_given else None,
            task.items if task.is_partial else None,
            grader=task.grader or task.filter,
        )
        for task in registry.runs.outcome(run_id).tasks
        if not task.head_to_head  # Its scores are against that run's own baseline.
    }
    with registry.runs.artifact(run_id, FILE_NAME) as path:
        if path is None:
            raise InputError(f"Run {run_id} ended before it answered any item.")
        for item in (item for item in read_items(path) if item.task in sides):
            sides[item.task].stored[item.item] = item
            sides[item.task].scores[item.item], sides[item.task].documents[item.item] = item.score, item.document
    if not (sides := {name: side for name, side in sides.items() if side.scores}):
        raise InputError(f"Run {run_id} has no task whose scores stand by themselves.")
    return sides


def compare(
    baseline: Mapping[str, Side],
    candidate: Mapping[str, Side],
    *,
    margin: float | None = None,
    drop_points: float | None = None,
    strictness: Strictness = "default",
    stop_early: bool = False,
    seed: int = 0,
) -> Comparison:
    if len(baseline) == len(candidate) == 1:  # Two files may be named anything; their documents must agree.
        baseline = dict(zip(candidate, baseline.values(), strict=True))
    met = [
        name for name in candidate if name in baseline and baseline[name].scores.keys() & candidate[name].scores.keys()
    ]
    unreached: Collection[str] = ()
    if met and any(side.items for side in (*baseline.values(), *candidate.values())):
        unreached = (baseline.keys() | candidate.keys()) - set(met)
        baseline, candidate = ({name: sides[name] for name in met} for sides in (baseline, candidate))
    if odd := sorted(baseline.keys() ^ candidate.keys()):
        raise InputError(f"Only one side has the task {some(odd)}.", "Compare the same suite, or two single files.")
    baseline, candidate, notes = dict(baseline), dict(candidate), []
    for name, usual in list(candidate.items()):
        baseline[name], candidate[name] = best_filter(baseline[name], usual)
        if candidate[name] is not usual:
            message = (
                f"{name}: {usual.filter} finds no answer in most replies, so {candidate[name].filter} is compared."
            )
            notes.append(warn("filter-changed", message, "Name one with --filter."))
    items = {name: _paired_items(name, baseline[name], side) for name, side in candidate.items()}
    for name in (name for name in items if baseline[name].grader != candidate[name].grader):
        if model := next((side for side in (candidate[name], baseline[name]) if _match_of(side)), None):
            notes.append(note("graded-again", f"{name}: both sides were graded again, by {_match_of(model)}."))
            baseline[name], candidate[name] = (
                _graded_as(model, side, items[name]) for side in (baseline[name], candidate[name])
            )
    rules = [_rule(name, baseline[name], side, items[name], margin) for name, side in candidate.items()]
    doubted = {
        rule.name: doubt
        for rule in rules
        if (doubt := next(doubts(rule, baseline[rule.name], candidate[rule.name], items[rule.name]), None))
    }
    theirs = {name: [baseline[name].scores[item] for item in items[name]] for name in items}
    may_cut = any(score.cut_thinking for side in candidate.values() for score in side.scores.values())
    partial = [rule.name for rule in rules if len(items[rule.name]) < rule.items]
    gate = Gate(
        [rule.model_copy(update={"blocking": rule.name not in doubted}) for rule in rules],
        theirs,
        standard=Standard(strictness, drop_points),
        seed=seed,
        stop_on="either" if (stop_early or partial) and not doubted else "nothing",
        may_cut=may_cut,
        known={} if partial else {"incumbent": {name: [score.value for score in theirs[name]] for name in items}},
        only=[(name, index) for name in items for index in range(len(items[name]))] if partial else None,
    )
    for name, index in gate.order:
        gate.add(name, index, candidate[name].scores[items[name][index]])
    undecided = {"verdict": Verdict.INCONCLUSIVE, "cause": "uncertain", "blocking": True}
    results = [result.model_copy(update=undecided if result.name in doubted else {}) for result in gate.results()]
    whole = [result for result in results if not result.is_partial]
    findings = [*doubted.values(), *explain_gate(gate, "--drop-points"), *blind_spots(whole, strictness), *notes]
    if partial or unreached:
        message = (
            f"A run stopped early, so {some([*partial, *sorted(unreached)])} has only the items that both answered."
        )
        is_enough = gate.passed_early and not unreached
        findings.append(note("partial-run", message) if is_enough else hold("partial-run", message, RUN_WHOLE))
    changes: dict[str, list[tuple[str, float]]] = {name: [] for name in items}
    sliced: dict[str, list[SlicedItem]] = {name: [] for name in items}
    for name, index in sorted(gate.counted):
        item = items[name][index]
        stored = candidate[name].stored.get(item)
        sliced[name].append((stored.slices if stored else {}, candidate[name].scores[item], theirs[name][index]))
        change = candidate[name].scores[item].value - theirs[name][index].value
        changes[name].append(
            (item, change if candidate[name].higher_is_better and baseline[name].higher_is_better else -change)
        )
    in_points = [result for result in results if not result.relative] or results
    return Comparison(
        verdict=verdict_of(findings),
        difference_points=sum((r.difference_points or 0) * r.items_used for r in in_points)
        / sum(r.items_used for r in in_points),
        items=sum(rule.items for rule in rules),
        items_used=len(gate.counted),
        tasks=tuple(with_slices(result, sliced[result.name]) for result in results),
        overall=gate.overall(),
        pooled=gate.pooled(),
        flips={
            name: Flips(
                lost=tuple(i for i, change in pairs if change < 0), gained=tuple(i for i, change in pairs if change > 0)
            )
            for name, pairs in changes.items()
        },
        findings=tuple(findings),
    )


def _match_of(side: Side) -> str:
    match, _, version = side.grader.partition("-")
    return match if match in MATCHES and version.isdigit() else ""


def _graded_as(model: Side, side: Side, items: list[str]) -> Side:
    scores = {item: side.stored[item].graded_again(_match_of(model), model.stored[item].question) for item in items}
    return replace(side, scores=scores, grader=model.grader)


def _paired_items(name: str, baseline: Side, candidate: Side) -> list[str]:
    """In an order that does not depend on the files'."""
    if (baseline.metric, baseline.filter) != (candidate.metric, candidate.filter):
        sides = " and ".join(f"{side.metric} {side.filter}".strip() for side in (baseline, candidate))
        raise InputError(f"{name}: the sides are scored differently ({sides}).", "Choose with --metric and --filter.")
    shared = sorted(baseline.scores.keys() & candidate.scores.keys(), key=lambda item: (len(item), item))
    alone = sorted(baseline.scores.keys() ^ candidate.scores.keys())
    if not shared or (alone and not (baseline.items or candidate.items)):
        counts = f"{len(baseline.scores):,} and {len(candidate.scores):,}"
        raise InputError(f"{name}: the sides have different documents ({counts}); only one has {some(alone)}.")
    if changed := [item for item in shared if baseline.documents[item] != candidate.documents[item]]:
        raise InputError(
            f"{name}: the documents {some(changed)} differ between the sides.", "Run both on the same data."
        )
    return shared


def _rule(name: str, baseline: Side, candidate: Side, items: list[str], margin: float | None) -> Rule:
    scores = [side.scores[item] for side in (baseline, candidate) for item in items]
    relative = candidate.relative or not all(0 <= score.value <= 1 for score in scores)
    size = candidate.items or baseline.items or len(items)
    return Rule(
        name=name,
        metric=candidate.metric,
        filter=candidate.filter,
        items=size,
        margin=margin or candidate.margin or (DEFAULT_MARGIN_PERCENT if relative else sized_margin_points(size)),
        margin_given=bool(margin or candidate.margin or relative),
        relative=relative,
        weighted=any(score.weight != 1 for score in scores),
        higher_is_better=candidate.higher_is_better and baseline.higher_is_better,
        grader=candidate.grader if _match_of(candidate) else "",
        extracts=any(score.unparsed for score in scores),
    )
