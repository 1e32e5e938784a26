"""What a slot's suite can prove, said before any run."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from dropgate.config.site import Slot, site_path
from dropgate.errors import InputError
from dropgate.evaluation.dataset.sizes import outline
from dropgate.evaluation.suite import find_suite, load_suite
from dropgate.findings import Finding, Verdict, note, some
from dropgate.gate.explain import blind_spots, too_few_items
from dropgate.gate.power import USUAL_FLIPS, provable_points
from dropgate.gate.standard import Standard, in_points
from dropgate.gate.task import Rule
from dropgate.outcome.run import Outcome
from dropgate.registry.store import Registry

RUNS_SEARCHED = 10
LEAST_ITEMS = 100
"""A run with fewer says little of how many flip."""


class Flips(NamedTuple):
    share: float = USUAL_FLIPS
    basis: str = "as is usual for two good models"


def recent_triages(registry: Registry, slot: str) -> list[Outcome]:
    found = []
    for run in registry.runs.recent(RUNS_SEARCHED, slot=slot, kind="triage"):
        with suppress(InputError):
            found.append(registry.runs.outcome(run.run_id))
    return found


def flips_seen(runs: Sequence[Outcome]) -> Flips:
    """Between the incumbent and the candidates that did not fail, since a broken one flips far more."""
    shares = []
    for run in (run for run in runs if run.verdict in (Verdict.PASS, Verdict.INCONCLUSIVE)):
        tasks = [task for task in run.tasks if task.blocking and not task.relative and task.interval]
        if (items := sum(task.items_used for task in tasks)) >= LEAST_ITEMS:
            shares.append(run.overall.flips if run.overall else sum(task.lost + task.gained for task in tasks) / items)
    basis = (
        "as in the slot's last comparison" if len(shares) == 1 else f"as in the slot's last {len(shares)} comparisons"
    )
    return Flips(statistics.median_high(shares), basis) if shares else Flips()


def limits_of(suite: str, rules: Sequence[Rule], standard: Standard, flips: Flips) -> Iterator[Finding]:
    yield from too_few_items(suite, rules, standard, *flips)
    yield from blind_spots(rules, standard.strictness)


def slot_outlook(name: str, slot: Slot, runs: Sequence[Outcome] = ()) -> Iterator[Finding]:
    """It downloads nothing, so the size of an lm-eval task that no run has loaded is not known."""
    path, seen = find_suite(slot.suite, site_path().parent), {t.name: t.items for r in runs[::-1] for t in r.tasks}
    specs = load_suite(path).tasks_for(tools=slot.needs.tools, images=slot.needs.images)
    rules = {spec.name: outline(spec, seen) for spec in specs if spec.blocking}
    if unknown := [task for task, rule in rules.items() if rule is None]:
        message = f"Slot {name}: the size of {some(unknown)} is not known yet, nor what its suite can prove."
        yield note("tolerance", message, "`dropgate triage MODEL --dry-run` loads the suite, and says.")
        return
    standard, known = Standard(slot.policy.gate, slot.policy.drop_points), [rule for rule in rules.values() if rule]
    flips, items = flips_seen(runs), sum(rule.items for rule in in_points(known))
    findings = [*limits_of(path.stem, known, standard, flips)]
    if not findings and items and (points := standard.tolerance_points(known)):
        message = (
            f"a pass must rule out a drop of {points:g} points. The {items:,} items of {path.stem} can prove "
            f"{provable_points(flips.share, items):g} when {flips.share:.0%} of them flip ({flips.basis})."
        )
        findings.append(note("tolerance", message))
    yield from (finding.model_copy(update={"message": f"Slot {name}: {finding.message}"}) for finding in findings)
